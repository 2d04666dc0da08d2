"""Load a model folder as a stranger would, and write down what is seen. `findings` judges it.

The check runs this file as a script in a fresh process, so it imports nothing from chunk_trl. The fingerprint is
taken with the same `score`, so that both sides of the comparison are computed alike.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

HALF = (torch.float16, torch.bfloat16)
_ANSWER = "The kettle is on the stove"
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_LONGEST_SPAN = 30


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def main_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the embedding, which neither adapters nor quantizers change."""
    return next(p.dtype for p in model.get_input_embeddings().parameters() if p.is_floating_point())  # type: ignore[operator]


def embeddings_are_equal(model: Any) -> bool | None:
    """None for a model that has no output embedding."""
    head = model.get_output_embeddings()
    if head is None or not hasattr(head, "weight"):
        return None
    first, second = model.get_input_embeddings().weight, head.weight
    return first is second or (first.device == second.device and torch.equal(first, second))


@contextmanager
def _float32(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, holding one module's weights in fp32 at a time.

    The noise of bf16 arithmetic is larger than a short run's whole update, and would hide its loss.
    """
    saved: dict[nn.Parameter, torch.Tensor] = {}

    def widen(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            if type(weight) is nn.Parameter and weight.dtype in HALF:
                saved[weight] = weight.data
                weight.data = weight.data.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            if weight in saved:
                weight.data = saved.pop(weight)

    with ExitStack() as hooks:
        for module in model.modules():
            if any(weight.dtype in HALF for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def outputs(model: Any, ids: list[int], forward: Callable[..., Any] | None = None) -> torch.Tensor:
    tokens = torch.tensor([ids], device=next(model.get_input_embeddings().parameters()).device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = tokens
    # The class's forward: a trainer wraps the instance's in autocast, and leaves it so.
    output = forward(**inputs) if forward else type(model).forward(model, **inputs)
    if getattr(output, "start_logits", None) is not None:
        return torch.stack([output.start_logits[0], output.end_logits[0]], dim=-1).float().cpu()
    values = output.logits if getattr(output, "logits", None) is not None else output[0]
    values = values.reshape(-1, values.shape[-1]).float()
    return (values.log_softmax(-1) if model.get_output_embeddings() is not None else values).cpu()


@torch.no_grad()
def score(model: Any, probes: list[list[int]]) -> list[torch.Tensor]:
    """For each probe, [positions, classes]: log-probabilities of a language model, or a task head's logits."""
    try:
        with _float32(model):
            return [outputs(model, ids) for ids in probes]
    except (RuntimeError, ValueError):
        # Out of memory, or a kernel that takes only 16 bits. The tolerance of a 16-bit model allows for this.
        return [outputs(model, ids) for ids in probes]


def pick(scores: list[torch.Tensor], columns: list[list[list[int]]]) -> list[float]:
    """The recorded entries of `score`'s result, as one flat list."""
    picked = [values.gather(1, torch.tensor(kept)).flatten() for values, kept in zip(scores, columns, strict=True)]
    return [round(value, 7) for value in torch.cat(picked).tolist()]


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], *, prompt: bool) -> list[int]:
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the chat template writes after an answer, or else the tokenizer's own last token."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Where is the kettle?"}, {"role": "assistant", "content": _ANSWER}]
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        if _ANSWER not in text:
            raise ValueError("the template leaves out the assistant's answer")
        for token in tokenizer(text.rpartition(_ANSWER)[2], add_special_tokens=False)["input_ids"]:
            if token in tokenizer.added_tokens_decoder and tokenizer.decode([token]).strip():
                return token
    return tokenizer.eos_token_id


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _head(model: Any) -> str | None:
    return next((head for head in _HEADS if type(model).__name__.endswith(head)), None)


def _load(folder: Path) -> tuple[Any, dict[str, Any]]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loader: Any = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    # The process that trained may still hold most of the card.
    on_gpu = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > 1.3 * size + 2**32
    options = dict(dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True, use_kernels=False)
    return loader.from_pretrained(folder, device_map="cuda:0" if on_gpu else None, **options)


def _weights(folder: Path, model: Any, loading: dict[str, Any]) -> dict[str, Any]:
    written = json.loads((folder / "config.json").read_bytes())  # T5's config class says tied, whatever the file does
    state = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    # A sum in fp32 finds NaN and infinity without a second tensor of the weight's size.
    broken = [name for name, tensor in state.items() if not tensor.sum(dtype=torch.float32).isfinite()]
    return {
        "class": type(model).__name__,
        "dtype": dtype_name(main_dtype(model)),
        "quantized": getattr(model.config, "quantization_config", None) is not None,
        "tensors": len(state),
        "missing": sorted(loading["missing_keys"]),
        "unexpected": sorted(loading["unexpected_keys"]),
        "mismatched": sorted(entry[0] for entry in loading["mismatched_keys"]),
        "not_finite": [name for name in broken if not state[name].float().isfinite().all()],
        "embedding_rows": model.get_input_embeddings().weight.shape[0],
        "config_ties": bool(written.get("tie_word_embeddings", getattr(model.config, "tie_word_embeddings", False))),
        "embeddings_equal": embeddings_are_equal(model),
        "labels": list(map(model.config.id2label.get, range(model.config.num_labels)))
        if "Classification" in (_head(model) or "")
        else None,
        "generates": model.can_generate(),
        "stops_on": as_list(model.generation_config.eos_token_id) if model.can_generate() else [],
    }


def _tokenizer(tokenizer: Any, texts: list[str]) -> dict[str, Any]:
    vocabulary = tokenizer.get_vocab()
    return {
        "size": max(vocabulary.values()) + 1,
        "ends_in_mask": max(vocabulary.values()) == tokenizer.mask_token_id,
        "vocabulary": digest(vocabulary),
        "encoded": [tokenizer(text)["input_ids"] for text in texts],
        "template": digest(tokenizer.chat_template) if tokenizer.chat_template else None,
    }


def _render(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(f"{system}\n\n{prompt}" if system else prompt)["input_ids"]
    opening = [{"role": "system", "content": system}] if system else []
    return chat_ids(tokenizer, [*opening, {"role": "user", "content": prompt}], prompt=True)


def _template(tokenizer: Any) -> dict[str, Any]:
    if tokenizer.chat_template and _render(tokenizer, "one", None) == _render(tokenizer, "two", None):
        raise ValueError("the template leaves out the user's message")
    return {"end_of_turn": end_of_turn(tokenizer)}


def _samples(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    prompts = request["prompts"] or request["chat_prompts" if tokenizer.chat_template else "text_prompts"]
    rows = [_render(tokenizer, prompt, request["system"]) for prompt in prompts]
    width = max(map(len, rows))
    stops = as_list(model.generation_config.eos_token_id)
    padding = [[(stops or [0])[0]] * (width - len(row)) for row in rows]
    ids = [pad + row for pad, row in zip(padding, rows, strict=True)]
    mask = [[0] * len(pad) + [1] * len(row) for pad, row in zip(padding, rows, strict=True)]
    room = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
    if width >= room:
        raise ValueError(f"a prompt of {width} tokens leaves no room in the model's {room} positions")
    generated = model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=min(request["max_new_tokens"], room - width),
        do_sample=False,
        num_beams=1,
        pad_token_id=(stops or [0])[0],
    )
    answers = generated[:, 1 if model.config.is_encoder_decoder else width :].tolist()
    samples = []
    for prompt, tokens in zip(prompts, answers, strict=True):
        end = next((index for index, token in enumerate(tokens) if token in stops), None)
        answer = tokenizer.decode(tokens[:end])
        samples.append({"prompt": prompt, "answer": answer, "tokens": tokens[:end], "stopped": end is not None})
    return samples


@torch.no_grad()
def _predict(model: Any, tokenizer: Any, prompt: str) -> str:
    """A task head's answer. After the prompt's first line comes the second text of a pair, or a question's passage."""
    first, _, second = prompt.partition("\n")
    if _head(model) == "ForQuestionAnswering" and not second.strip():
        raise ValueError("this model takes a question and, from the prompt's second line on, a passage")
    texts = [first, second] if second.strip() and _head(model) != "ForTokenClassification" else [prompt]
    inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
    output, ids = model(**{name: values.to(model.device) for name, values in inputs.items()}), inputs["input_ids"][0]
    if _head(model) == "ForQuestionAnswering":
        outside = torch.tensor([text != 1 for text in inputs.sequence_ids()])
        starts, ends = (x[0].float().cpu().masked_fill(outside, -1e9) for x in (output.start_logits, output.end_logits))
        allowed = torch.ones(len(ids), len(ids), dtype=torch.bool).triu().tril(_LONGEST_SPAN - 1)
        start, end = divmod(int((starts[:, None] + ends).masked_fill(~allowed, -torch.inf).argmax()), len(ids))
        return second[inputs.token_to_chars(start).start : inputs.token_to_chars(end).end]
    logits, names = output.logits[0].float().cpu(), model.config.id2label
    if _head(model) == "ForTokenClassification":
        words = [word for word in dict.fromkeys(inputs.word_ids()) if word is not None]
        tags = (names[int(logits[inputs.word_to_tokens(word).start].argmax())] for word in words)
        spelt = (prompt[slice(*inputs.word_to_chars(word))].strip() for word in words)
        return " ".join(f"{word}/{tag}" for word, tag in zip(spelt, tags, strict=True))
    if model.config.problem_type == "regression" or len(logits) == 1:
        return ", ".join(f"{value:.3f}" for value in logits.tolist())
    shares = logits.sigmoid() if model.config.problem_type == "multi_label_classification" else logits.softmax(-1)
    return ", ".join(f"{names[int(i)]} {shares[i]:.0%}" for i in shares.argsort(descending=True)[:3])


def _predictions(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    usual = request["questions" if _head(model) == "ForQuestionAnswering" else "sentences"]
    return [
        {"prompt": prompt, "answer": _predict(model, tokenizer, prompt), "tokens": [], "stopped": True}
        for prompt in request["prompts"] or usual
    ]


def observe(request: dict[str, Any]) -> dict[str, Any]:
    """Each part of the result is either there, or has its error under "errors", or lacked what it needs."""
    folder = Path(request["folder"])
    seen: dict[str, Any] = {"errors": {}}

    @contextmanager
    def part(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever a stranger's load would raise is the finding.
            message = " ".join(str(error).replace(str(folder), "the folder").split())
            seen["errors"][name] = f"{type(error).__name__}: {message[:300]}"

    with part("weights"):
        model, loading = _load(folder)
        seen["weights"] = _weights(folder, model, loading)
    with part("tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        seen["tokenizer"] = _tokenizer(tokenizer, request["texts"])
    if "tokenizer" in seen:
        with part("template"):
            seen["template"] = _template(tokenizer)
    if "weights" in seen and request["probes"]:
        with part("scores"):
            seen["scores"] = pick(score(model, request["probes"]), request["columns"])
    if "weights" in seen and "template" in seen and model.can_generate():
        with part("samples"):
            seen["samples"] = _samples(model, tokenizer, request)
    elif "weights" in seen and "tokenizer" in seen and _head(model):
        with part("samples"):
            seen["samples"] = _predictions(model, tokenizer, request)
    return seen


if __name__ == "__main__":
    sys.modules["chunk_trl"] = None  # type: ignore[assignment]  # Importing it now raises.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    Path(sys.argv[2]).write_text(json.dumps(observe(json.loads(Path(sys.argv[1]).read_text()))))

"""Load a model folder as a stranger would, and write down what is seen. `findings`, `likeness` and `answers` judge it.

This runs in a fresh process that cannot import chunk_trl, hence the relative imports.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ...models.precision import fp32_products
from ...models.vision import Vision
from ..fingerprint import summary
from ..fingerprint.image_probe import image_scores
from ..fingerprint.probe import (
    EXCHANGE,
    as_list,
    chat_text,
    digest,
    dtype_name,
    embeddings_are_equal,
    end_of_turn,
    lost_features,
    main_dtype,
    pick,
    score,
    wants_parts,
)
from ..placement import free_room, load_placed
from . import samples


def _load(folder: Path) -> tuple[Any, dict[str, Any], str | None]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loader: Any = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    room = free_room(config, scoring=True)  # the process that trained may still hold most of the card
    return load_placed(loader, folder, size, room, frugal=True, dtype="auto", ignore_mismatched_sizes=True)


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
        if "Classification" in (samples.task_head(model) or "")
        else None,
        "experts": any("experts" in name.split(".") or "moe" in name for name in state),
        "tied_names": sorted(name for pair in (model.all_tied_weights_keys or {}).items() for name in pair),
        "head_name": next(
            (name for name, part in model.named_modules() if part is model.get_output_embeddings()), None
        ),
        "prefix": model.base_model_prefix,
        "configs": summary.configs(model),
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
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
        "template": digest(tokenizer.chat_template) if tokenizer.chat_template else None,
    }


def _template(tokenizer: Any, features: list[str]) -> dict[str, Any]:
    if tokenizer.chat_template and samples.render(tokenizer, "one", None) == samples.render(tokenizer, "two", None):
        raise ValueError("the template leaves out the user's message")
    return {
        "end_of_turn": end_of_turn(tokenizer),
        "lost": lost_features(tokenizer, features) if tokenizer.chat_template else [],
        "wants_parts": wants_parts(tokenizer),
        "equals": [digest(template) for template in _with_other_endings(tokenizer)],
    }


def _with_other_endings(tokenizer: Any) -> Iterator[Any]:
    """The template with more or fewer newlines at its end, as editors leave it, wherever it renders the same."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else None
    if not (own := named.get("default") if named else tokenizer.chat_template):
        return

    def rendered(template: str) -> list[str]:
        return [chat_text(tokenizer, EXCHANGE[:turns], prompt=turns == 1, template=template) for turns in (1, 2)]

    for newlines in range(3):
        if rendered(other := own.rstrip("\n") + "\n" * newlines) == rendered(own):
            yield {**named, "default": other} if named else other


@torch.no_grad()
def _distinctness(head: torch.Tensor, token: int, stops: list[int]) -> float:
    """How far a token's row is from zero and from the row of every token that does not stop, in typical row norms.

    Rows that pretraining never reached stay at zero, or all move alike.
    """
    row, blocks = head[token].float(), head.split(max(1, 2**19 // head.shape[1]))
    norms, gaps = (torch.cat([(block.float() - at).norm(dim=1) for block in blocks]) for at in (0, row))
    gaps[[stop for stop in (token, *stops) if 0 <= stop < len(gaps)]] = norms[token]
    return (gaps.min() / norms.median()).item()


def _stopping(model: Any, tokenizer: Any, taught: list[int]) -> dict[str, Any]:
    stops = as_list(model.generation_config.eos_token_id)
    head: Any = getattr(model.get_output_embeddings(), "weight", None)
    special = {*taught, *tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    known = head is not None and summary.is_plain(head)
    return {
        "taught": taught,
        "ordinary": [[i, tokenizer.decode([i])] for i in stops if i not in special and 0 <= i < len(tokenizer)],
        "distinctness": [_distinctness(head, token, stops) for token in taught if known and token < len(head)],
    }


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
        model, loading, seen["placement"] = _load(folder)
        seen["weights"] = _weights(folder, model, loading)
    with part("tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        seen["tokenizer"] = _tokenizer(tokenizer, request["texts"])
    if "tokenizer" in seen:
        with part("template"):
            seen["template"] = _template(tokenizer, request["chat_features"])
    if "weights" in seen:
        seen["changed"] = summary.differences(model, request["summaries"])
    if "weights" in seen and request["probes"]:
        with part("scores"):
            seen["scores"] = pick(score(model, request["probes"]), request["columns"])
    if "weights" in seen and "tokenizer" in seen and (columns := request.get("image_columns")):
        with part("image"), fp32_products(model):
            length, scores = image_scores(model, tokenizer, vision := Vision.load(folder, trust_remote_code=False))
            settings = json.loads(json.dumps(vision.settings, default=str))
            seen["image"] = {"settings": settings, "prompt_tokens": length, "scores": pick([scores], columns)}
    if "weights" in seen and "template" in seen and model.can_generate():
        with part("samples"), fp32_products(model):
            seen["samples"] = samples.generate(model, tokenizer, request)
        with part("own settings"), fp32_products(model):
            samples.try_own_settings(model, tokenizer)
        seen["stopping"] = _stopping(model, tokenizer, request["taught"] or as_list(seen["template"]["end_of_turn"]))
    elif "weights" in seen and "tokenizer" in seen and samples.task_head(model):
        with part("samples"), fp32_products(model):
            seen["samples"] = samples.predict(model, tokenizer, request)
    return seen

"""Have a loaded model answer: by generating, or through its task head. Runs in the check's fresh process."""

import sys
from typing import Any

import torch

from ..fingerprint.probe import as_list, chat_ids, positions

_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
_LONGEST_SPAN = 30
_GREEDY = dict(do_sample=False, num_beams=1, num_beam_groups=1, num_return_sequences=1, return_dict_in_generate=False)


def task_head(model: Any) -> str | None:
    return next((head for head in _HEADS if type(model).__name__.endswith(head)), None)


def render(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(f"{system}\n\n{prompt}" if system else prompt)["input_ids"]
    opening = [{"role": "system", "content": system}] if system else []
    return chat_ids(tokenizer, [*opening, {"role": "user", "content": prompt}], prompt=True)


def generate(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    prompts = request["prompts"] or request["chat_prompts" if tokenizer.chat_template else "text_prompts"]
    rows = [render(tokenizer, prompt, request["system"]) for prompt in prompts]
    width = max(map(len, rows))
    stops = as_list(model.generation_config.eos_token_id)
    padding = [[(stops or [0])[0]] * (width - len(row)) for row in rows]
    ids = [pad + row for pad, row in zip(padding, rows, strict=True)]
    mask = [[0] * len(pad) + [1] * len(row) for pad, row in zip(padding, rows, strict=True)]
    room = positions(model) or sys.maxsize
    if width >= room:
        raise ValueError(f"a prompt of {width} tokens leaves no room in the model's {room} positions")
    generated = model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=min(request["max_new_tokens"], room - width),
        pad_token_id=(stops or [0])[0],
        tokenizer=tokenizer,
        **_GREEDY,
    )
    answers = generated[:, 1 if model.config.is_encoder_decoder else width :].tolist()
    samples = []
    for prompt, tokens in zip(prompts, answers, strict=True):
        end = next((index for index, token in enumerate(tokens) if token in stops), None)
        answer = tokenizer.decode(tokens[:end])
        samples.append({"prompt": prompt, "answer": answer, "tokens": tokens[:end], "stopped": end is not None})
    return samples


def try_own_settings(model: Any, tokenizer: Any) -> None:
    """Raises if the folder's generation config, as users will get it, cannot generate."""
    ids = torch.tensor([render(tokenizer, "Hi", None)], device=model.device)
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, tokenizer=tokenizer)


@torch.no_grad()
def _predict(model: Any, tokenizer: Any, prompt: str) -> str:
    """A task head's answer. After the prompt's first line comes the second text of a pair, or a question's passage."""
    first, _, second = prompt.partition("\n")
    if task_head(model) == "ForQuestionAnswering" and not second.strip():
        raise ValueError("this model takes a question and, from the prompt's second line on, a passage")
    texts = [first, second] if second.strip() and task_head(model) != "ForTokenClassification" else [prompt]
    inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
    output, ids = model(**{name: values.to(model.device) for name, values in inputs.items()}), inputs["input_ids"][0]
    if task_head(model) == "ForQuestionAnswering":
        outside = torch.tensor([text != 1 for text in inputs.sequence_ids()])
        starts, ends = (x[0].float().cpu().masked_fill(outside, -1e9) for x in (output.start_logits, output.end_logits))
        allowed = torch.ones(len(ids), len(ids), dtype=torch.bool).triu().tril(_LONGEST_SPAN - 1)
        start, end = divmod(int((starts[:, None] + ends).masked_fill(~allowed, -torch.inf).argmax()), len(ids))
        return second[inputs.token_to_chars(start).start : inputs.token_to_chars(end).end]
    logits, names = output.logits[0].float().cpu(), model.config.id2label
    if task_head(model) == "ForTokenClassification":
        words = [word for word in dict.fromkeys(inputs.word_ids()) if word is not None]
        tags = (names[int(logits[inputs.word_to_tokens(word).start].argmax())] for word in words)
        spelt = (prompt[slice(*inputs.word_to_chars(word))].strip() for word in words)
        return " ".join(f"{word}/{tag}" for word, tag in zip(spelt, tags, strict=True))
    if model.config.problem_type == "regression" or len(logits) == 1:
        return ", ".join(f"{value:.3f}" for value in logits.tolist())
    shares = logits.sigmoid() if model.config.problem_type == "multi_label_classification" else logits.softmax(-1)
    return ", ".join(f"{names[int(i)]} {shares[i]:.0%}" for i in shares.argsort(descending=True)[:3])


def predict(model: Any, tokenizer: Any, request: dict[str, Any]) -> list[dict[str, Any]]:
    usual = request["questions" if task_head(model) == "ForQuestionAnswering" else "sentences"]
    return [
        {"prompt": prompt, "answer": _predict(model, tokenizer, prompt), "tokens": [], "stopped": True}
        for prompt in request["prompts"] or usual
    ]

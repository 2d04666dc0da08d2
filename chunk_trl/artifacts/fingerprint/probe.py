"""Ask a model and its tokenizer the questions of a fingerprint.

The fingerprint and the check's fresh process both use this file, so that the two sides are computed alike. It
therefore imports nothing from chunk_trl.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

HALF = (torch.float16, torch.bfloat16)
_ANSWER = "The kettle is on the stove"
EXCHANGE = [{"role": "user", "content": "Where is the kettle?"}, {"role": "assistant", "content": _ANSWER}]
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city"}}, "required": ["city"]}
_WEATHER: dict[str, Any] = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": _CITY,
}
TOOLS: list[dict[str, Any]] = [{"type": "function", "function": _WEATHER}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
TOOL_USE: list[dict[str, Any]] = [
    {"role": "user", "content": "What is the weather in Paris?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Light rain", "tool_call_id": "call00001", "name": "get_weather"},
]
_WHY = "It was left there to boil"
REASONED = [EXCHANGE[0], EXCHANGE[1] | {"reasoning_content": _WHY, "thinking": _WHY}]  # gpt-oss reads the second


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


def is_ordinary(weight: torch.Tensor) -> bool:
    """Not a quantizer's or a sharding engine's kind of parameter. A streamed one gives its values like any other."""
    return type(weight) is nn.Parameter or hasattr(weight, "on_host")


@contextmanager
def _float32(model: nn.Module) -> Iterator[None]:
    """Compute in fp32, holding one module's weights in fp32 at a time.

    The noise of bf16 arithmetic is larger than a short run's whole update, and would hide its loss.
    """
    saved: dict[nn.Parameter, torch.Tensor] = {}
    streamed: dict[nn.Module, dict[str, nn.Parameter]] = {}  # these keep their type, so others stand in for them

    def widen(module: nn.Module, *_: Any) -> None:
        for name, weight in list(module.named_parameters(recurse=False)):
            if type(weight) is nn.Parameter and weight.dtype in HALF:
                saved[weight] = weight.data
                weight.data = weight.data.float()
            elif is_ordinary(weight) and weight.dtype in HALF:
                streamed.setdefault(module, {})[name] = weight
                setattr(module, name, nn.Parameter(weight.data.float(), requires_grad=False))

    def restore(module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            if weight in saved:
                weight.data = saved.pop(weight)
        for name, weight in streamed.pop(module, {}).items():
            setattr(module, name, weight)

    with ExitStack() as hooks:
        for module in model.modules():
            if any(weight.dtype in HALF for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def outputs(
    model: Any, ids: list[int], forward: Callable[..., Any] | None = None, more: dict[str, Any] | None = None
) -> torch.Tensor:
    tokens = torch.tensor([ids], device=next(model.get_input_embeddings().parameters()).device)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    for name, value in (more or {}).items():
        inputs[name] = value.to(tokens.device) if isinstance(value, torch.Tensor) else value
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
def score(model: Any, probes: list[list[int]], more: dict[str, Any] | None = None) -> list[torch.Tensor]:
    """For each probe, [positions, classes]: log-probabilities of a language model, or a task head's logits."""
    try:
        with _float32(model):
            return [outputs(model, ids, more=more) for ids in probes]
    except (RuntimeError, ValueError):
        # Out of memory, or a kernel that takes only 16 bits. The tolerance of a 16-bit model allows for this.
        return [outputs(model, ids, more=more) for ids in probes]


def pick(scores: list[torch.Tensor], columns: list[list[list[int]]]) -> list[float]:
    """The recorded entries of `score`'s result, as one flat list."""
    picked = [values.gather(1, torch.tensor(kept)).flatten() for values, kept in zip(scores, columns, strict=True)]
    return [round(value, 7) for value in torch.cat(picked).tolist()]


def _as_parts(messages: list[dict[str, str]]) -> list[dict[str, Any]]:
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def wants_parts(tokenizer: Any) -> bool:
    """Whether the template reads a message only as a list of typed parts, as some multimodal models' do."""

    def shows(messages: list[dict[str, Any]]) -> bool:
        try:
            return _ANSWER in tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template may raise anything.
            return False

    messages = [{"role": "user", "content": _ANSWER}]
    return not shows(messages) and shows(_as_parts(messages))


def chat_text(tokenizer: Any, messages: list[dict[str, str]], *, prompt: bool, template: str | None = None) -> str:
    shaped = _as_parts(messages) if wants_parts(tokenizer) else messages
    return tokenizer.apply_chat_template(shaped, tokenize=False, add_generation_prompt=prompt, chat_template=template)


def with_json_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As OpenAI's API has calls, and as DeepSeek's templates want them."""

    def written(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def agent_text(tokenizer: Any, messages: list[dict[str, Any]], tools: Any = None, **options: Any) -> str:
    """A conversation that may have calls and reasoning. Unless it ends in an answer, it ends in the prompt for one."""
    options |= {"tools": tools, "tokenize": False, "add_generation_prompt": messages[-1]["role"] != "assistant"}
    try:
        return tokenizer.apply_chat_template(messages, **options)
    except TypeError:
        return tokenizer.apply_chat_template(with_json_arguments(messages), **options)


def lost_features(tokenizer: Any, features: list[str]) -> list[str]:
    """Which of "tools" and "reasoning" the chat template does not render, of those among `features`."""
    lost = []
    if "tools" in features:
        text = agent_text(tokenizer, TOOL_USE, TOOLS)
        if not (_WEATHER["description"] in text and text.count("Paris") > 1 and TOOL_USE[-1]["content"] in text):
            lost.append("tools")
    if "reasoning" in features and _WHY not in agent_text(tokenizer, REASONED, enable_thinking=True):
        # Some templates have the model reason, and show that in no finished turn.
        inline = [EXCHANGE[0], EXCHANGE[1] | {"content": f"<think>{_WHY}</think>{_ANSWER}"}]
        if _WHY in agent_text(tokenizer, inline) and "<think>" not in agent_text(tokenizer, EXCHANGE[:1]):
            lost.append("reasoning")
    return lost


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], *, prompt: bool) -> list[int]:
    return tokenizer(chat_text(tokenizer, messages, prompt=prompt), add_special_tokens=False)["input_ids"]


def positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the chat template writes after an answer, or else the tokenizer's own last token."""
    if tokenizer.chat_template:
        text = chat_text(tokenizer, EXCHANGE, prompt=False)
        if _ANSWER not in text:
            raise ValueError("the template leaves out the assistant's answer")
        for token in tokenizer(text.rpartition(_ANSWER)[2], add_special_tokens=False)["input_ids"]:
            if token in tokenizer.added_tokens_decoder and tokenizer.decode([token]).strip():
                return token
    return tokenizer.eos_token_id


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

"""Take an answer apart into reasoning, text and tool calls, with transformers' response parsing."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema


@dataclass(frozen=True)
class Response:
    """Each call is `{"name": ..., "arguments": {...}}`. If any is malformed there are none, and `text` holds them."""

    text: str
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def as_message(self) -> dict[str, Any]:
        calls = [{"id": "", "type": "function", "function": call} for call in self.calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


def hermes_response_template(before_answer: str, stop: str) -> dict[str, Any]:
    """For `<think>` and `<tool_call>`. `before_answer` is what the chat template writes after the user's message."""
    anchor = before_answer.partition("<think>")[0]
    return {
        "defaults": {"role": "assistant"},
        **({"start_anchor": anchor} if anchor.strip() else {"start_anchor_pattern": r"\Z"}),
        "fields": {
            "reasoning_content": {"open_pattern": r"\s*<think>", "close_pattern": r"</think>\s*", "content": "text"},
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close_pattern": r"</tool_call>\s*",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close_pattern": re.escape(stop) + r"\s*", "content": "text"},
        },
    }


def own_response_template(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any] | None:
    """The tokenizer's, or the one that TRL has for its chat template."""
    known = SimpleNamespace(chat_template=tokenizer.chat_template, response_template=tokenizer.response_template)
    if known.response_template is None:
        with suppress(ValueError):
            add_response_schema(known)
    return known.response_template


def parse_response(
    tokenizer: PreTrainedTokenizerBase, prompt: str, answer: str, tools: list[dict[str, Any]] | None = None
) -> Response:
    """`answer` is without its stop token. A model that does not say how to parse it is read in Hermes' form."""
    template = own_response_template(tokenizer)
    if template is None:
        template = hermes_response_template("", tokenizer.eos_token or "</s>")
        prompt, answer = "", ("<think>" if prompt.rstrip().endswith("<think>") else "") + answer
    try:
        message = tokenizer.parse_response(answer, template, prefix=prompt, tools=tools or None)
        functions = [call.get("function", call) for call in message.get("tool_calls", ())]
        calls = [{"name": function["name"], "arguments": function.get("arguments") or {}} for function in functions]
    except (ValueError, TypeError, LookupError, AttributeError):  # A model can write anything between the tags.
        return Response(answer)
    if not all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
        return Response(answer)
    # A model's own way to parse may know nothing of reasoning.
    inline, _, text = (message.get("content") or "").rpartition("</think>")
    reasoning = message.get("reasoning_content") or message.get("thinking") or inline.replace("<think>", "").strip()
    return Response(text.lstrip() if inline else text, reasoning, calls)

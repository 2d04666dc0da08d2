"""Learn what a chat template can express, and how it ends an answer, by rendering small conversations with it."""

import json
from dataclasses import dataclass
from typing import Any

from chunk_trl.data.layouts.images import with_parts
from chunk_trl.data.layouts.messages import Message
from chunk_trl.data.readers.records import BadRow, quoted
from chunk_trl.data.tokenize.extensions import Source
from chunk_trl.data.tokenize.vocabulary import Vocabulary, shared_length
from chunk_trl.errors import InputError

MARK = "Zq7mark"
_USER = {"role": "user", "content": "Zq7user"}
_ANSWER = {"role": "assistant", "content": MARK}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"x": MARK}}}],
}
_RESULT = {"role": "tool", "content": "Zq7result", "tool_call_id": "call00001", "name": "probe"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Zq7tool", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Ending:
    """The token that ends an answer. Where the template does not write it, it takes the place of `trailer`."""

    token: str
    written: bool = True
    trailer: str = ""

    def cut(self, text: str) -> tuple[str, str]:
        """Split a rendered answer into what the model should produce, stop token included, and what follows."""
        if self.written and (at := text.rfind(self.token)) >= 0:
            return text[: at + len(self.token)], text[at + len(self.token) :]
        return text.removesuffix(self.trailer) + self.token, ""


class Template:
    def __init__(self, vocabulary: Vocabulary, source: Source) -> None:
        self.vocabulary, self.source = vocabulary, source
        self.lost_by_shape: dict[str, str | None] = {}  # what `Conversation` has found this template to leave out
        self.reasoning_key = _REASONING_KEYS[0]
        # Templates disagree on the form of a call: arguments as an object or as JSON, with or without `content`.
        self.arguments_as_json = self.calls_without_content = False
        self.wants_parts = False  # some multimodal models' templates read a message only as a list of typed parts
        self.wants_parts = _USER["content"] not in self._try([_USER, _ANSWER])
        try:
            exchange = self.render([_USER, _ANSWER])
        except BadRow as error:
            raise InputError(
                f"On a plain question and answer, {error}. Give another with --chat_template_path."
            ) from None
        if MARK not in exchange or _USER["content"] not in exchange:
            raise InputError(
                "The chat template leaves out the text of messages. Give another with --chat_template_path."
            )

        self.ending = self._ending(exchange) or Ending(
            vocabulary.eos, written=False, trailer=exchange.rpartition(MARK)[2]
        )
        self.has_system = "Zq7system" in self._try([{"role": "system", "content": "Zq7system"}, _USER], prompt=True)
        self.has_tools = "Zq7tool" in self._try([_USER], _TOOLS, prompt=True)
        self.has_calls = self._find_call_form()
        self.has_reasoning = self._find_reasoning_key()
        prompt = self._try([_USER], prompt=True)
        self.opens_reasoning = prompt.rstrip().endswith("<think>")
        inline = self._try([_USER, _ANSWER | {"content": f"<think>Zq7why</think>{MARK}"}])
        # DeepSeek-R1 has its model reason, and shows the reasoning in no finished turn.
        self.erases_reasoning = MARK in inline and "Zq7why" not in inline and not self.has_reasoning
        self.takes_reasoning = self.has_reasoning or self.opens_reasoning or self.erases_reasoning
        # What the model itself writes before the text of an answer, such as gpt-oss's channel.
        self.header = exchange.rpartition(MARK)[0][len(prompt) :] if exchange.startswith(prompt) else ""
        self.before_answer = prompt.rpartition(_USER["content"])[2]
        self.call_ending = self._call_ending() if self.has_calls else self.ending

    def render(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False, options: dict[str, Any] | None = None
    ) -> str:
        messages = [self._call_form(message) if "tool_calls" in message else message for message in messages]
        messages = [
            with_parts(each) if "images" in each or (self.wants_parts and "content" in each) else each
            for each in messages
        ]
        if self.reasoning_key != "reasoning_content":
            renamed = {"reasoning_content": self.reasoning_key}
            messages = [{renamed.get(key, key): value for key, value in message.items()} for message in messages]
        try:
            source = self.source
            if isinstance(source, dict):
                source = source["tool_use" if tools and "tool_use" in source else "default"]
            return self.vocabulary.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=prompt,
                tokenize=False,
                **options or {},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(f"the model's chat template fails: {quoted(error, 200)}") from error

    def _try(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def _call_form(self, message: Message) -> Message:
        message = dict(message)
        if self.arguments_as_json:
            message["tool_calls"] = [
                call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
        if self.calls_without_content and not message["content"]:
            del message["content"]
        return message

    def _find_call_form(self) -> bool:
        for without_content, as_json in ((False, False), (False, True), (True, False), (True, True)):
            self.calls_without_content, self.arguments_as_json = without_content, as_json
            call = self._try([_USER, _CALL], _TOOLS)
            answered = self._try([_USER, _CALL, _RESULT], _TOOLS, prompt=True)
            if MARK in call and str({"x": MARK}) not in call and _RESULT["content"] in answered:
                return True
        self.calls_without_content = self.arguments_as_json = False
        return False

    def _find_reasoning_key(self) -> bool:
        for key in _REASONING_KEYS:
            self.reasoning_key = key
            if "Zq7why" in self._try([_USER, _ANSWER | {"reasoning_content": "Zq7why"}]):
                return True
        self.reasoning_key = _REASONING_KEYS[0]
        return False

    def _ending(self, exchange: str) -> Ending | None:
        """Compare what follows an answer that is the last message with what follows one that is not."""
        tail = exchange.rpartition(MARK)[2]
        going_on = self._try([_USER, _ANSWER, _USER], prompt=True).rpartition(MARK)[2]
        added_in, eos = self.vocabulary.added_in, self.vocabulary.eos
        # Phi-3 follows its end-of-turn token with EOS at the very end only; gpt-oss has another token there.
        if always := added_in(tail[: shared_length(tail, going_on)]):
            # Early Llama 3 templates open a new turn after every conversation, asked or not.
            opens_unasked = self._try([_USER]) == self._try([_USER], prompt=True)
            return Ending(eos if eos in always else always[0 if opens_unasked else -1])
        if at_the_end := added_in(tail):
            return Ending(at_the_end[0])
        # GLM writes nothing after an answer, and stops on the token that opens the next turn.
        opener = added_in(going_on)[:1]
        if opener and going_on.startswith(opener[0]):
            return Ending(opener[0], written=False, trailer=tail)
        return None

    def _call_ending(self) -> Ending:
        tail = self._try([_USER, _CALL], _TOOLS).rpartition(MARK)[2]
        if not self.ending.written:
            if self.ending.token == self.vocabulary.eos:
                return self.ending
            going_on = self._try([_USER, _CALL, _RESULT], _TOOLS, prompt=True).rpartition(MARK)[2].removeprefix(tail)
            opener = self.vocabulary.added_in(going_on)[:1]
            return Ending(opener[0], written=False) if opener and going_on.startswith(opener[0]) else self.ending
        last = self.vocabulary.added_in(tail)[-1:]
        if self.ending.token in tail or not last or not tail.rstrip().endswith(last[0]):
            return self.ending
        return Ending(last[0])

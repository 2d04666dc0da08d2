"""Find the answers in a rendered conversation, whether or not the template marks them.

An answer is what the template adds to its own generation prompt, up to the stop token. So every answer is trained
after the text that it will follow at inference.
"""

import re
from dataclasses import dataclass, field

from chunk_trl.data.layouts.messages import Message
from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.tokenize import as_text
from chunk_trl.data.tokenize.remarks import Remark
from chunk_trl.data.tokenize.template import MARK, Template
from chunk_trl.data.tokenize.vocabulary import shared_length

_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_EMPTY_BLOCK = re.compile(r"\s*(<(\w+:)?think>\s*</(\w+:)?think>|<\|channel>thought\s*<channel\|>)\s*")
_PROMPT_END = 100  # characters, within which a prompt may have opened a think block
# Each answer costs a rendering of all before it, so in a longer conversation only those within reach are found.
_FEW_ANSWERS = 16


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str
    stop: str
    tail: str


@dataclass
class Transcript:
    """Rendered text, with the start, the end and the stop token of each answer in it."""

    text: str
    answers: list[tuple[int, int, str]] = field(default_factory=list)


class Conversation:
    """A chat, rewritten in the terms that the template has."""

    def __init__(self, chat: Chat, template: Template, remarks: set[Remark]) -> None:
        self.template, self.remarks, self.options, self.tools = template, remarks, chat.options, chat.tools
        messages = [self._tidy(message) for message in chat.messages]
        if self.tools and not template.has_tools:
            messages, self.tools = as_text.tools_as_text(messages, self.tools), []
            remarks.add(Remark.TOOLS_AS_TEXT)
        if not template.has_calls and any("tool_calls" in m or m["role"] == "tool" for m in messages):
            messages = as_text.calls_as_text(messages)
            remarks.add(Remark.CALLS_AS_TEXT)
        if not template.has_system and any(message["role"] == "system" for message in messages):
            messages = as_text.system_as_text(messages)
            remarks.add(Remark.SYSTEM_AS_TEXT)
        self.messages = messages
        # No rewriting adds or removes a message of the assistant's.
        moved = dict(zip(_of_the_assistant(chat.messages), _of_the_assistant(messages), strict=True))
        self.answers = [moved[at] for at in chat.answers]

    def _tidy(self, message: Message) -> Message:
        vocabulary, content = self.template.vocabulary, message["content"]
        if vocabulary.special.search(content):
            # Data made for another trainer often has these typed in, and the template is about to add its own.
            content = content.removeprefix(vocabulary.bos)
            for stop in (self.template.ending.token, vocabulary.eos):
                if message["role"] == "assistant" and content.rstrip().endswith(stop):
                    content = content.rstrip().removesuffix(stop)
            if vocabulary.special.search(content):
                self.remarks.add(Remark.SPECIAL_TOKEN)
        reasons = message["role"] == "assistant" and (self.template.has_reasoning or self.template.opens_reasoning)
        if reasons and "reasoning_content" not in message and (thinking := _THINKING.match(content)):
            reasoning = {"reasoning_content": thinking[1].strip()} if thinking[1].strip() else {}
            return message | reasoning | {"content": content[thinking.end() :]}
        return message | {"content": content}

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        bos = self.template.vocabulary.bos
        text = self.template.render(messages, self.tools, prompt=prompt, options=self.options)
        return text[len(bos) :] if bos and text.startswith(bos * 2) else text

    def prompt(self, at: int) -> str:
        return self._render(self.messages[:at], prompt=True)

    def turn(self, at: int) -> Turn:
        """An empty think block goes to the prompt, since a model that is trained on it learns not to think."""
        message, prompt, through = self.messages[at], self.prompt(at), self._render(self.messages[: at + 1])
        reasoning, thinks = message.get("reasoning_content", "").strip(), prompt.rstrip().endswith("<think>")
        if reasoning and not thinks and not through.startswith(prompt):
            # The prompt has already closed an empty think block, so the model is not to reason here.
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            through = self._render([*self.messages[:at], bare])
        if through.startswith(prompt):
            written = through[len(prompt) :]
        else:
            # The template shows a finished turn otherwise than a turn to come: see where its text would begin.
            head = self._render([*self.messages[:at], {"role": "assistant", "content": MARK}]).rpartition(MARK)[0]
            written = through[shared_length(head, through) :]
        if thinks and "</think>" not in written:  # DeepSeek-R1 erases what it prompts for.
            written = f"{reasoning}\n</think>\n\n{written}"
        ending = self.template.call_ending if "tool_calls" in message else self.template.ending
        answer, tail = ending.cut(written)
        if not all(
            _squeezed(part) in _squeezed(answer) for part in (reasoning, message["content"]) if part not in answer
        ):
            self.remarks.add(Remark.LEFT_OUT)
        empty = _empty_thinking(prompt, answer, message["content"])
        return Turn(prompt + answer[:empty], answer[empty:], ending.token, tail)

    def transcripts(self, reach: int | None) -> list[Transcript]:
        """One transcript with every answer in it, or as few as give each answer its own prompt."""
        answers = self.answers
        if reach is not None and len(answers) > _FEW_ANSWERS:
            encode = self.template.vocabulary.encode
            bound = _FEW_ANSWERS
            while bound < len(answers) and len(encode(self.prompt(answers[bound]))) < reach:
                bound *= 2
            answers = answers[:bound] + answers[bound:][-1:]
        transcripts: list[Transcript] = []
        for at in reversed(answers):
            turn = self.turn(at)
            start = len(turn.prompt)
            end = start + len(turn.answer)
            is_within = transcripts and transcripts[-1].text.startswith(turn.prompt + turn.answer)
            if not is_within or end > transcripts[-1].answers[0][0]:
                transcripts.append(Transcript(turn.prompt + turn.answer + turn.tail))
            transcripts[-1].answers.insert(0, (start, end, turn.stop))
        if len(transcripts) > 1:
            self.remarks.add(Remark.SPLIT)
        return transcripts[::-1]


def _empty_thinking(prompt: str, answer: str, content: str) -> int:
    """How many of the answer's first characters belong to an empty think block that the template wrote."""
    before = prompt[-_PROMPT_END:]
    for block in _EMPTY_BLOCK.finditer(before + answer[:_PROMPT_END]):
        if block.start() <= len(before) < block.end(1) and block[1] not in content:
            return block.end() - len(before)
    return 0


def _of_the_assistant(messages: list[Message]) -> list[int]:
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def _squeezed(text: str) -> str:
    return "".join(text.split())

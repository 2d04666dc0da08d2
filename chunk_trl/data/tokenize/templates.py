"""The chat template of a run: the model's own, extended by what the rows need and it cannot express."""

from collections.abc import Iterable
from typing import Any

from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.tokenize import extensions
from chunk_trl.data.tokenize.template import Template
from chunk_trl.data.tokenize.turns import INLINE_REASONING
from chunk_trl.data.tokenize.vocabulary import Vocabulary
from chunk_trl.models.responses import hermes_response_template, own_response_template

FEATURES = ("tools", "reasoning", "system")
_ADDED = {
    extensions.TOOLS: "a list of tools (in the system message)",
    extensions.CALLS: "tool calls (<tool_call> and <tool_response>)",
    extensions.REASONING: "reasoning (<think>)",
    extensions.SYSTEM: "a system role (the message opens the user's)",
}


def features_of(chat: Chat) -> set[str]:
    """Those of `FEATURES` that a conversation has."""
    features = {"tools"} if chat.tools else set()
    for message in chat.messages:
        if message["role"] == "tool" or "tool_calls" in message:
            features.add("tools")
        if message["role"] == "system":
            features.add("system")
        elif message["role"] == "assistant":
            inline = INLINE_REASONING.match(message["content"])
            if "reasoning_content" in message or (inline and inline[1].strip()):
                features.add("reasoning")
    return features


class Templates:
    """A row is rendered with the extensions that it needs itself, so its tokens depend on no other row.

    The template that is saved has those of all rows, which gives the same text: an extension changes only the
    conversations that need it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, tokenizer = vocabulary, vocabulary.tokenizer
        self._original = tokenizer.chat_template
        source = self._original or extensions.plain_template(vocabulary.opening == [tokenizer.bos_token_id])
        self.own = Template(vocabulary, extensions.with_fixed_date(source))
        self.seen: set[str] = set()
        self._extended: dict[tuple[str, ...], Template] = {(): self.own}

    def for_chat(self, chat: Chat) -> Template:
        self.seen |= (features := features_of(chat))
        needed = self._extensions(features)
        if needed not in self._extended:
            self._extended[needed] = Template(self.vocabulary, extensions.extended(self.own.source, needed))
        return self._extended[needed]

    def _extensions(self, features: Iterable[str]) -> tuple[str, ...]:
        own, features = self.own, set(features)
        lists_tools = "tools" in features and not own.has_tools
        needed = {
            extensions.CALLS: "tools" in features and not own.has_calls,
            extensions.TOOLS: lists_tools,
            extensions.REASONING: "reasoning" in features and not own.takes_reasoning,
            extensions.SYSTEM: ("system" in features or lists_tools) and not own.has_system,
        }
        return tuple(extension for extension, is_needed in needed.items() if is_needed)

    def _response_template(self, needed: tuple[str, ...]) -> dict[str, Any] | None:
        own = own_response_template(self.vocabulary.tokenizer)
        hermes = hermes_response_template(self.own.before_answer, self.own.ending.token)
        if extensions.CALLS in needed or not self._original:
            return hermes
        if extensions.REASONING in needed:
            reasoning = {"reasoning_content": hermes["fields"]["reasoning_content"]}
            return own | {"fields": reasoning | own["fields"]} if own else hermes
        return own

    def install(self, features: Iterable[str]) -> list[str]:
        """Give the tokenizer the template for these features, and the way to parse its answers. Returns notes."""
        tokenizer, features = self.vocabulary.tokenizer, set(features)
        needed = self._extensions(features)
        source = extensions.extended(self.own.source, needed)
        # TRL knows how to parse a template's answers by its exact text, so a changed one must carry that along.
        if features & {"tools", "reasoning"} or (self._original and source != self._original):
            tokenizer.response_template = self._response_template(needed)
        tokenizer.chat_template = source

        notes = []
        if not self._original:
            notes.append(
                'The model has no chat template, so it gets a plain one ("### User:", "### Assistant:"), saved with it.'
            )
        elif self.own.source != self._original:
            notes.append(
                f"The chat template prints today's date, which is fixed at {extensions.FIXED_DATE} in training and in "
                "the saved template."
            )
        if needed:
            added = "; ".join(text for extension, text in _ADDED.items() if extension in needed)
            notes.append(f"The chat template is extended, and saved so, with: {added}.")
        return notes

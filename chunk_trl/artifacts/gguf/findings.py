"""Ask llama.cpp about a file, and judge its answers. Each rule gives one row of the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from chunk_trl.artifacts.check.check_model import CheckResult
from chunk_trl.artifacts.check.findings import Finding
from chunk_trl.artifacts.fingerprint.probe import REASONED, TOOL_USE, TOOLS, agent_text, with_json_arguments
from chunk_trl.artifacts.fingerprint.record import TEXTS
from chunk_trl.artifacts.gguf import divergence
from chunk_trl.artifacts.gguf.divergence import FLOATS, KL_ALLOWED, finer_type
from chunk_trl.artifacts.gguf.reference import CALL_TOKENS, QUESTION, Reference
from chunk_trl.artifacts.gguf.server import Server, ServerFault

_TOKENS_ASKED = 100
_STANDARD_ERRORS = 3
_TURNS = [*QUESTION, {"role": "assistant", "content": "Air scatters blue light."}, {"role": "user", "content": "Why?"}]
_CHATS = (QUESTION, _TURNS, [{"role": "system", "content": "Answer briefly."}, *_TURNS])
_WITH_FEATURE: dict[str, list[tuple[Any, Any]]] = {
    "tools": [(TOOL_USE, TOOLS), ([_CHATS[-1][0], *TOOL_USE, *_TURNS[1:]], TOOLS)],
    "reasoning": [([*REASONED, *QUESTION], None)],
}
_NEW_TOKENS_ASKED = 64
NO_THINKING = "--reasoning off"
_SKEW = "Use a converter and programs of one llama.cpp version, with --llama_cpp."


def _first_difference(first: Sequence[Any], second: Sequence[Any]) -> int:
    return next(at for at in range(len(first) + 1) if first[at : at + 1] != second[at : at + 1])


@dataclass(frozen=True)
class Examination:
    """One file under one server."""

    server: Server
    reference: Reference
    type: str

    def tokens(self) -> Finding:
        tokenizer = self.reference.tokenizer
        whole = not tokenizer.chat_template  # with a template, the next row sees to BOS
        for text in TEXTS:
            ours = tokenizer(text, add_special_tokens=whole)["input_ids"]
            if (theirs := self.server.tokenize(text, add_special=whole)) != ours:
                cause = "The converter misread the tokenizer. A SentencePiece model needs its tokenizer.model."
                return Finding("tokens", "fail", self._parting(ours, theirs), cause)
        return Finding("tokens", "pass", "llama.cpp splits text as transformers does")

    def _parting(self, ours: list[int], theirs: list[int]) -> str:
        at = _first_difference(ours, theirs)
        wanted, found = (self.reference.tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (ours, theirs))
        return f"at token {at + 1}, llama.cpp has {found} where training had {wanted}"

    def _apart_from_spaces(self, ids: list[int]) -> tuple[str, list[int]]:
        """llama.cpp puts a space after a SentencePiece model's special tokens, which such models mostly bear."""
        tokenizer = self.reference.tokenizer
        special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        return "".join(tokenizer.decode(ids).split()), [id_ for id_ in ids if id_ in special]

    def template(self) -> Finding:
        tokenizer, warning = self.reference.tokenizer, None
        if not tokenizer.chat_template:
            return Finding("template", "pass", "none, as in training; chat programs will guess one, so prompt it raw")
        features = [feature for feature in _WITH_FEATURE if feature in self.reference.chat_features]
        chats = [(messages, None) for messages in _CHATS] + [chat for name in features for chat in _WITH_FEATURE[name]]
        for messages, tools in chats:
            try:
                text = agent_text(tokenizer, messages, tools)
            except Exception:  # Some templates refuse a system message.
                continue
            # llama.cpp leaves out a template's BOS, and adds it as a token.
            wanted = (text, text.removeprefix(tokenizer.bos_token or ""))
            sent = with_json_arguments(messages)
            if (found := self.server.render(sent, tools)) not in wanted:
                if (unthinking := self.server.render(sent, tools, enable_thinking=False)) not in wanted:
                    at = max(0, _first_difference(found, text) - 15)
                    detail = f"llama.cpp renders {found[at : at + 60]!r} where training had {text[at : at + 60]!r}"
                    cause = "The file has another template, or llama.cpp misreads this one."
                    return Finding("template", "fail", detail, cause)
                found, warning = unthinking, f"llama-server turns thinking on, unlike training; give it {NO_THINKING}"
            ours = tokenizer(text, add_special_tokens=False)["input_ids"]
            theirs = self.server.tokenize(found, add_special=True)
            if self._apart_from_spaces(ours) != self._apart_from_spaces(theirs):
                cause = "The file adds or lacks BOS, or takes a special token for text."
                return Finding("template", "fail", self._parting(ours, theirs), cause)
            if ours != theirs:
                warning = warning or f"the same text, spaced otherwise: {self._parting(ours, theirs)}"
        same = "conversations give the text and the tokens of training"
        same += f", with {' and '.join(features)} too" if features else ""
        return Finding("template", "warn" if warning else "pass", warning or same)

    def stop_token(self) -> Finding:
        tokenizer, taught = self.reference.tokenizer, self.reference.taught_stops
        if not taught:
            return Finding("stop token", "skip", "the tokenizer has no end token")
        names = tokenizer.convert_ids_to_tokens(taught)
        for token, name in zip(taught, names, strict=True):
            if not self.server.stops_on(self.reference.probes[0][:4], token):
                cause = "The file has another end token, so answers would run on."
                return Finding("stop token", "fail", f"llama.cpp does not stop on {name}, which ends an answer", cause)
        # llama.cpp knows the usual stop tokens by name, but other programs go by the file's own.
        end, known = self.server.ask("/props").get("eos_token"), [*self.reference.stops, tokenizer.eos_token_id]
        if end is not None and end not in tokenizer.convert_ids_to_tokens([id_ for id_ in known if id_ is not None]):
            cause = "Answers would be cut short at that token, or run on in other programs."
            return Finding("stop token", "fail", f"the file's end token is {end!r}, not {names[0]}", cause)
        return Finding("stop token", "pass", f"llama.cpp stops on {', '.join(names)}")

    def new_tokens(self) -> Finding | None:
        """Of a sample of the tokens that training added: llama.cpp reads each as that token, and prints it."""
        tokenizer, new = self.reference.tokenizer, self.reference.new_tokens
        if not new:
            return None
        printed = self.reference.printed
        for token in {*new[:: 1 + len(new) // _NEW_TOKENS_ASKED], *[each for each in printed if each in new][:32]}:
            text = tokenizer.decode([token])
            if "\ufffd" in text or (token in tokenizer.added_tokens_decoder and token not in printed):
                continue  # a part of a character, or a stop token
            ours, theirs = (
                tokenizer.encode(text, add_special_tokens=False),
                self.server.tokenize(text, add_special=False),
            )
            if ours != theirs:
                return Finding("new tokens", "fail", self._parting(ours, theirs), f"The file lacks {text!r}. {_SKEW}")
            if (written := self.server.forced(self.reference.probes[0][:4], token)["content"]).strip() != text.strip():
                cause = "llama.cpp takes it for a control token, by its type or by its name; choose another spelling."
                return Finding("new tokens", "fail", f"llama.cpp prints {written!r} for {text!r}", cause)
        return Finding("new tokens", "pass", f"llama.cpp reads and prints a sample of the {len(new):,} that were added")

    def tool_call(self) -> Finding | None:
        if "tools" not in self.reference.chat_features:
            return None
        if self.reference.call is None:
            return Finding("tool call", "skip", "in transformers, the model makes no call for the sample question")
        name, options = self.reference.call["name"], {}
        if self.server.render(TOOL_USE[:1], TOOLS) not in agent_text(self.reference.tokenizer, TOOL_USE[:1], TOOLS):
            options = {"enable_thinking": False}
        message = self.server.chat(TOOL_USE[:1], TOOLS, CALL_TOKENS, **options)
        if [call["function"]["name"] for call in message.get("tool_calls") or ()][:1] == [name]:
            return Finding(
                "tool call", "pass", "the OpenAI endpoint returns `tool_calls` where transformers makes a call"
            )
        if name in (message.get("content") or "") or self.type == "F32":
            cause = "llama.cpp cannot parse calls in this chat template's form; update it."
            return Finding(
                "tool call", "fail", "the OpenAI endpoint returns text where transformers makes a call", cause
            )
        return Finding("tool call", "warn", f"in {self.type}, the model makes no call where it does in transformers")

    def likeliest(self) -> divergence.Likeliest:
        prompts = (probe[: at + 1] for probe in self.reference.probes for at in range(len(probe)))
        return [self.server.likeliest(prompt, _TOKENS_ASKED, self.reference.letter) for prompt in prompts]

    def distribution(self, kl: float, agreement: float) -> Finding:
        allowed = KL_ALLOWED[self.type]
        detail = (
            f"KL divergence {kl:.2g} nats a token, {allowed:g} allowed for {self.type}; "
            f"the same top token {agreement:.0%}"
        )
        if kl <= allowed:
            return Finding("distribution", "pass", detail)
        cause = f"The file holds other weights, or llama.cpp computes this architecture otherwise. {_SKEW}"
        if self.type not in FLOATS:
            cause = f"Try --quantize {finer_type(self.type, 2)}. If F16 fails too, the conversion is at fault."
        return Finding("distribution", "fail", detail, cause)

    def update(self, file: divergence.Likeliest) -> list[Finding]:
        if self.reference.base is None:
            return [Finding("update", "skip", "the base's answers are not on record; name the base with --base")]
        update = divergence.measure_update(self.reference.log_probs, self.reference.base, file)
        if not update.size:
            return [Finding("update", "fail", "the model answers exactly as its base", "Training changed nothing.")]
        finer = finer_type(self.type, 2 * update.error / update.size)
        detail = f"it carries {update.share:.0%} of the fine-tune, give or take {2 * update.doubt:.0%}"
        if abs(update.share - 1) < 0.5:
            rows = [Finding("update", "pass", f"nearer to the tuned model than to the base: {detail}")]
        elif abs(update.share - 1) > _STANDARD_ERRORS * update.doubt:
            cause = f"The file holds the base or another model, or {self.type} rounded the fine-tune away; try {finer}."
            return [Finding("update", "fail", f"not the tuned model: {detail}", cause)]
        else:
            rows = [Finding("update", "warn", f"too coarse to tell the tuned model from the base: {detail}")]
        cost = (
            f"{self.type} shifts a token's log-probability by {update.error:.2g} nats, and the fine-tune shifted it by "
            f"{update.size:.2g} (root mean square; far more than the KL divergence, in which shifts up and down cancel)"
        )
        if update.error > update.size:
            advice = f"quantizing costs more than the fine-tune changed: {cost}; {finer} is finer"
            return [*rows, Finding("quantization", "warn", advice)]
        return [*rows, Finding("quantization", "pass", cost)]

    def answers(self, checked: CheckResult, limit: int) -> tuple[Finding, list[dict[str, Any]]]:
        """To the prompts that the model itself answered in `checked`."""
        samples, system = [], checked.system
        for prompt in (sample["prompt"] for sample in checked.samples):
            text = f"{system}\n\n{prompt}" if system else prompt
            try:
                if self.reference.tokenizer.chat_template:
                    opening = [{"role": "system", "content": system}] if system else []
                    text = self.server.render([*opening, {"role": "user", "content": prompt}])
                answer = self.server.complete(text, limit)
            except ServerFault as fault:  # such as for bytes that make no text
                # The server's words may quote the answer, so they go where a card does not show them.
                return Finding("generation", "warn", "llama.cpp made no text of an answer", str(fault)), []
            stopped = answer["stop_type"] == "eos"
            samples.append({"prompt": prompt, "answer": answer["content"], "stopped": stopped, "repeats": False})
        here, there = (sum(sample["stopped"] for sample in some) for some in (samples, checked.samples))
        detail = f"{here} of {len(samples)} answers stopped by themselves; in transformers, {there}"
        return Finding("generation", "warn" if there and not here else "pass", detail), samples

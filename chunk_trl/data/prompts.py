"""Rows as prompts, for the trainers that learn from their model's own answers. A row needs no answer of its own.

A stored row has the prompt's tokens, and as JSON all that its rewards get, since columns may hold anything.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import Inspection, rows
from chunk_trl.data.layouts.columns import ANSWER_NAMES, QUESTION_NAMES, Layout, RowKind, detect
from chunk_trl.data.layouts.members import as_text, is_empty
from chunk_trl.data.layouts.messages import MEDIA, Message, MessageReader
from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.layouts.samples import Builder, Chat, Raw, Sample, identity
from chunk_trl.data.pipeline import Pipeline
from chunk_trl.data.prepare import STREAM_ROWS_INSPECTED, PreparedData, prepare_rows
from chunk_trl.data.readers.records import BadRow, Record, fold, quoted, utf8
from chunk_trl.data.row_limit import BEYOND_THE_LIMIT, RowLimit
from chunk_trl.data.sources.locate import listed
from chunk_trl.data.store import JSON_COLUMN as ROW
from chunk_trl.data.tokenize.encoding import Encoded, Encoder
from chunk_trl.data.tokenize.turns import Conversation
from chunk_trl.errors import InputError

REFERENCE = "reference_answer"  # the row's answer as the model would write it, and what is needed to parse one
_STAND_IN = "(no answer)"  # a chat template renders a prompt only together with an answer
_FINAL_ANSWERS = ("answer", "final_answer", "ground_truth")
_ANY_ANSWER = (*_FINAL_ANSWERS, *ANSWER_NAMES, "target")
_KEYWORDS = ("prompt", "prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class ChatPrompt(Chat):
    columns: str = "{}"


@dataclass(frozen=True)
class RawPrompt(Raw):
    columns: str = "{}"


class _PromptBuilder(Builder):
    def heed_marks(self) -> None:
        """Beside a prompt alone, a column such as `label` is what the rewards go by."""
        if "answer" in self.columns or "chat" in self.columns:
            super().heed_marks()

    def text(self, part: str) -> str:
        if part != "answer":
            return super().text(part)
        text = "" if isinstance(self.peek(part), list | dict) else super().text(part)
        return text if text.strip() else _STAND_IN

    def chat(self, prompt: list[Message], rest: list[Message]) -> Chat:
        if rest and rest[-1]["role"] == "assistant" and not (rest[-1]["content"].strip() or "tool_calls" in rest[-1]):
            rest = rest[:-1]
        if not rest or rest[-1]["role"] != "assistant":
            rest = [*rest, {"role": "assistant", "content": self._first_of(*_ANY_ANSWER) or _STAND_IN}]
        elif "chat" in self.columns and "tool_calls" not in rest[-1] and (final := self._first_of(*_FINAL_ANSWERS)):
            rest = [*rest[:-1], {"role": "assistant", "content": final}]  # the conversation's own may be wrong
        return super().chat(prompt, rest)

    def _first_of(self, *names: str) -> str:
        values = (self.row.get(name) for name in names if not isinstance(self.row.get(name), list | dict))
        return next((text for value in values if (text := as_text(value, "the answer")).strip()), "")


class PromptReader(SampleReader):
    """A text with no answer is a user's message, unless its column is among those that are `continued`."""

    def __init__(self, args: DataArguments, name: str, continued: Collection[str]) -> None:
        super().__init__(args, RowKind(name))
        self.reading, self._continued = replace(self.reading, every_column=True), continued
        self.passed: dict[str, None] = {}

    def notes(self) -> list[str]:
        return [note for note in super().notes() if not note.startswith("These are preference pairs")]

    def _detect(self, record: Record) -> Layout | None:
        columns = list(map(self.columns.name, record.fields))
        mapped = self.columns.mapped(record.fields)
        # Of several answers the first is the reference, and the others are columns like any.
        answers = [name for name in (*mapped, *ANSWER_NAMES) if name in ANSWER_NAMES and name in columns]
        columns = [name for name in columns if name not in answers[1:] or name == answers[0]]
        layout = detect(columns, kind=self.kind, forced=self.forced, mapped=mapped)
        if layout and layout.format not in ("text", "tokens"):
            return layout
        names = ("instruction", *QUESTION_NAMES, "text")
        if not (prompt := next((name for name in (*mapped, *names) if name in names and name in columns), None)):
            return None
        truth = [("answer", name) for name in (*answers, *_ANY_ANSWER) if name in columns][:1]
        is_raw = prompt in self._continued
        is_raw = self.forced in ("prompt_completion", "text") or (is_raw and self.forced == "auto")
        return Layout("prompt_completion" if is_raw else "question_answer", (("prompt", prompt), *truth))

    def _misfit(self, record: Record) -> str:
        return (
            f"none of the columns {', '.join(map(repr, islice(record.fields, 12)))} is a prompt (known are messages, "
            "conversations, prompt, question, problem and instruction). Name yours with "
            "--column_map YOUR_COLUMN=question"
        )

    def _label(self, record: Record) -> Any:
        is_answered = any(
            self.columns.name(name) in ("completion", "messages", "conversations") for name in record.fields
        )
        return SampleReader._label(self, record) if is_answered else None

    def _row(self, record: Record, layout: Layout) -> Row:
        row = self.columns.apply(record.fields)
        if any(column not in row for _, column in layout.required):
            if (own := self._detect(record)) is None:
                raise BadRow(self._misfit(record))
            layout = own
        self.formats["prompt" if [*dict(layout.required)] == ["prompt"] else layout.name] = None
        builder = _PromptBuilder(
            layout, row, record.from_table, MessageReader(self.roles, self.unused_keys), self.options
        )
        sample = builder.build(self.kind)
        assert isinstance(sample, Chat | Raw)
        own_parts = {builder.columns.get(part) for part in ("prompt", "chat")}
        columns = {
            name: value
            for name, value in record.fields.items()
            if not (self.columns.name(name) in own_parts or name in _KEYWORDS or MEDIA.fullmatch(fold(name)))
        }
        self.columns.leave(row, [name for name in row if not MEDIA.fullmatch(name)])
        if (answer := builder.peek("answer")) is not None and not builder.holds_chat("answer"):
            columns["answer"] = answer
        self.passed.update(dict.fromkeys(columns if len(self.passed) < 100 else ()))
        packed = utf8(json.dumps(columns, default=str, ensure_ascii=False)).decode()
        if isinstance(sample, Raw):
            return Row(record.place, RawPrompt(sample.prompt, sample.answer, packed), identity(Raw(sample.prompt, "")))
        self.option_names.update(dict.fromkeys(sample.options if len(self.option_names) < 100 else ()))
        prompt = replace(sample, messages=sample.messages[:-1], answers=[])
        return Row(record.place, ChatPrompt(**vars(sample), columns=packed), identity(prompt))


class PromptEncoder(Encoder):
    """A prompt is never cut: its end is where the answer starts, and its start says what to do."""

    columns = ("prompt_ids", ROW)
    too_long_advice = "Raise --max_length, or lower --max_completion_length."

    def __call__(self, sample: Sample) -> Encoded:
        assert isinstance(sample, ChatPrompt | RawPrompt)
        encoded, vocabulary = Encoded(), self.vocabulary
        if isinstance(sample, ChatPrompt):
            conversation = Conversation(sample, self.templates.for_chat(sample), encoded.remarks)
            (turn,) = conversation.whole_turns(sample.answers[-1:]).values()
            ids, stop = vocabulary.encode_after("", turn.prompt), turn.stop
            prompt, answer, tools = sample.messages[:-1], sample.messages[-1]["content"], sample.tools
            rendered, written = turn.prompt, turn.answer.removesuffix(stop)
        else:
            ids, stop = vocabulary.encode(sample.prompt), vocabulary.eos
            ids = ids if ids[: len(vocabulary.opening)] == vocabulary.opening else vocabulary.opening + ids
            prompt = rendered = sample.prompt  # type: ignore[assignment]
            answer, written, tools = sample.answer, sample.answer, []
        self.too_long = self.too_long or BEYOND_THE_LIMIT
        self._require_whole(len(ids))
        row = json.loads(sample.columns) | {"prompt": prompt}
        has_answer = answer != _STAND_IN
        if has_answer and not is_empty(answer):
            row.setdefault("answer", answer)
            row.setdefault("solution", answer)  # as TRL's own rewards call it
        row[REFERENCE] = {"prompt": rendered, "text": written * has_answer, "tools": tools}
        encoded.sequences.append({"prompt_ids": ids, ROW: json.dumps(row)})  # type: ignore[dict-item]
        encoded.length = encoded.tokens = len(ids)
        encoded.supervised_tokens = has_answer  # for the count of rows that have one
        encoded.stops.add(stop)
        return encoded


@dataclass(frozen=True)
class PromptInspection(Inspection):
    def _counts(self) -> list[str]:
        tally, (data, training, _, *rest) = self.tally, Inspection._counts(self)
        prompts = (
            f"Prompts: {tally.length_at(0.5):,} tokens at the median and {max(tally.lengths):,} at most; "
            f"{rows(tally.supervised_tokens)} with a reference answer."
        )
        return [data.partition(", 0 truncated")[0] + ".", training, prompts, *rest]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"supervised_tokens": 0, "reference_answers": self.tally.supervised_tokens}


def prompt_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_prompts` that a config decides."""
    seed = config.seed if config.data_seed is None else config.data_seed
    name, answer_length = config.objective_shape.name, config.max_completion_length
    return {"max_length": config.max_length, "seed": seed, "name": name, "max_completion_length": answer_length}


def prepare_prompts(
    data_args: DataArguments,
    tokenizer: Any,
    *,
    name: str = "grpo",
    max_length: int | None = 1024,
    max_completion_length: int | None = None,
    seed: int = 42,
    mixture: Any = None,
    show: int = 0,
    row_limit: RowLimit | None = None,
) -> PreparedData:
    """As `prepare_sft`, for prompts of at most `max_length` tokens. A conversation's last answer is the reference."""
    if row_limit and row_limit.positions:
        if (room := row_limit.positions - (max_completion_length or 0)) < 1:
            raise InputError(
                f"--max_completion_length {max_completion_length} leaves no room for a prompt, as the model takes "
                f"{row_limit.positions:,} tokens. Lower it."
            )
        row_limit = replace(row_limit, positions=room)
    reader = PromptReader(data_args, name, () if tokenizer.chat_template else ("prompt", "text"))
    pipeline = Pipeline(reader, PromptEncoder(tokenizer, max_length), data_args.skip_bad_rows, 1)
    data = prepare_rows(data_args, mixture, pipeline, row_limit, seed, show)
    notes = [note for note in data.inspection.notes if not note.startswith("Rows are kept whole")]
    if reader.passed:
        notes.append(f"Columns that go with each prompt: {listed([quoted(name, 30) for name in reader.passed], 30)}.")
    return replace(data, inspection=replace(PromptInspection(**vars(data.inspection)), notes=notes))


def column_names(dataset: Iterable[dict[str, Any]]) -> list[str]:
    """Those that any stored row has, or any of a stream's first."""
    seen = islice(dataset, None if hasattr(dataset, "__len__") else STREAM_ROWS_INSPECTED)
    return list(dict.fromkeys(name for row in seen if ROW in row for name in json.loads(row[ROW])))


def shown_columns(stored: dict[str, Any]) -> str:
    columns = {name: value for name, value in json.loads(stored[ROW]).items() if name not in ("prompt", REFERENCE)}
    return "\n".join(f"{name}: {quoted(value, 200)}" for name, value in columns.items()) or "none"


def unpack(stored: Sequence[dict[str, Any]], names: Sequence[str]) -> list[dict[str, Any]]:
    """Rows as TRL takes them. A column that a row lacks is None."""
    found = [json.loads(row[ROW]) for row in stored]
    blank = dict.fromkeys([*names, *(name for row in found for name in row)])
    return [blank | row for row in found]

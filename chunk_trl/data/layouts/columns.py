"""Decide from a row's column names which layout it has, and which column plays which part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from chunk_trl.data.layouts.messages import is_chat
from chunk_trl.data.readers.records import BadRow, fold, quoted

# For each part, the names it goes by. The first is the usual one.
_CHAT = ("messages", "conversations", "conversation")
QUESTION_NAMES = ("question", "prompt", "query", "problem", "input", "user")
ANSWER_NAMES = ("answer", "response", "output", "completion", "solution", "assistant")
_Parts = dict[str, tuple[str, ...]]
_PAIR: _Parts = {
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
}
_SHAPES: dict[str, _Parts] = {
    "messages": {"chat": _CHAT[:1]},
    "sharegpt": {"chat": _CHAT[1:]},
    "prompt_completion": {"prompt": ("prompt",), "answer": ("completion",)},
    "alpaca": {"prompt": ("instruction",), "answer": ("output", "response", "answer", "completion")},
    "question_answer": {"prompt": QUESTION_NAMES, "answer": ANSWER_NAMES},
    "preference": _PAIR,
    "tokens": {"input_ids": ("input_ids",)},
    "text": {"text": ("text",)},
    "gemini": {"chat": ("contents",)},
}
FORMATS = tuple(_SHAPES)
# These count only where no layout with answers fits: many data sets carry them as extras.
_LAST_RESORTS = ("preference", "tokens", "text", "gemini")
PAIR_PROMPTS = ("prompt", "instruction", *_CHAT, "question", "query", "input")

VERDICTS = ("kto_tag", "label", "desirable")

_OF_A_CHAT: _Parts = {
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
    "verdict": (*VERDICTS, "train", "trainable"),
    "weight": ("weight", "loss_weight", "sample_weight"),
}
_OF_MESSAGES: _Parts = _OF_A_CHAT | {"mask": ("loss_mask",)}
_OF_A_QUESTION: _Parts = _OF_A_CHAT | {"input": ("input",), "context": ("context",), "history": ("history",)}
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_OF_TOKENS: _Parts = {name: (name,) for name in ("labels", "attention_mask", *LOSS_MASKS)}
_EXTRAS: dict[str, _Parts] = {
    "messages": _OF_MESSAGES,
    "sharegpt": _OF_MESSAGES,
    "prompt_completion": _OF_A_CHAT,
    "gemini": _OF_A_CHAT,
    "tokens": _OF_TOKENS,
    "text": {},
}
COLUMNS = frozenset(
    name for parts in (*_SHAPES.values(), _OF_A_QUESTION, _OF_TOKENS) for names in parts.values() for name in names
)


@dataclass(frozen=True)
class RowKind:
    """What an objective wants of a row. `name` is that of the objective, as an inspection reports it."""

    name: str
    format: str | None = None  # the only one that it reads
    pairs: bool = False  # of a preference row, the rejected answer is kept too
    corpus: bool = False  # rows are documents, and any text file is one
    verdicts: bool = False  # a row that is no pair says whether its answer is desirable, and is kept either way


ANSWERS = RowKind("sft")
PAIRS = RowKind("dpo", "preference", pairs=True)
JUDGED = RowKind("kto", pairs=True, verdicts=True)
DOCUMENTS = RowKind("pretrain", "text", corpus=True)


@dataclass(frozen=True)
class Layout:
    """A format, and for each part that it requires, the folded name of the column that holds it."""

    format: str
    required: tuple[tuple[str, str], ...]

    @property
    def name(self) -> str:
        if self.format != "preference":
            return self.format
        columns = dict(self.required)
        if columns["chosen"] == "preferred_output":
            return "preference_openai"
        flavours = {"instruction": "preference_alpaca", "conversations": "preference_sharegpt"}
        return flavours.get(columns.get("prompt", ""), "preference")

    def parts(self, columns: Iterable[str]) -> dict[str, str]:
        """The required columns, and the optional ones among `columns`."""
        parts = dict(self.required)
        free = set(columns) - set(parts.values())
        for part, names in _EXTRAS.get(self.format, _OF_A_QUESTION).items():
            if name := next((name for name in names if name in free), None):
                parts[part] = name
        return parts


def detect(columns: Iterable[str], *, kind: RowKind, forced: str, mapped: Iterable[str]) -> Layout | None:
    """The one layout that fits these folded column names, or None. Raises `BadRow` if several fit equally well."""
    present = set(columns)
    if kind.verdicts and forced == "auto" and (pair := detect(present, kind=kind, forced="preference", mapped=mapped)):
        return pair  # also beside the columns of an answer, which has no verdict there
    if forced != "auto":
        groups = [[forced]]
    else:
        groups = [[name for name in FORMATS if name not in _LAST_RESORTS], *([name] for name in _LAST_RESORTS)]
    if len(groups) > 1 and _fits("preference", present):
        # Beside a pair of answers, the conversation is their prompt.
        groups[0] = [name for name in groups[0] if "chat" not in _SHAPES[name]]
    fits = [(rank, fit) for rank, group in enumerate(groups) for name in group for fit in _fits(name, present)]
    if not fits and kind.pairs:
        # ms-swift adds the rejected answer to a row that is made for SFT.
        shape = _PAIR | {"chosen": ANSWER_NAMES if present.intersection(ANSWER_NAMES) else _CHAT}
        fits = [(0, fit) for fit in _fits("preference", present, shape)]
    if not fits:
        return None

    def merit(ranked: tuple[int, Layout]) -> tuple[int, int, bool]:
        rank, layout = ranked
        usual = all(column == _SHAPES[layout.format].get(part, (column,))[0] for part, column in layout.required)
        return len({column for _, column in layout.required}.intersection(mapped)), -rank, usual

    top = max(map(merit, fits))
    best = [fit for rank, fit in fits if merit((rank, fit)) == top]
    if len(best) == 1:
        return best[0]
    found = " or as ".join(f"{fit.format} ({', '.join(column for _, column in fit.required)})" for fit in best)
    if len({fit.format for fit in best}) == len(best):
        raise BadRow(f"the columns can be read as {found}; choose with --dataset_format {best[0].format}")
    part, column = next(pair for pair in best[0].required if pair not in best[1].required)
    usual_name = _SHAPES[best[0].format][part][0]
    raise BadRow(f"the columns can be read as {found}; choose with --column_map {column}={usual_name}")


def _fits(name: str, present: set[str], shape: _Parts | None = None) -> list[Layout]:
    shape = shape or _SHAPES[name]
    choices = product(*([(part, column) for column in names if column in present] for part, names in shape.items()))
    layouts = [Layout(name, choice) for choice in choices]
    prompts = [column for column in PAIR_PROMPTS if column in present and column not in shape.get("chosen", ())]
    if name == "preference" and prompts:
        return [Layout(name, (("prompt", prompts[0]), *layout.required)) for layout in layouts]
    if name == "question_answer":
        # Beside an instruction or a question, `input` is more of the prompt and not a rival to it.
        beside = present.intersection(("instruction", *QUESTION_NAMES)) - {"input"}
        layouts = [layout for layout in layouts if not (beside and ("prompt", "input") in layout.required)]
    return layouts


def nothing_fits(fields: Mapping[str, Any], *, kind: RowKind, forced: str, from_table: bool) -> str:
    names = list(fields)
    found = ", ".join(quoted(name, 30) for name in names[:12]) or "none"
    if forced != "auto":
        targets = [names[0] for names in _SHAPES[forced].values()]
        wanted = f"{kind.name.upper() if kind.format else f'--dataset_format {forced}'} needs {' and '.join(targets)}"
    else:
        wanted = "known are messages, conversations, prompt + completion, question + answer, instruction + output, text"
        targets = ["question", "answer"]
    example = " ".join(f"YOUR_COLUMN={target}" for target in targets)
    if forced == "auto" and (chats := [name for name in names if is_chat(fields[name])]):
        example = f"{quoted(fold(chats[0]))[1:-1]}=messages"
    header = " If these are data and not names, add a header line." if from_table else ""
    return f"no layout has the columns {found} ({wanted}).{header} Name yours with --column_map {example}"

"""Read a file or data set into samples: rename its columns, settle its layout, and say what became of each row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from chunk_trl.data.layouts.columns import ANSWERS, COLUMNS, FORMATS, Layout, RowKind, detect, nothing_fits
from chunk_trl.data.layouts.members import Renaming, as_weight, is_empty, parse_map, unused_note
from chunk_trl.data.layouts.messages import ROLES, MessageReader
from chunk_trl.data.layouts.samples import NOT_TO_BE_LEARNED, Builder, Chat, Sample, answers_of, identity
from chunk_trl.data.readers.pictures import IMAGE_COLUMN
from chunk_trl.data.readers.records import BadRow, Broken, Drop, Reading, Record, fold, quoted, take_head
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.data.tokenize.options import read_options
from chunk_trl.errors import InputError

if TYPE_CHECKING:
    from chunk_trl.data.arguments import DataArguments

_ROWS_THAT_VOTE = 20
_MARKED = (
    'A row with a column such as "label" or "kto_tag" false, or with a weight of 0, is not trained on. If that column '
    "means something else, add --column_map COLUMN=unused. `chunk-trl kto` learns from undesirable answers too."
)
# In the layouts of KTO's data, 0 and 1 may be verdicts as well as classes.
_OF_KTO = ("messages", "sharegpt", "prompt_completion")
_UNCLEAR_LABEL = (
    '"label" holds 0 and 1. If 0 marks an answer that is not to be learned, add --column_map label=kto_tag; if it is '
    "a class, add --column_map label=unused."
)
# These may judge the answer, or be what the answer is to say, as in a verifier's data.
_MAY_JUDGE = frozenset(
    prefix + word
    for prefix in ("", "is_", "answer_")
    for word in ("correct", "correctness", "valid", "good", "accepted", "approved", "verified", "passed", "success")
)


@dataclass(frozen=True, slots=True)
class Row:
    """A row that can be used. Rows that say the same have the same `identity`."""

    place: str
    sample: Sample
    identity: int
    continues: bool = False


@dataclass(frozen=True, slots=True)
class Dropped:
    place: str
    reason: Drop


class SampleReader:
    def __init__(
        self, args: "DataArguments", kind: RowKind = ANSWERS, *, text_column: str = "text", images: bool = False
    ) -> None:
        if args.dataset_format not in ("auto", *FORMATS):
            raise InputError(f"--dataset_format {args.dataset_format}: choose from auto, {', '.join(FORMATS)}.")
        self.kind, self.forced = kind, kind.format or args.dataset_format
        renames = parse_map(args.column_map, "--column_map", COLUMNS | {"image", "images", "unused"})
        self.columns = Renaming(renames | ({} if text_column == "text" else {fold(text_column): "text"}), COLUMNS)
        self._mapped = {column for column, target in renames.items() if target != "unused"}
        self.roles = parse_map(args.role_map, "--role_map", ROLES)
        wanted = COLUMNS.union(self.columns.renames)
        self.reading = Reading(
            wanted, args.dataset_encoding, text_column, corpus=kind.corpus, marks=_MAY_JUDGE, images=images
        )
        self.streams = False  # whether the rows are read while training runs
        self.formats: dict[str, None] = {}
        self.unused_keys: dict[str, None] = {}
        try:
            self.options = read_options(args.chat_template_kwargs, "--chat_template_kwargs")
        except BadRow as problem:
            raise InputError(f"{problem}.") from None
        self.option_names = dict.fromkeys(self.options)  # of the flag and of the rows

    def read(self, part: Part) -> Iterator[Row | Dropped | Broken]:
        records = part.read(self.reading)
        head = yield from take_head(records, _ROWS_THAT_VOTE)
        if not head:
            self.reading.notes.append(f"{part.name} holds no readable row.")
        layout, voters = None, [voter for voter in head if isinstance(voter, Record)]
        has_classes = any(_is_class(self._label(voter)) for voter in voters)
        for record in chain(head, records):
            if isinstance(record, Broken):
                yield record
                continue
            try:
                layout = layout or self._layout(voters)
                if layout.format in _OF_KTO and not (has_classes or self.kind.verdicts):
                    has_classes = _is_class(label := self._label(record))
                    if as_weight(label) == 0:
                        raise InputError(f"{record.place}: {_UNCLEAR_LABEL}")
                yield self._row(record, layout)
            except Drop as reason:
                if str(reason) == NOT_TO_BE_LEARNED and not self.kind.verdicts and _MARKED not in self.reading.notes:
                    self.reading.notes.append(_MARKED)
                yield Dropped(record.place, reason)
            except BadRow as problem:
                yield Broken(record.place, str(problem))

    def notes(self) -> list[str]:
        unused = self.columns.notes() + unused_note("Keys in messages and tools", self.unused_keys)
        pairs = "These are preference pairs. SFT trains on the chosen answers; `inspect --task dpo` shows both."
        chosen_only = not self.kind.pairs and any(name.startswith("preference") for name in self.formats)
        return self.reading.notes + unused + ([pairs] if chosen_only else [])

    def require_mapped_columns(self) -> None:
        """Once the data is read. With a mistyped name, the column that was meant would be left out."""
        if unseen := sorted(self.columns.unseen & self._mapped):
            raise InputError(f"--column_map names {quoted(unseen[0])}, but the data has no such column.")

    def warnings(self) -> list[str]:
        return [f"No row has the column {quoted(name)}, which a flag names." for name in sorted(self.columns.unseen)]

    def _detect(self, record: Record) -> Layout | None:
        columns, mapped = map(self.columns.name, record.fields), self.columns.mapped(record.fields)
        return detect(columns, kind=self.kind, forced=self.forced, mapped=mapped)

    def _layout(self, records: list[Record]) -> Layout:
        """The layout of most of these rows, so that a faulty first row is blamed and not the others."""
        votes: Counter[Layout] = Counter()
        doubt = None
        for record in records:
            try:
                if layout := self._detect(record):
                    votes[layout] += 1
            except BadRow as ambiguity:
                doubt = doubt or f"{record.place}: {ambiguity}."
        if votes:
            return votes.most_common(1)[0][0]
        raise InputError(doubt or f"{records[0].place}: {self._misfit(records[0])}.")

    def _misfit(self, record: Record) -> str:
        return nothing_fits(record.fields, kind=self.kind, forced=self.forced, from_table=record.from_table)

    def _label(self, record: Record) -> Any:
        """The row's `label`, unless that is true or false, or another column has the verdict."""
        row = {self.columns.name(name): value for name, value in record.fields.items()}
        is_verdict = "kto_tag" in row or str(row.get("label")).strip().lower() in ("true", "false")
        return None if is_verdict else row.get("label")

    def _refuse_unclear_verdict(self, row: dict[str, Any], place: str) -> None:
        """A stream is asked about at once, since its first false row may come hours into the run."""
        for name in sorted(_MAY_JUDGE.intersection(row)):
            if as_weight(row[name]) in ((0, 1) if self.streams else (0,)):
                raise InputError(
                    f'{place}: "{name}" is {"true" if as_weight(row[name]) else "false"}. If false marks a wrong '
                    f"answer, add --column_map {name}=kto_tag to leave such rows out; to train on them, add "
                    f"--column_map {name}=unused."
                )

    def _row(self, record: Record, layout: Layout) -> Row:
        row = self.columns.apply(record.fields)
        if missing := [column for _, column in layout.required if column not in row]:
            # Joined files mix layouts. But neither an extra such as `text` nor what is left of this layout makes a row.
            own = self._detect(record)
            if own is None or own.format == "text" or {*dict(own.required).values()} <= {*layout.parts(row).values()}:
                has = listed([f"{quoted(key, 30)}: {quoted(value, 20)}" for key, value in record.fields.items()])
                raise BadRow(f"the row has no {' or '.join(map(quoted, missing))}; it has {has or 'nothing'}")
            layout = own
        self.formats[layout.name] = None
        keys: dict[str, None] = {}
        messages = MessageReader(self.roles, keys, takes_images=self.reading.images)
        builder = Builder(layout, row, record.from_table, messages, self.options, record.folder)
        of_images = [name for name in row if self.reading.images and IMAGE_COLUMN.fullmatch(name)]
        self.columns.leave(row, [*builder.columns.values(), *of_images])
        sample = builder.build(self.kind)
        self.columns.leave(row, builder.used)  # A layout has columns that not each of its forms can use.
        if not self.kind.verdicts:
            self._refuse_unclear_verdict(row, record.place)
        self.unused_keys.update(keys if len(self.unused_keys) < 100 else {})
        if isinstance(chat := answers_of(sample)[0], Chat):
            self.option_names.update(dict.fromkeys(chat.options if len(self.option_names) < 100 else ()))
        return Row(record.place, sample, identity(sample), record.continues)


def _is_class(label: Any) -> bool:
    return not is_empty(label) and as_weight(label) not in (0, 1)

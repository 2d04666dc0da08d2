"""Read a file or data set into samples: rename its columns, settle its layout, and say what became of each row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from chunk_trl.data.layouts.columns import COLUMNS, FORMATS, Layout, detect, nothing_fits
from chunk_trl.data.layouts.messages import ROLES
from chunk_trl.data.layouts.renaming import Renaming, parse_map
from chunk_trl.data.layouts.samples import Sample, build, identity
from chunk_trl.data.readers.records import BadRow, Broken, Drop, Reading, Record, fold, quoted
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.errors import InputError

if TYPE_CHECKING:
    from chunk_trl.data.arguments import DataArguments

_ROWS_THAT_VOTE = 20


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
    def __init__(self, args: "DataArguments", *, task: str, text_column: str = "text") -> None:
        if args.dataset_format not in ("auto", *FORMATS):
            raise InputError(f"--dataset_format {args.dataset_format}: choose from auto, {', '.join(FORMATS)}.")
        self.task, self.forced = task, args.dataset_format
        renames = parse_map(args.column_map, "--column_map", COLUMNS | {"unused"})
        self.columns = Renaming(renames | ({} if text_column == "text" else {fold(text_column): "text"}), COLUMNS)
        self.roles = parse_map(args.role_map, "--role_map", ROLES)
        wanted = COLUMNS.union(self.columns.renames)
        self.reading = Reading(wanted, args.dataset_encoding, text_column, corpus=task == "pretrain")
        self.formats: dict[str, None] = {}
        self.unused: dict[str, None] = {}

    def read(self, part: Part) -> Iterator[Row | Dropped | Broken]:
        records = part.read(self.reading)
        head: list[Record | Broken] = []
        for record in records:
            # Until a row is good there is no vote to wait for, and an oversized row should be refused at once.
            if isinstance(record, Record):
                head = [record, *islice(records, _ROWS_THAT_VOTE - 1)]
                break
            yield record
        else:
            self.reading.notes.append(f"{part.name} holds no readable row.")
        layout = None
        for record in chain(head, records):
            if isinstance(record, Broken):
                yield record
                continue
            try:
                layout = layout or self._layout([voter for voter in head if isinstance(voter, Record)])
                yield self._row(record, layout)
            except Drop as reason:
                yield Dropped(record.place, reason)
            except BadRow as problem:
                yield Broken(record.place, str(problem))

    def notes(self) -> list[str]:
        unused = f"Columns not used: {listed([quoted(name, 30) for name in self.unused], 10)}."
        pairs = "These are preference pairs. SFT trains on the chosen answers; `inspect --task dpo` shows both."
        chosen_only = self.task == "sft" and any(name.startswith("preference") for name in self.formats)
        return self.reading.notes + [unused] * bool(self.unused) + [pairs] * chosen_only

    def warnings(self) -> list[str]:
        return [f"No row has the column {quoted(name)}, which a flag names." for name in sorted(self.columns.unseen)]

    def _detect(self, record: Record) -> Layout | None:
        columns, mapped = map(self.columns.name, record.fields), self.columns.mapped(record.fields)
        return detect(columns, task=self.task, forced=self.forced, mapped=mapped)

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
        first = records[0]
        misfit = nothing_fits(first.fields, task=self.task, forced=self.forced, from_table=first.from_table)
        raise InputError(doubt or f"{first.place}: {misfit}.")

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
        if len(self.unused) < 100:
            used = layout.parts(row).values()
            self.unused.update(dict.fromkeys(name for name in row if name and name not in used))
        sample = build(layout, row, task=self.task, from_table=record.from_table, roles=self.roles)
        return Row(record.place, sample, identity(sample), record.continues)

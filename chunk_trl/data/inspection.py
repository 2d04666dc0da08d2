"""What became of the rows: the counts, and the sentences that report them."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from chunk_trl.data.readers.records import Drop
from chunk_trl.data.tokenize.encoding import Encoded
from chunk_trl.data.tokenize.images import DETAILS, FILES
from chunk_trl.data.tokenize.remarks import Remark

BAD_ROW = "bad row"
_BAD_ROWS_NAMED = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rows(count: int) -> str:
    return counted(count, "row")


@dataclass
class SourceCount:
    """What became of one source. In pretraining, `read` and `left_out` count documents, and the others blocks."""

    name: str
    read: int = 0
    left_out: int = 0
    stored: int = 0
    held_out: int = 0
    not_sampled: int = 0
    train_rows: int | None = None  # in one epoch, repeats included

    def to_json(self) -> dict[str, Any]:
        counts = {"read": self.read, "used": self.read - self.left_out, "left_out": self.left_out}
        return {"name": self.name, **counts, "held_out": self.held_out, "train_rows": self.train_rows}

    def line(self, noun: str, total: int | None) -> str:
        line = f"  {self.name}: {self.read:,} read, {self.read - self.left_out:,} used, {self.left_out:,} left out"
        if total and self.train_rows is not None:
            line += f"; {counted(self.train_rows, noun)} of an epoch ({self.train_rows / total:.0%})"
        return f"{line}."


@dataclass
class Tally:
    """Counts for one side of the data, training or held-out. Its size does not grow with the rows."""

    show: int = 0
    kept: int = 0
    sequences: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    overlap: int = 0  # held-out rows, or lines of held-out text, that were left out for being trained on
    shortest_lost_prompt: int | None = None
    lengths: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    remarks: Counter[Remark] = field(default_factory=Counter)
    first_place: dict[str | Remark, str] = field(default_factory=dict)
    first_of_length: dict[int, str] = field(default_factory=dict)
    bad_rows: list[str] = field(default_factory=list)
    stops: Counter[str] = field(default_factory=Counter)
    examples: list[tuple[str, dict[str, list[Any]]]] = field(default_factory=list)
    image_tokens: Counter[int] = field(default_factory=Counter)  # how many images have so many

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def keep(self, place: str, encoded: Encoded) -> None:
        if self.kept < self.show:
            self.examples += [(place, sequence) for sequence in encoded.sequences]
        self.kept += 1
        self.sequences += len(encoded.sequences)
        self.tokens += encoded.tokens
        self.supervised_tokens += encoded.supervised_tokens
        self.lengths[encoded.length] += 1
        self.first_of_length.setdefault(encoded.length, place)
        self.image_tokens.update(image["tokens"] for image in encoded.sequences[-1].get(DETAILS, ()))
        self.stops.update(sorted(encoded.stops))
        for remark in encoded.remarks:
            self.remarks[remark] += 1
            self.first_place.setdefault(remark, place)

    def keep_document(self, length: int) -> None:
        self.kept += 1
        self.lengths[length] += 1

    def keep_block(self, place: str, ids: list[int]) -> None:
        if self.sequences < self.show:
            self.examples.append((place, {"input_ids": ids, "labels": ids}))
        self.sequences += 1
        self.tokens += len(ids)
        self.supervised_tokens += len(ids)

    def drop(self, reason: Drop, place: str) -> None:
        self.dropped[str(reason)] += 1
        self.first_place.setdefault(str(reason), place)
        if reason.length:
            self.lengths[reason.length] += 1
        if reason.prompt_length:
            self.shortest_lost_prompt = min(self.shortest_lost_prompt or reason.prompt_length, reason.prompt_length)

    def count_overlap(self) -> None:
        self.overlap += 1

    def take_back(self, reason: str, sizes: np.ndarray) -> None:
        """Count rows as dropped that were counted as kept. `sizes` are their entries in `Stored.sizes`."""
        self.kept -= len(sizes)
        self.dropped[reason] += len(sizes)
        self.sequences -= int(sizes["sequences"].sum())
        self.tokens -= int(sizes["tokens"].sum())
        self.supervised_tokens -= int(sizes["supervised_tokens"].sum())

    def drop_by_length(self, reason: str, sizes: np.ndarray) -> None:
        """`take_back` every row of these lengths."""
        self.take_back(reason, sizes)
        self.first_place.setdefault(reason, self.first_of_length[int(sizes["length"][0])])
        places = {self.first_of_length[length] for length in sizes["length"].tolist()}
        self.examples = [example for example in self.examples if example[0] not in places]

    def skip(self, problem: str) -> None:
        self.dropped[BAD_ROW] += 1
        if len(self.bad_rows) < _BAD_ROWS_NAMED:
            self.bad_rows.append(problem)

    def warnings(self, prefix: str = "") -> list[str]:
        found = []
        for reason, count in self.dropped.items():
            if reason == BAD_ROW:
                named = "".join(f"\n  {problem}" for problem in self.bad_rows)
                more = f"\n  and {count - len(self.bad_rows):,} more" if count > len(self.bad_rows) else ""
                found.append(f"{prefix}{rows(count)} skipped as broken:{named}{more}")
            elif reason in self.first_place:  # Rows that a mixture did not sample have a warning of their own.
                found.append(f"{prefix}{rows(count)} dropped: {reason} (first: {self.first_place[reason]}).")
        return found + [prefix + line for remark in Remark for line in self._told(remark)]

    def _told(self, remark: Remark) -> list[str]:
        count = self.remarks[remark]
        return [f"{rows(count)}: {remark.value} (first: {self.first_place[remark]})."] if count else []

    def length_at(self, share: float) -> int:
        lengths = sorted(self.lengths)
        at = bisect_left(list(accumulate(map(self.lengths.__getitem__, lengths))), share * self.lengths.total())
        return lengths[at] if lengths else 0

    def histogram(self) -> list[dict[str, int]]:
        """Rows by length before any cut, in bins that end at powers of two, as values of `max_length` do."""
        bins: Counter[int] = Counter()
        for length, count in self.lengths.items():
            bins[(length - 1).bit_length()] += count
        powers = range(min(bins, default=1), max(bins, default=0) + 1)
        return [{"from": 2**at // 2 + 1, "to": 2**at, "rows": bins[at]} for at in powers]


@dataclass(frozen=True)
class Inspection:
    """The report on prepared data. `tally` covers all of `--dataset_name`, also rows that are then set aside."""

    task: str
    format: str
    max_length: int | None
    tally: Tally
    sources: list[SourceCount]
    train_rows: int | None
    eval_rows: int
    overlap: int
    stop_tokens: dict[str, int]
    notes: list[str]
    warnings: list[str]
    noun = "row"

    def summary(self) -> str:
        remarks = [*(f"Note: {note}" for note in self.notes), *(f"Warning: {warning}" for warning in self.warnings)]
        first, *rest = self._counts()
        sources = [source.line(self.noun, self.train_rows) for source in self.sources] if len(self.sources) > 1 else []
        return "\n".join([first, *sources, *rest, *remarks])

    def _counts(self) -> list[str]:
        tally = self.tally
        training = "a stream" if self.train_rows is None else rows(self.train_rows)
        lines = [
            f"Data: {self.format} layout; {rows(tally.read)} read, {tally.kept:,} kept, "
            f"{tally.dropped.total():,} dropped, {tally.remarks[Remark.TRUNCATED]:,} truncated"
            + ("." if self.max_length is None else f" at max_length {self.max_length:,}."),
            f"Training on {training}, with {self.eval_rows or 'none':{',' if self.eval_rows else ''}} held out.",
            f"Tokens: {tally.tokens:,}, of which {tally.supervised_tokens:,} are supervised "
            f"({tally.supervised_tokens / tally.tokens:.0%}). A row has {tally.length_at(0.5):,} at the median "
            f"and {max(tally.lengths):,} at most.",
        ]
        if sizes := tally.image_tokens:
            least, most = min(sizes), max(sizes)
            each = f"{most:,}" if least == most else f"{least:,} to {most:,}"
            lines.append(f"Images: {sizes.total():,}, of {each} tokens each; --max_pixels sets the most.")
        if self.stop_tokens:
            lines.append(f"Stop token: {', '.join(f'{token} (id {id_})' for token, id_ in self.stop_tokens.items())}.")
        return lines

    def to_json(self) -> dict[str, Any]:
        tally = self.tally
        return {
            "format_version": 1,
            "task": self.task,
            "format": self.format,
            "rows_read": tally.read,
            "rows_kept": tally.kept,
            "dropped": dict(tally.dropped),
            "sources": [source.to_json() for source in self.sources],
            "truncated": tally.remarks[Remark.TRUNCATED],
            "max_length": self.max_length,
            "sequences": tally.sequences,
            "tokens": tally.tokens,
            "supervised_tokens": tally.supervised_tokens,
            "train_rows": self.train_rows,
            "eval_rows": self.eval_rows,
            "overlap": self.overlap,
            "stop_token_ids": list(self.stop_tokens.values()),
            "lengths": {"median": tally.length_at(0.5), "max": tally.length_at(1), "histogram": tally.histogram()},
            "notes": self.notes,
            "warnings": self.warnings,
            "images": tally.image_tokens.total(),
            "examples": [{name: value for name, value in row.items() if name != FILES} for _, row in tally.examples],
        }


@dataclass(frozen=True)
class CorpusInspection(Inspection):
    """The tally's rows are documents and its sequences are blocks; `train_rows` and `eval_rows` count blocks."""

    document_unit: str
    noun = "block"

    def _counts(self) -> list[str]:
        tally, size = self.tally, self.max_length or 1
        unit = "a whole file or row" if self.document_unit == "file" else f"a {self.document_unit}"
        training = "a stream" if self.train_rows is None else counted(self.train_rows, "block")
        rest = tally.tokens % size
        (eos, eos_id), *_ = self.stop_tokens.items()
        return [
            f"Data: {counted(tally.kept, 'document')}, each {unit} (--document_unit), ended by {eos} (id {eos_id}).",
            f"Tokens: {tally.tokens:,}, in {counted(tally.sequences, 'block')} of {size:,}"
            + (f"; the last has {rest:,}." if rest else "."),
            f"Training on {training}, with {self.eval_rows or 'none':{',' if self.eval_rows else ''}} held out.",
        ]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"document_unit": self.document_unit}

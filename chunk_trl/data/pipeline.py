"""Run rows through the reader and an encoder, in order, in this process or in several."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from chunk_trl.data.inspection import Tally
from chunk_trl.data.layouts.reader import Dropped, Row, SampleReader
from chunk_trl.data.layouts.samples import Chat, answers_of
from chunk_trl.data.readers.records import BadRow, Broken, Drop
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.encoding import Encoded, Encoder
from chunk_trl.data.trained_rows import row_digests
from chunk_trl.errors import InputError

_ROWS_PER_TASK = 128
_worker_encoder: Encoder


@dataclass(frozen=True, slots=True)
class Kept:
    place: str
    identity: int
    digests: tuple[int, ...]
    encoded: Encoded

    @property
    def content(self) -> int:
        """The same for rows that teach the same, also where their `identity` differs, as by a rejected answer."""
        return sum(self.digests) % 2**64


Outcome = Kept | Dropped | Broken


@dataclass(frozen=True)
class Pipeline:
    reader: SampleReader
    encoder: Encoder
    skip_bad_rows: bool
    processes: int

    def run(self, parts: list[Part], tally: Tally, most: int | None) -> Iterator[Kept]:
        """Yield the rows that are kept among the first `most`, and count all of them in `tally`."""
        rows = islice(self._read(parts), most)
        outcomes = self._in_parallel(rows) if self.processes > 1 else (_encode(self.encoder, row) for row in rows)
        for outcome in outcomes:
            if isinstance(outcome, Kept):
                tally.keep(outcome.place, outcome.encoded)
                yield outcome
            else:
                count_lost(outcome, tally, self.skip_bad_rows)

    def _read(self, parts: list[Part]) -> Iterator[Row | Dropped | Broken]:
        for part in parts:
            for row in self.reader.read(part):
                for side in answers_of(row.sample) if isinstance(row, Row) else ():
                    if isinstance(side, Chat) and self.processes > 1:
                        self.encoder.templates.for_chat(side)  # What a worker sees never reaches the saved template.
                yield row

    def _in_parallel(self, rows: Iterator[Row | Dropped | Broken]) -> Iterator[Outcome]:
        # Pool.imap would read ahead without bound, so rows go out a window at a time.
        with multiprocessing.Pool(self.processes, _adopt, (self.encoder,)) as pool:
            while window := list(islice(rows, 4 * self.processes * _ROWS_PER_TASK)):
                yield from pool.map(_encode_in_worker, window, _ROWS_PER_TASK)


def count_lost(row: Dropped | Broken, tally: Tally, skip_bad_rows: bool) -> None:
    if isinstance(row, Dropped):
        tally.drop(row.reason, row.place)
    elif skip_bad_rows:
        tally.skip(f"{row.place}: {row.problem}")
    else:
        raise refusal(row.place, row.problem)


def refusal(place: str, problem: str) -> InputError:
    return InputError(f"{place}: {problem}.\nTo skip and count such rows, add --skip_bad_rows.")


def _encode(encoder: Encoder, row: Row | Dropped | Broken) -> Outcome:
    if not isinstance(row, Row):
        return row
    try:
        return Kept(row.place, row.identity, row_digests(row.sample), encoder(row.sample))
    except Drop as reason:
        return Dropped(row.place, reason)
    except BadRow as problem:
        return Broken(row.place, str(problem))


def _adopt(encoder: Encoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder


def _encode_in_worker(row: Row | Dropped | Broken) -> Outcome:
    return _encode(_worker_encoder, row)

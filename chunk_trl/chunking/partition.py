"""Lays tensors end to end and cuts them into chunks of equal size. Pure arithmetic on shapes."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Piece:
    """A rectangle of one tensor, seen as the matrix that `matrix_shape` gives."""

    name: str
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def index(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


Chunk = tuple[Piece, ...]


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The last axis holds the columns, and all others the rows. A vector is one column."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def partition(shapes: Mapping[str, Sequence[int]], chunk_num: int, strategy: str = "row") -> tuple[Chunk, ...]:
    """Cut the tensors, in the order given, into `chunk_num` contiguous chunks that hold every weight once.

    A cut moves to the nearest end of a line (a row, or a column under that strategy), so sizes are equal to within
    one line. Only a line longer than half a chunk is itself cut, which keeps every chunk non-empty.
    """
    names = [name for name, shape in shapes.items() if math.prod(shape)]
    matrices = [matrix_shape(shapes[name]) for name in names]
    by_column = [strategy == "column" and columns > 1 for _, columns in matrices]
    lines = [rows if turned else columns for (rows, columns), turned in zip(matrices, by_column, strict=True)]
    starts = [0, *accumulate(map(math.prod, matrices))]
    total = starts[-1]
    if not 1 <= chunk_num <= total:
        raise ValueError(f"cannot cut {total} weights into {chunk_num} chunks")

    def cut(number: int) -> int:
        position = number * total // chunk_num
        tensor = bisect_right(starts, position) - 1
        line = lines[tensor]
        if 2 * line > total // chunk_num:
            return position
        return starts[tensor] + (position - starts[tensor] + line // 2) // line * line

    def pieces(begin: int, end: int) -> Iterator[Piece]:
        for tensor in range(bisect_right(starts, begin) - 1, bisect_right(starts, end - 1)):
            first, last = max(begin, starts[tensor]), min(end, starts[tensor + 1])
            for across, along in _rectangles(first - starts[tensor], last - starts[tensor], lines[tensor]):
                yield Piece(names[tensor], along, across) if by_column[tensor] else Piece(names[tensor], across, along)

    return tuple(tuple(pieces(*ends)) for ends in pairwise([*map(cut, range(chunk_num)), total]))


def _rectangles(begin: int, end: int, line: int) -> Iterator[tuple[range, range]]:
    """A run of weights as (which lines, which part of each): the rest of a line, whole lines, the start of one."""
    while begin < end:
        number, offset = divmod(begin, line)
        count = 1 if offset else max(1, (end - begin) // line)
        length = min(line - offset, end - begin)
        yield range(number, number + count), range(offset, offset + length)
        begin += count * length

"""Tables of texts and labels that have no header, as CoLA and many research data sets come."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from statistics import mean

from chunk_trl.data.readers.records import Broken, Reading, Record, fold
from chunk_trl.data.sources.locate import Part
from chunk_trl.errors import InputError
from chunk_trl.tasks.labels import as_number

_ROWS_THAT_VOTE = 200


def with_any_header(part: Part, reading: Reading) -> Iterator[Record | Broken]:
    """A part's records. Columns without a header are named 1, 2, ... for `--column_map`, or else by what they hold."""
    numbered = replace(reading, numbered_columns=True, notes=[])
    first = _first_rows(part, replace(reading, notes=[]), 1)
    words = {name for name in reading.columns if not name.isdecimal()}
    if first and not (first[0].from_table and words.isdisjoint(map(fold, first[0].fields))):
        yield from part.read(reading)
        return
    rows = _first_rows(part, numbered, _ROWS_THAT_VOTE)
    columns = {name: [row.fields.get(name, "").strip() for row in rows] for name in (rows[0].fields if rows else ())}
    # A header has no number in it, and none of its words comes again below.
    if not any(as_number(top) is not None or (top and top in rest) for top, *rest in columns.values()):
        yield from part.read(reading)
        return
    roles = {} if words != reading.columns else _roles(part.name, columns)
    if roles:
        said = " ".join(f"{number}={role}" for number, role in roles.items())
        reading.notes.append(f"{part.name} has no header, and is read as with --column_map {said}.")
    for record in part.read(numbered):
        if isinstance(record, Record) and roles:
            record = replace(record, fields={roles.get(n, n): cell for n, cell in record.fields.items()})
        yield record


def _first_rows(part: Part, reading: Reading, count: int) -> list[Record]:
    return [record for record in islice(part.read(reading), _ROWS_THAT_VOTE) if isinstance(record, Record)][:count]


def _roles(name: str, columns: dict[str, list[str]]) -> dict[str, str]:
    def varies(cells: list[str]) -> bool:
        return len(set(cells)) > len(cells) / 2

    texts = [n for n, cells in columns.items() if varies(cells) and mean(" " in cell for cell in cells) > 0.5]
    rest = [n for n, cells in columns.items() if n not in texts and all(cells)]
    roles = dict(zip(texts, ("text", "text2"), strict=False))
    counts = all(cell.isdecimal() for cell in columns["1"]) and len(set(columns["1"])) == len(columns["1"])
    if "1" in rest and (counts or varies(columns["1"])) and (len(rest) > 1 or (counts and len(columns["1"]) > 10)):
        roles[rest.pop(0)] = "id"
    if len(rest) > 1:  # CoLA names each sentence's source beside its label
        rest = [n for n in rest if all(as_number(cell) is not None for cell in columns[n])] or rest
    if len(texts) not in (1, 2) or len(rest) > 1:
        raise InputError(
            f"{name} has no header, and its {len(columns)} columns do not show which is which. Add a header, or "
            "name them by number, such as --column_map 2=text 3=label."
        )
    return dict(sorted((roles | dict.fromkeys(rest, "label")).items()))

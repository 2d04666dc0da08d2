"""CoNLL columns: a word and its tag on each line, and an empty line after each sentence."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from chunk_trl.data.readers.decoding import FILE_MARKS, numbered_lines
from chunk_trl.data.readers.files import open_text
from chunk_trl.data.readers.records import TOO_LONG, Broken, Reading, Record, quoted

_WORD_HEADERS, _TAG_HEADERS = {"word", "token", "form", "text"}, {"tag", "label", "ner", "ner_tag", "entity"}


def read_conll(path: Path, reading: Reading) -> Iterator[Record | Broken]:
    """The word is the first column, or the second after a running number, and the tag is the last."""
    with open_text(path, reading) as stream:
        lines: list[tuple[int, list[str]]] = []
        for number, line in chain(numbered_lines(stream), [(0, "")]):
            if line is None:
                yield Broken(f"{path}, line {number}", TOO_LONG)
                continue
            line = line.strip(" \t\n" + FILE_MARKS)
            cells = [cell.strip() for cell in line.split("\t")] if "\t" in line else line.split()
            if cells and cells[0] != "-DOCSTART-":
                if not (_is_comment(line, cells, lines) or (number == 1 and _is_header(cells))):
                    lines.append((number, cells))
            elif lines:
                yield _sentence(path, lines)
                lines = []


def _is_comment(line: str, cells: list[str], sentence: list[tuple[int, list[str]]]) -> bool:
    """Comments come before a sentence. But "#" is a word too, and is then followed by a tag."""
    tagged = cells[-1] == "O" or (cells[-1][1:2] == "-" and cells[-1][0] in "BIESLU")
    return not sentence and line.startswith("# ") and not tagged


def _is_header(cells: list[str]) -> bool:
    return cells[0].lower() in _WORD_HEADERS and cells[-1].lower() in _TAG_HEADERS


def _sentence(path: Path, lines: list[tuple[int, list[str]]]) -> Record | Broken:
    width = max(len(cells) for _, cells in lines)
    for number, cells in lines:
        if len(cells) == 1 < width:
            return Broken(f"{path}, line {number}", f"{quoted(cells[0])} stands alone; write a word, then its tag")
    numbered = width > 2 and all(cells[0] == str(count) for count, (_, cells) in enumerate(lines, 1))
    fields = {"tokens": [cells[numbered] for _, cells in lines]}
    if width > 1:
        fields["tags"] = [cells[-1] for _, cells in lines]
    return Record(f"{path}, line {lines[0][0]}", fields)

"""A word and its tags on each line: CoNLL columns, or a table whose sentences end where their id changes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from chunk_trl.data.readers.files import open_text
from chunk_trl.data.readers.records import (
    FILE_MARKS,
    TOO_LONG,
    Broken,
    Reading,
    Record,
    fold,
    numbered_lines,
    quoted,
    take_head,
)
from chunk_trl.errors import InputError

WORDS = ("tokens", "words", "token", "word", "form", "sentence", "text")
TAGS = ("tags", "ner_tags", "labels", "ner", "label", "ner_tag", "tag", "entity")
_TAG = re.compile(r"O|[BIESLUM][-_].+|.+[-_][BI]", re.IGNORECASE)
_PHRASE = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|NC|VC|PC)")
_Sentence = list[tuple[int, list[str]]]
SENTENCE_IDS = frozenset(
    stem + gap + ending
    for stem in ("sentence", "sent", "document", "doc")
    for gap in ("", "_")
    for ending in ("", "id", "idx", "index", "no", "num", "number", "#")
)
_ROWS_THAT_VOTE = 1000


def read_conll(path: Path, reading: Reading, chosen: dict[int, int] | None = None) -> Iterator[Record | Broken]:
    """Columns go by their header, or are named 1, 2, ... `chosen` keeps the tags' column for files of one width."""
    items = list(_sentences(path, reading))
    sentences = [item for item in items if isinstance(item, list)]
    top = [fold(cell) for cell in sentences[0][0][1]] if sentences else []
    headed = all({*top} & {*names, *reading.renames} for names in (WORDS, TAGS)) and not any(map(str.isdecimal, top))
    if headed:
        del sentences[0][0]
    widths = Counter(len(cells) for sentence in sentences for _, cells in sentence)
    width = len(top) if headed else max(widths, key=lambda width: (width > 1, widths[width]), default=1)
    names = top if headed else [str(at + 1) for at in range(width)]
    whole = [[cells for _, cells in sentence if len(cells) == width] for sentence in sentences]

    word, tag = (_named(names, known, reading) for known in (WORDS, TAGS))
    if tag is None and width > 1:
        tag = ({} if chosen is None else chosen).setdefault(width, _tag_column(whole, width, word))
    word = _word_column(whole, width, tag) if word is None else word
    if not headed and tag is not None and (width, tag) != (2, 1) and not reading.renames:
        reading.notes.append(f"{path} is read as with --column_map {word + 1}=tokens {tag + 1}=tags.")
    for at, role in ((word, "tokens"), (tag, "tags")):
        if at is not None and names[at] not in reading.renames:
            names[at] = role
    for item in filter(None, items):
        yield _record(path, item, names, word, tag) if isinstance(item, list) else item


def _sentences(path: Path, reading: Reading) -> Iterator[_Sentence | Broken]:
    with open_text(path, reading) as stream:
        sentence: _Sentence = []
        for number, line in chain(numbered_lines(stream), [(0, "")]):
            if line is None:
                yield Broken(f"{path}, line {number}", TOO_LONG)
                return  # The file is not CoNLL, and may go on like this for gigabytes.
            line = line.strip(" \t\n" + FILE_MARKS) if not line.isspace() else ""
            cells = [cell.strip() for cell in line.split("\t")] if "\t" in line else line.split()
            if any(cells) and "-DOCSTART-" not in cells[:2]:
                # Comments come before a sentence. But "#" is a word too, and is then followed by a tag.
                if sentence or not line.startswith("# ") or _TAG.fullmatch(cells[-1]):
                    sentence.append((number, cells))
            elif sentence:
                yield sentence
                sentence = []


def _named(names: list[str], known: tuple[str, ...], reading: Reading) -> int | None:
    mapped = [name for name in names if reading.renames.get(name) == known[0]]
    return next((names.index(name) for name in (*mapped, *known) if name in names), None)


def _tag_column(sentences: list[list[list[str]]], width: int, word: int | None) -> int:
    """The last column of entity tags; else the one that has the most O, as bare types do; else the last."""

    def merit(at: int) -> tuple[bool, float, int]:
        cells = Counter(cells[at] for sentence in sentences for cells in sentence)
        share = sum(count for cell, count in cells.items() if _TAG.fullmatch(cell)) / max(cells.total(), 1)
        entities = not all(map(_PHRASE.fullmatch, cells))
        return entities and share >= 0.25, 1 if share >= 0.9 else share * (share >= 0.25), at

    best = max((at for at in range(width) if at != word), key=merit)
    return best if merit(best)[0] or width == 2 or word == width - 1 else width - 1


def _word_column(sentences: list[list[list[str]]], width: int, tag: int | None) -> int:
    """The first that is neither the tags, nor a running number, nor the name of the sentence or the document."""
    rest = [at for at in range(width) if at != tag]
    for at in rest:
        columns = [[cells[at] for cells in sentence] for sentence in sentences]
        counts = all(re.fullmatch(r"\d+([-.]\d+)?", cell) for column in columns for cell in column)
        if not counts and (any(len({*column}) > 1 for column in columns) or all(len(c) < 2 for c in columns)):
            return at
    return rest[0]


def _record(path: Path, sentence: _Sentence, names: list[str], word: int, tag: int | None) -> Record | Broken:
    rows, width = [], len(names)
    for number, cells in sentence:
        extra = len(cells) - width
        if extra > 0 and width == 2:  # a word with spaces in it
            cells = [" ".join(cells[:-1]), cells[-1]] if tag else [cells[0], " ".join(cells[1:])]
        elif extra and tag == width - 1 and len(cells) > word + 1:
            cells = [*(cells[:-1] + [""] * width)[: width - 1], cells[-1]]
        elif len(cells) <= max(word, tag or 0):
            problem = f"{quoted(cells[0])} stands alone" if len(cells) == 1 else f"{len(cells)} columns of {width}"
            return Broken(f"{path}, line {number}", f"{problem}; write a word, then its tag")
        rows.append(cells + [""] * (width - len(cells)))
    fields = {name: [cells[at] for cells in rows] for at, name in enumerate(names)}
    return Record(f"{path}, line {sentence[0][0]}", fields)


def as_sentences(records: Iterator[Record | Broken], reading: Reading) -> Iterator[Record | Broken]:
    """These records, joined into sentences if each is a word."""
    head = yield from take_head(records, _ROWS_THAT_VOTE)
    rows = [record for record in head if isinstance(record, Record)]
    columns = {reading.renames.get(fold(name), fold(name)): name for name in (rows[0].fields if rows else ())}
    word, tag = (next((columns[name] for name in names if name in columns), None) for names in (WORDS, TAGS))
    singles = [sum(_is_one_word(row.fields.get(name or "")) for row in rows) for name in (word, tag or word)]
    if len(rows) < 2 or singles[0] < 0.5 * len(rows) or singles[1] < 0.9 * len(rows):
        yield from chain(head, records)
        return
    ids = [name for role, name in columns.items() if role in SENTENCE_IDS and name != word]
    if not ids and "id" in columns and len({str(row.fields.get(columns["id"])) for row in rows}) < len(rows):
        ids = [columns["id"]]
    if not ids and not any(_are_apart(*pair) for pair in pairwise(head)):
        raise InputError(
            f"{rows[0].place}: each row holds one word, and nothing shows where a sentence ends. Put an empty row "
            "after each, or name the column that numbers them with --column_map YOURS=sentence_id."
        )

    numbered = any(not reading.renames.get(fold(name), fold(name)).startswith("doc") for name in ids)
    sentence: list[Record] = []
    current: dict[str, Any] = {}
    for last, record in pairwise(chain([head[0]], head, records)):
        if isinstance(record, Broken):
            yield record
            continue
        # An id may stand beside the first word only.
        given = {name: value for name in ids if (value := record.fields.get(name)) not in (None, "")}
        if sentence and (current | given != current or (not numbered and _are_apart(last, record))):
            yield _joined(sentence, (word, tag), ids)
            sentence = []
        current |= given
        sentence.append(record)
    yield _joined(sentence, (word, tag), ids)


def _is_one_word(value: Any) -> bool:
    text = str(value)
    return isinstance(value, str | int | float) and len(text.split(None, 1)) < 2 and text[:2] not in ("['", '["')


def _are_apart(first: Record | Broken, second: Record | Broken) -> bool:
    """Whether an empty line lies between two rows."""
    before, after = (record.place.rpartition(", line ")[2] for record in (first, second))
    return before.isdecimal() and after.isdecimal() and int(after) > int(before) + 1


def _joined(words: list[Record], columns: tuple[str | None, ...], ids: list[str]) -> Record:
    fields = {name: None for word in words for name in word.fields if name not in ids}
    lists = {name: [word.fields.get(name) for word in words] for name in columns if name}
    sentence_id = {"id": "/".join(str(words[0].fields.get(name)) for name in ids)} if ids else {}
    return replace(words[0], fields=fields | lists | sentence_id)

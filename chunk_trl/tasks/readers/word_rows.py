"""Tables with a row for each word, whose sentences end where their id changes or at an empty row."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from chunk_trl.data.readers.records import Broken, Reading, Record, fold, take_head
from chunk_trl.errors import InputError
from chunk_trl.tasks.readers.conll import TAGS, WORDS

SENTENCE_IDS = frozenset(
    stem + gap + ending
    for stem in ("sentence", "sent", "document", "doc")
    for gap in ("", "_")
    for ending in ("", "id", "idx", "index", "no", "num", "number", "#")
)
_ROWS_THAT_VOTE = 1000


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

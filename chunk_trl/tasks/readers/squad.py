"""SQuAD's two layouts: its own file of articles, paragraphs and questions, and the Hub's one question a row."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chunk_trl.data.layouts.members import as_weight
from chunk_trl.data.readers.files import kind_by_name, open_text
from chunk_trl.data.readers.records import FILE_MARKS, BadRow, Broken, Reading, Record, as_list, quoted
from chunk_trl.data.sources.locate import Part
from chunk_trl.errors import InputError
from chunk_trl.tasks.labels import as_text
from chunk_trl.tasks.readers.rows import Row, member

COLUMNS = frozenset(("context", "passage", "question", "answers", "answer", "answer_start", "is_impossible"))
_NESTED = re.compile(r'"(paragraphs|qa_pairs)"\s*:\s*\[')
_PEEK = 1 << 16
_MOST_CHARS = 200_000_000


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    start: int | None


def read_questions(part: Part, reading: Reading) -> Iterator[Record | Broken]:
    """One record for each question, also from DROP's own file, which nests in the same way."""
    whole = _whole_file(part, reading)
    for record in part.read(reading) if whole is None else whole:
        if isinstance(record, Broken):
            yield record
            continue
        try:
            yield from _questions(record)
        except BadRow as problem:
            yield Broken(record.place, str(problem))


def _whole_file(part: Part, reading: Reading) -> list[Record] | None:
    """SQuAD's training file is one object of 30 MB, which is more than a record may be."""
    path = Path(part.name)
    if part.dataset is not None or not path.is_file() or kind_by_name(path) != "json":
        return None
    with open_text(path, reading) as stream:
        if not _NESTED.search(head := stream.read(_PEEK)):
            return None
        if len(text := head + stream.read(_MOST_CHARS + 1 - len(head))) > _MOST_CHARS:
            raise InputError(f"{path} is over the limit of {_MOST_CHARS:,} characters; write a question on each line.")
        try:
            value = json.loads(text.strip(FILE_MARKS))
        except (json.JSONDecodeError, RecursionError) as error:
            if getattr(error, "msg", None) == "Extra data":
                return None  # an article on each line
            raise InputError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if isinstance(value, dict) and not value.keys() & {"paragraphs", "qa_pairs"}:
        if "data" in value and len(value) > 1:
            others = ", ".join(key for key in value if key != "data")
            reading.notes.append(f'{path}: read the list under "data" (the file also has {others}).')
        value = value["data"] if "data" in value else [*value.values()]
    articles = value if isinstance(value, list) else [value]
    return [
        Record(f"{path}, article {number}", article if isinstance(article, dict) else {})
        for number, article in enumerate(articles, 1)
    ]


def _questions(record: Record) -> Iterator[Record]:
    fields = dict(record.fields)
    if not fields.keys() & {"paragraphs", "qas", "qa_pairs"}:
        yield record
        return
    paragraphs = member(fields, "paragraphs", list) if "paragraphs" in fields else [fields]
    for number, paragraph in enumerate(paragraphs, 1):
        keys = ("passage", "qa_pairs") if "qa_pairs" in fields else ("context", "qas")
        context, questions = member(paragraph, keys[0]), member(paragraph, keys[1], list)
        unused = dict.fromkeys(key for key in (*fields, *paragraph) if key not in ("paragraphs", *keys))
        for count, question in enumerate(questions, 1):
            member(question, "question")
            place = f"{record.place}, paragraph {number}, question {count}"
            yield Record(place, unused | {keys[0]: context} | question)


def answers_of(row: Row) -> tuple[Answer, ...] | None:
    """Every accepted answer. There is none to a question that cannot be answered; None says that none is given."""
    if (impossible := as_weight(row.get("is_impossible") or 0)) is None:
        raise BadRow(f'"is_impossible" should be true or false, but is {quoted(row.get("is_impossible"))}')
    if impossible:
        return ()
    value = row.structure("answers") if row.find("answers", "answer") == "answers" else row.get("answer")
    if value is None:
        return None
    if isinstance(value, dict):
        texts, starts = as_list(value.get("text", [])), as_list(value.get("answer_start", []))
        if "text" not in value and value:
            raise BadRow(f'the answers have no "text": {quoted(value)}')
        value = [{"text": text, "answer_start": start} for text, start in zip(texts, starts + [None] * len(texts))]  # noqa: B905
    elif not isinstance(value, list):
        value = [{"text": value, "answer_start": row.get("answer_start")}] if str(value).strip() else []
    return tuple(_answer(each if isinstance(each, dict) else {"text": each}) for each in value)


def _answer(fields: dict[str, Any]) -> Answer:
    start = str(fields.get("answer_start")).strip().removesuffix(".0")
    return Answer(as_text(member(fields, "text"), "an answer"), int(start) if start.isdecimal() else None)

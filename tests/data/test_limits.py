"""A small file may unpack to a great deal. The work is counted here, and timed in benchmarks/speed/data.py."""

import gzip
import io
import random

import pytest

from chunk_trl.data.readers.records import numbered_lines
from chunk_trl.data.tokenize import vocabulary
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, prepare, said, write_jsonl
from tests.data.test_corpus import pack, trained_tokenizer

MANY = 2_000_000
GOOD = '{"text": "a"}'


@pytest.mark.parametrize("blank", ["\n", " \t\n", ",,\n"])
def test_blank_lines_come_many_at_a_time_and_keep_the_count(blank):
    lines = list(numbered_lines(io.StringIO(f"a\n{blank * MANY}b"), filler=","))
    assert len(lines) < MANY / 10_000 and lines[-1] == (MANY + 2, "b")


@pytest.mark.parametrize(
    ("name", "first", "blank", "last"),
    [
        ("a.jsonl", f"{GOOD}\n", "\r\n", "oops"),
        ("a.json", f"[{GOOD},\n", "\n", "oops]"),
        ("a.csv", "text,id\na,1\n", ",\n", "b,2,3"),
        ("a.tsv", "text\tid\na\t1\n", "\n", "b\t2\t3"),
    ],
)
def test_a_row_after_millions_of_empty_lines_is_found_on_its_line(name, first, blank, last, tmp_path):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress((first + blank * MANY + last).encode(), 1))
    with pytest.raises(InputError, match=f"line {MANY + first.count(chr(10)) + 1}"):
        prepare(path)


def test_empty_lines_within_a_cell_stay(tmp_path):
    cell = "a" + "\n, \n" * 20_000 + "b"
    (tmp_path / "a.csv").write_text(f'text,id\n"{cell}",1\n')
    assert answers(prepare(tmp_path / "a.csv", max_length=None).train) == [cell]


def test_pretraining_drops_and_counts_white_space_past_its_limit(tmp_path):
    (tmp_path / "a.txt").write_text("a" + "\n" * MANY + "b")
    data = pack(tmp_path / "a.txt", document_unit="line")
    assert data.inspection.to_json()["rows_kept"] == 2 and "dropped: empty text" in said(data)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("gaps", [[" ", "\n\n", " </s> "], [""]], ids=["spaces", "no spaces"])
def test_a_huge_record_gets_the_tokens_of_one_call_in_small_ones(kind, gaps, tmp_path, monkeypatch):
    draw = random.Random(0)
    text = "".join(draw.choice(gaps) + draw.choice(["a", "the", "then", "hen", "咖啡", "1984"]) for _ in range(3000))
    tokenizer = trained_tokenizer(kind, text + "\n### User: Assistant:")
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}, {"messages": chat(text, text)}])
    whole, sizes, encode = prepare(path, tokenizer, max_length=None), [], tokenizer.encode
    monkeypatch.setattr(vocabulary, "LONG_TEXT_CHARS", 1000)
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options))
    assert prepare(path, tokenizer, max_length=None).train.to_list() == whole.train.to_list() and max(sizes) <= 1000

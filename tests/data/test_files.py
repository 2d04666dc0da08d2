import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chunk_trl.data.layouts.columns import COLUMNS
from chunk_trl.data.readers import json_files
from chunk_trl.data.readers.files import read_file
from chunk_trl.data.readers.records import MAX_NESTING, MAX_RECORD_CHARS, Reading
from chunk_trl.errors import InputError
from tests.data.small import PAIRS, answers, chat, numbered, prepare, said, write_jsonl

ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAVED = {
    "plain.jsonl": JSONL,
    "array.json": ARRAY,
    "one-line.json": json.dumps(ROWS),
    "lines-in.json": JSONL,
    "array-in.jsonl": ARRAY,
    "lines-in.txt": JSONL,
    "no-ending": JSONL,
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "bare-lists.jsonl": "".join(json.dumps(chat(*pair)) + "\n" for pair in PAIRS),
    "blank-lines.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n"),
    "joined-with-boms.jsonl": "".join("\ufeff" + line + "\n" for line in JSONL.splitlines()),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "mixed-unused.json": json.dumps([r | {"meta": m} for r, m in zip(ROWS, [1, "a", [2], {"b": None}], strict=True)]),
    "UPPER.JSONL": JSONL.replace('"question"', '"Question"').replace('"answer"', '"ANSWER"'),
    "odd [1] *é #? ::.jsonl": JSONL,
    "plain.csv": table(),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "plain.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "title.csv": "Answers, by team; 2024\n,\n\n" + table(),
    "spaces-in-header.csv": table(header=(" Question ", " answer")),
    "spaces-after-commas.csv": "question, answer\n"
    + "".join('"{}", "{}"\n'.format(*(cell.replace('"', '""') for cell in pair)) for pair in PAIRS),
    "index-column.csv": table(("", "question", "answer"), [(at, *pair) for at, pair in enumerate(PAIRS)]),
    "empty-rows.csv": table() + ",\n\n",
    "joined.csv": table(rows=PAIRS[:2]) + table(rows=PAIRS[2:]),
    "json-cells.csv": table(["messages"], [[json.dumps(chat(*pair))] for pair in PAIRS]),
    "pandas-cells.csv": table(["messages"], [[str(chat(*pair))] for pair in PAIRS]),
    "plain.parquet": parquet(ROWS),
    "messages.parquet": parquet([{"messages": chat(*pair)} for pair in PAIRS]),
    "plain.parquet.gz": gzip.compress(parquet(ROWS)),
}
for _name, _text in {"jsonl": JSONL, "json": ARRAY, "csv": table(), "tsv": table(delimiter="\t")}.items():
    SAVED[f"crlf.{_name}"] = _text.replace("\n", "\r\n")
    SAVED[f"fenced.{_name}"] = f"```{_name}\n{_text}\n```\n"
    SAVED[f"packed.{_name}.gz"] = gzip.compress(_text.encode("utf-8-sig"))
    for _encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        SAVED[f"{_encoding}.{_name}"] = _text.encode(_encoding)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("reference") / "a.jsonl", [{"messages": chat(*p)} for p in PAIRS])
    data = prepare(path)
    assert answers(data.train) == [answer for _, answer in PAIRS]
    return data.train.to_list()


@pytest.mark.parametrize("name", SAVED)
def test_the_same_conversation_gives_the_same_tokens_however_it_was_saved(name, tmp_path, reference):
    assert prepare(saved(tmp_path, name, SAVED[name])).train.to_list() == reference


def test_a_bom_adds_no_null_key(tmp_path):
    records = read_file(saved(tmp_path, "a.json", ARRAY.encode("utf-8-sig")), Reading(COLUMNS))
    assert [record.fields for record in records] == ROWS


def test_one_numeric_output_in_an_array_is_trained_as_typed(tmp_path):
    rows = [{"instruction": "i", "output": output} for output in ("one", 2, 0, False, "five")]
    assert answers(prepare(saved(tmp_path, "a.json", json.dumps(rows))).train) == ["one", "2", "0", "false", "five"]


def test_bare_quotes_in_a_tsv_are_text(tmp_path):
    path = saved(tmp_path, "a.tsv", 'question\tanswer\na\t"Come in\nb\t"Yes," he said\nc\t"No"\n')
    assert answers(prepare(path).train) == ['"Come in', '"Yes," he said', '"No"']


def test_a_leading_space_in_a_cell_stays(tmp_path):
    assert answers(prepare(saved(tmp_path, "a.csv", "prompt,completion\na, b\nc, d \n")).train) == [" b", " d "]


def test_a_text_file_has_a_row_per_line(tmp_path):
    path = saved(tmp_path, "a.txt.gz", gzip.compress("one\r\n\r\n[two]\u2028 2\r\n".encode("utf-16")))
    assert answers(prepare(path).train) == ["one", "[two]\u2028 2"]


GOOD = '{"question": "q", "answer": "a"}'
BROKEN = {
    "cut.jsonl": (f'{GOOD}\n\n{{"question": "q", "ans\n{GOOD}\n', "line 3: not valid JSON"),
    "first.jsonl": (f'{{"question": \n{GOOD}\n{GOOD}\n', "line 1: not valid JSON"),
    "scalar.jsonl": (f"{GOOD}\nnull\n{GOOD}\n", "line 2: a row should be a JSON object"),
    "missing.jsonl": (f'{{"question": "q", "text": "t"}}\n{GOOD}\n{GOOD}\n', 'line 1: the row has no "answer"'),
    "list.jsonl": (f'{GOOD}\n{{"question": "q", "answer": ["a", "b"]}}\n{GOOD}', 'line 2: "answer" should be text'),
    "twice.jsonl": (f'{GOOD}\n{GOOD[:-1]}, "answer": "b"}}\n{GOOD}', 'line 2: the key "answer" comes twice'),
    "half.jsonl": (f'{GOOD}\n{{"question": "q", "answer": "\\ud83d"}}\n{GOOD}', "line 2: .* half of a character"),
    "deep.jsonl": (f"{GOOD}\n{'[' * 100_000}\n{GOOD}", f"line 2: .* {MAX_NESTING} levels"),
    "deepish.jsonl": (f'{GOOD}\n{GOOD[:-1]}, "x": {"[" * 70}{"]" * 70}}}\n{GOOD}', f"line 2: .* {MAX_NESTING} levels"),
    "element.json": (
        f'[\n  {GOOD},\n  {{\n    "question": oops\n  }},\n  {GOOD}\n]',
        r"line 4 \(record 2\): not valid",
    ),
    "unclosed.json": (f"[\n  {GOOD},\n  {GOOD},\n", "line 4: the file ends before its closing"),
    "wide.csv": ('question,answer\n"q\nq",a\nq,a,b\nq,a\n', "line 4: 3 cells under a header of 2"),
    "short.csv": ("question,answer\nq,a\nq\nq,a\n", 'line 3: the row has no "answer"'),
    "quote.csv": ('question,answer\nq,"a\nq,a\nq,a\n', "line 2: a quoted cell is not closed"),
    "legacy.csv": ("question,answer\nq,a\nq,café\nq,a\n".encode("cp1252"), "line 3: byte 0xe9 .*--dataset_encoding"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_is_named_by_file_and_line_and_can_be_skipped(name, tmp_path):
    content, message = BROKEN[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(InputError, match=f"{name}, {message}(?s:.*)--skip_bad_rows"):
        prepare(path)
    data = prepare(path, skip_bad_rows=True)
    assert (answers(data.train), data.inspection.to_json()["dropped"]) == (["a", "a"], {"bad row": 1})
    assert f"{name}, line" in said(data)


def test_a_legacy_encoding_is_read_once_it_is_named(tmp_path):
    path = saved(tmp_path, "a.csv", BROKEN["legacy.csv"][0])
    assert answers(prepare(path, dataset_encoding="cp1252").train) == ["a", "café", "a"]


@pytest.mark.parametrize(
    ("name", "head"), [("a.jsonl", '{"text": "'), ("a.json", '[\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "")]
)
def test_an_oversized_record_is_refused_before_its_end_is_read(name, head, tmp_path):
    # Reading on to the end would meet the damage, and report that instead.
    packed = gzip.compress(head.encode() + b"x" * (3 * MAX_RECORD_CHARS), compresslevel=1)[:-20]
    with pytest.raises(InputError, match=f"limit of {MAX_RECORD_CHARS:,} characters"):
        prepare(saved(tmp_path, name + ".gz", packed))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "holds no rows"),
        ("a.json", b"[]", "holds no rows"),
        ("a.csv", b"question,answer\n", "holds no rows"),
        ("a.csv", b"What?,That\nHow?,So\n", "add a header line"),
        ("a.csv", b"question,answer,Answer\nq,a,b\n", 'two columns are named "answer"'),
        ("a.json", b'[{"text": "a"}, {"text": oops}, {"text": "b"}]', r"record 2\).*cannot be skipped"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", parquet(ROWS)[:-9], "not a readable Parquet file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
        ("a.bin", b"abc", "cannot tell its format"),
    ],
    ids=range(11),
)
def test_an_unusable_file_is_refused_with_its_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(saved(tmp_path, name, content))


def test_array_records_keep_their_lines_across_the_edges_of_the_read_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK", 7)
    rows = [row | {"n": 1.25e10, "t": True, "u": "é🙂"} for row in numbered(30)]
    records = list(read_file(saved(tmp_path, "a.json", json.dumps(rows, indent=1)), Reading(COLUMNS)))
    assert [record.fields for record in records] == rows
    assert records[-1].place.endswith(f"line {2 + 29 * 7} (record 30)")


CELLS = st.text(" \t\n\",;|ab0'\\é", max_size=8).map(lambda text: f"{text}x")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", table(rows=rows, delimiter=delimiter))
    assert [tuple(record.fields.values()) for record in read_file(path, Reading(COLUMNS))] == rows


def test_spaces_after_commas_go_also_where_a_quoted_cell_has_none(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer\nWho?, 007\nWhere?,"Lima, Peru"\n')
    assert answers(prepare(tmp_path / "a.csv").train) == ["007", "Lima, Peru"]


def test_names_match_in_any_unicode_form(tmp_path):
    (tmp_path / "a.csv").write_text("question,re\u0301ponse\nWho?,007\n", encoding="utf-8")
    assert answers(prepare(tmp_path / "a.csv", column_map=["r\u00e9ponse=answer"]).train) == ["007"]

"""Every column, key and file is used, or named as unused, or refused."""

import copy
import random

import pytest
from trl import DatasetMixtureConfig

from chunk_trl.data import prepare_dpo, prepare_pretrain, prepare_sft
from chunk_trl.data.layouts.columns import COLUMNS
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, numbered, prepare, said, write_jsonl
from tests.data.test_dialects import DIALECTS
from tests.data.test_layouts import SAME, TOOL_ROWS
from tests.tiny import tiny_tokenizer

PAIRS = [
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"instruction": "q", "chosen": "a", "rejected": "b"},
    {"chosen": chat("q", "a"), "rejected": chat("q", "b")},
    {"messages": chat("q", "a"), "rejected_response": "b"},
    {"input": {"messages": chat("q")}, "preferred_output": "a", "non_preferred_output": "b"},
]
ROWS = [
    *(row for rows in SAME.values() for row in rows if "unanswered" not in str(row)),
    *TOOL_ROWS,
    *(row for row in DIALECTS.values() if isinstance(row, dict)),
    *({"prompt": "q", "completion": "a"}, {"text": "t"}, {"input_ids": [5, 6]}),
    {"messages": [{"role": "system", "content": "s"}, *chat("q", "a")]},
]
CASES = [*((prepare_sft, row) for row in ROWS + PAIRS), *((prepare_dpo, row) for row in PAIRS)]
CASES.append((prepare_pretrain, {"text": "t"}))
KEYS = ["name", "value", "text", "content", "parts", "thinking", "reasoning", "refusal", "speaker", "weight", "args"]
KEYS += ["function_call", "signature", "response", "mood"]
MARK, TOKENIZER = "Zq7", tiny_tokenizer()


def objects(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(child)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_value_under_any_key_is_trained_on_or_named_or_refused(number, tmp_path):
    (task, original), draw, accepted = CASES[number], random.Random(number), 0
    additions = [(0, column) for column in ["mood", "system", "input", "context", *draw.sample(sorted(COLUMNS), 8)]]
    additions += [(at, key) for at in range(1, len([*objects(original)])) for key in draw.sample(KEYS, 4)]
    for at, key in additions:
        row = copy.deepcopy(original)
        target = [*objects(row)][at]
        if key in target:
            continue
        target[key] = MARK
        try:
            data = prepare(write_jsonl(tmp_path / "a.jsonl", [row]), TOKENIZER, task=task)
        except InputError:
            continue
        accepted += 1
        text = "".join(TOKENIZER.decode(ids) for row in data.train for name, ids in row.items() if name != "labels")
        unused = "".join(note for note in data.inspection.notes if "not used" in note)
        column = next(name for name, value in row.items() if MARK in str(value))
        assert MARK in text or f'"{key}"' in unused or f'"{column}"' in unused, row
    assert accepted


@pytest.mark.parametrize(
    ("task", "row", "note"),
    [
        (prepare_sft, {"prompt": "q", "completion": "a", "system": "s"}, 'Columns not used: "system"'),
        (prepare_dpo, PAIRS[0] | {"input": "more"}, 'Columns not used: "input"'),
        (prepare_sft, {"messages": [m | {"name": "Cy"} for m in chat("q", "a")]}, 'and tools not used: "name"'),
        (prepare_sft, {"messages": [m | {"value": "v"} for m in chat("q", "a")]}, 'and tools not used: "value"'),
        (prepare_sft, {"": 7, "text": "t"}, "one without a name"),
    ],
)
def test_what_a_layout_has_no_place_for_is_named(task, row, note, tmp_path):
    assert note in said(prepare(write_jsonl(tmp_path / "a.jsonl", [row]), task=task))


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_data_is_read_whatever_its_topic(pattern, tmp_path):
    names = ["License.ndjson", "changelog.json", "notice/a.jsonl", "readme.jsonl", "requirements.jsonl"]
    for at, name in enumerate(names):
        write_jsonl(tmp_path / name, numbered(1, at))
    (tmp_path / "README.md").write_text("About.")
    data = prepare(tmp_path / pattern)
    assert answers(data.train) == [f"a{at}" for at in range(5)] and "README.md" in said(data)


FILES = ["dev.jsonl", "test.jsonl", "all.jsonl", "licence.jsonl", "LICENSE.txt", "notes.txt", "b.xml", "__x.jsonl"]
FILES += [".old.jsonl", "more/train.json", "dataset_info.json"]


@pytest.mark.parametrize("seed", range(16))
def test_every_file_in_a_folder_is_read_or_named(seed, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("folder"), ["train.jsonl", *random.Random(seed).sample(FILES, 5)]
    for at, name in enumerate(names):
        write_jsonl(folder / name, numbered(1, at))
    other = write_jsonl(tmp_path_factory.mktemp("other") / "a.jsonl", numbered(1, 9))
    (folder / "link").symlink_to(other.parent)
    flags = [{}, {"eval_dataset_name": str(other)}, {"dataset_train_split": "train[:9]"}][seed % 4 % 3]
    mixture = DatasetMixtureConfig([{"path": str(folder)}]) if seed % 4 == 3 else None
    data = prepare(None if mixture else folder, mixture=mixture, **flags)
    read = answers(data.train) + answers(data.eval or [])
    unread = "".join(note for note in data.inspection.notes if "not read" in note.lower())
    for at, name in enumerate([*names, "link"]):
        assert (f"a{at}" in read) != (str(folder / name) in unread), name

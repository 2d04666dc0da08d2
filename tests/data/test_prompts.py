import pytest
from datasets import Dataset
from trl import DatasetMixtureConfig

from chunk_trl.data import DataArguments
from chunk_trl.data.prompts import REFERENCE, prepare_prompts, unpack
from chunk_trl.data.row_limit import RowLimit
from chunk_trl.errors import InputError
from tests.data.small import with_template
from tests.launch.runs import chat, write_rows

ASKED = [{"role": "user", "content": "6 * 7?"}]


def read(source, *, limit=None, max_length=1024, mixture=None, **flags):
    source = Dataset.from_list(source) if isinstance(source, list) else str(source)
    args = DataArguments(dataset_name=source, **flags)
    return prepare_prompts(
        args,
        with_template("smollm2"),
        max_length=max_length,
        max_completion_length=50,
        row_limit=limit,
        mixture=mixture,
    )


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"prompt": "6 * 7?"}, ""),
        ({"prompt": ASKED, "answer": 42}, "42"),
        ({"messages": ASKED}, ""),
        ({"messages": ASKED, "answer": "42"}, "42"),
        (chat("6 * 7?", "42"), "42"),
        (chat("6 * 7?", "Maybe 41.") | {"answer": 42}, "42"),
        ({"conversations": [{"from": "human", "value": "6 * 7?"}], "ground_truth": 42}, "42"),
        ({"instruction": "6 * 7?", "input": "", "output": "42"}, "42"),
        ({"Problem": "6 * 7?", "solution": "Long.", "answer": "42"}, "42"),
        ({"question": "6 * 7?", "chosen": "42", "rejected": "41"}, "42"),
        ({"question": "6 * 7?", "answer": ["42", "forty-two"], "label": 0}, ""),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_every_layout_gives_the_prompt_that_the_template_renders(row, reference):
    stored = read([row]).train
    wanted = with_template("smollm2").apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    (found,) = unpack(stored, ())
    assert (stored[0]["prompt_ids"], found["prompt"], found[REFERENCE]["text"]) == (wanted, ASKED, reference)


def test_other_columns_reach_the_rewards_as_they_are_also_from_parquet(tmp_path):
    row = {"question": "Use them all.", "target": 24, "Numbers": [1, 2, 3], "rules": {"brackets": True}}
    Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", write_rows(tmp_path / "a.jsonl", [row])):
        (found,) = unpack(read(source).train, ["absent"])
        assert [found[name] for name in ("answer", "Numbers", "rules", "absent")] == [24, [1, 2, 3], row["rules"], None]


def test_a_long_prompt_is_dropped_and_never_cut():
    rows = [{"question": "a" * length} for length in (1, 2, 300)]
    for data in (read(rows, max_length=299), read(rows, limit=RowLimit(349, lambda *_: True, None))):
        assert len(data.train) == 2 and "1 row dropped" in data.inspection.summary()


def test_a_prompt_is_held_out_with_all_its_rows():
    data = read(
        [{"question": f"{n % 20}?", "answer": n} for n in range(60)], mixture=DatasetMixtureConfig(test_split_size=6)
    )
    train, held_out = ({tuple(ids) for ids in side["prompt_ids"]} for side in (data.train, data.eval))
    assert held_out and not train & held_out


def test_rows_without_a_prompt_are_refused_with_the_flag():
    with pytest.raises(InputError, match="--column_map YOUR_COLUMN=question"):
        read([{"riddle": "?"}])
    assert len(read([{"riddle": "?"}], column_map=["riddle=question"]).train) == 1

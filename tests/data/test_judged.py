import pytest
from trl import DatasetMixtureConfig

from chunk_trl.data import prepare_kto
from chunk_trl.data.judged import class_weights, reward_figures
from chunk_trl.errors import InputError
from tests.data.small import chat, prepare, said, with_template, write_jsonl, write_table
from tests.tiny import tiny_tokenizer

ANSWERS = [("Why?", "Because.", True), ("Why?", "No.", False), ("How?", "So.", True)]


def read(path, tokenizer=None, **options):
    return prepare(path, tokenizer, task=prepare_kto, **options)


def texts(rows, tokenizer=None):
    decode = (tokenizer or tiny_tokenizer()).decode
    return [(decode(row["prompt_ids"]), decode(row["completion_ids"]), row["label"]) for row in rows]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("column", "values"),
    [("label", (False, True)), ("label", (0, 1)), ("kto_tag", ("FALSE", " true")), ("ok", (0.0, 1.0))],
)
def test_a_verdict_is_read_however_it_was_typed(suffix, column, values, tmp_path):
    rows = [{"prompt": prompt, "completion": answer, column: values[good]} for prompt, answer, good in ANSWERS]
    data = read(write_table(tmp_path / f"a{suffix}", rows), column_map=["ok=label"] * (column == "ok"))
    assert texts(data.train) == [(prompt, f"{answer}</s>", good) for prompt, answer, good in ANSWERS]
    assert "2 desirable, 1 undesirable" in said(data) and not data.inspection.warnings and "not used" not in said(data)


@pytest.mark.parametrize(
    "pair",
    [
        {"instruction": "Why?", "output": "unused", "chosen": "Because.", "rejected": "No."},
        {"chosen": chat("Why?", "Because."), "rejected": chat("Why?", "No.")},
        {"query": "Why?", "response": "Because.", "rejected_response": "No."},
    ],
)
def test_a_pair_gives_the_rows_of_its_two_answers(pair, tmp_path):
    rows = [{"question": prompt, "answer": answer, "label": good} for prompt, answer, good in ANSWERS[:2]]
    apart, paired = (read(write_jsonl(tmp_path / "a.jsonl", each)) for each in (rows, [pair]))
    assert texts(paired.train) == texts(apart.train) and paired.inspection.tally.tokens == apart.inspection.tally.tokens


def test_the_verdict_on_a_conversation_is_on_its_last_answer(tmp_path):
    tokenizer = with_template("qwen2_5")
    rows = [{"messages": chat("One?", "Fine.", "Two?", "Bad."), "kto_tag": False}]
    data = read(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    [(prompt, answer, good)] = texts(data.train, tokenizer)
    assert "Fine." in prompt and (answer, good) == ("Bad.<|im_end|>", False)
    assert "No answer is desirable" in said(data)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, r'line 2: the row has no "label".*YOUR_COLUMN=label'),
        ({"prompt": "a", "completion": "b", "label": None}, 'line 2: the row has no "label"'),
        ({"prompt": "a", "completion": "b", "label": -1}, 'line 2: "label" is "-1"; write true or 1'),
        ({"input_ids": [4, 5], "label": True}, "line 2: the row is one text"),
    ],
)
def test_a_row_without_a_clear_verdict_is_named(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "c", "label": True}, row]))


def test_rows_are_cut_and_dropped_as_for_sft(tmp_path):
    rows = [("ab", "cdefg", {}), ("abcd", "e", {}), ("a", "b", {"weight": 0}), ("a", "c", {"train": False})]
    rows = [{"prompt": prompt, "completion": answer, "label": False, **mark} for prompt, answer, mark in rows]
    data = read(write_jsonl(tmp_path / "a.jsonl", rows), max_length=4)
    assert texts(data.train) == [("ab", "cd", False)] and "3 dropped, 1 truncated" in said(data)


def test_the_answers_to_one_prompt_are_held_out_together(tmp_path):
    rows = [{"question": f"q{at // 2}", "answer": f"a{at}", "label": at % 2} for at in range(40)]
    data = read(write_jsonl(tmp_path / "a.jsonl", rows), mixture=DatasetMixtureConfig(test_split_size=0.25))
    trained, held_out = ({prompt for prompt, *_ in texts(side)} for side in (data.train, data.eval))
    assert len(data.eval) == 10 and trained.isdisjoint(held_out)


@pytest.mark.parametrize("streaming", [False, True])
def test_each_class_gets_half_of_the_weight(streaming, tmp_path):
    rows = [{"question": f"q{at}", "answer": "a", "label": at < 8} for at in range(10)]
    data = read(write_jsonl(tmp_path / "a.jsonl", rows), mixture=DatasetMixtureConfig(streaming=streaming))
    assert class_weights(data.train) == (5 / 8, 5 / 2)


def test_an_answer_is_ranked_within_its_prompt_or_else_among_all():
    pairs = [("a", True, 1.0), ("a", False, 0.0), ("b", True, 4.0), ("b", False, 6.0)]
    assert reward_figures(pairs) == {"reward_accuracy": 0.5, "reward_margin": -0.5}
    assert reward_figures([("c", True, 5.0), *pairs[1::2]]) == {"reward_accuracy": 0.5, "reward_margin": 2.0}
    assert reward_figures(pairs[::2]) == reward_figures(pairs[1::2]) == {}

"""What a file marks as wrong, or as not to be learned, is never trained on."""

import pytest

from chunk_trl.errors import InputError
from tests.data.small import answers, chat, prepare, said, write_jsonl, write_table

CALL = {"name": "moon", "arguments": {"day": 3}}


def corrected(first):
    messages = chat("Legs of a spider?", "six", "Count again.", "eight")
    return {"messages": [messages[0], messages[1] | first, *messages[2:]]}


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        *((key, False, True) for key in ("loss", "train", "training", "trainable", "label", "has_loss")),
        *((key, 0.0, 1) for key in ("weight", "loss_weight", "loss_scale", "step_loss_mask")),
        *((key, True, False) for key in ("masked", "mask", "skip", "is_masked", "ignore_loss")),
        ("Weight", "0.0", "1"),
        ("loss", "False", None),
    ],
)
def test_a_marked_answer_is_not_learned_and_the_opposite_mark_changes_nothing(key, no, yes, tmp_path):
    rows = [corrected({key: no}), corrected({"content": [{"type": "text", "text": "six", key: no}]})]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [*rows, corrected({key: yes})]))
    assert answers(data.train) == ["eight", "eight", "six", "eight"] and "not used" not in said(data)


def test_a_fractional_weight_is_named_as_unused(tmp_path):
    assert 'not used: "weight"' in said(prepare(write_jsonl(tmp_path / "a.jsonl", [corrected({"weight": 0.3})])))


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"mask": 0}, "is unclear"),
        ({"weight": -1}, "is unclear"),
        ({"loss": "maybe"}, "is unclear"),
        ({"weight": 1, "masked": True}, "whole or not at all"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, "whole or not at all"),
        ({"content": [{"text": "s", "weight": 0}, {"text": "ix"}]}, "whole or not at all"),
        ({"tool_calls": [CALL | {"weight": 0}]}, "whole or not at all"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(first, message, tmp_path):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        prepare(write_jsonl(tmp_path / "a.jsonl", [corrected(first)]))


@pytest.mark.parametrize(("words", "call"), [(1, 0), (0, 1), (0, 0)])
def test_a_call_never_takes_the_weight_of_the_words_before_it(words, call, tmp_path):
    messages = [
        *chat("Moon?"),
        {"role": "assistant", "content": "Let me see.", "weight": words},
        {"role": "function_call", "content": CALL, "weight": call},
        {"role": "tool", "content": "full"},
        {"role": "assistant", "content": "Full."},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    if words == call:
        assert answers(prepare(path).train) == ["Full."]
    else:
        with pytest.raises(InputError, match=r"message 3 .*give both the same weight"):
            prepare(path)


@pytest.mark.parametrize(
    ("column", "no", "yes"),
    [("label", False, True), ("kto_tag", "0", "true"), ("weight", 0, 1), ("train", False, True)],
)
@pytest.mark.parametrize(
    "row", [lambda a: {"messages": chat("q", a)}, lambda a: {"prompt": "q", "completion": a}], ids=["chat", "raw"]
)
def test_a_row_with_a_bad_verdict_is_dropped_and_counted(row, column, no, yes, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [row("bad") | {column: no}, row("good") | {column: yes}])
    data = prepare(path)
    assert answers(data.train) == ["good"]
    assert data.inspection.to_json()["dropped"] == {"marked as not to be learned": 1}
    assert answers(prepare(path, column_map=f"{column}=unused").train) == ["bad", "good"]


def test_a_mask_beside_the_messages_has_an_entry_for_each(tmp_path):
    data = prepare(write_jsonl(tmp_path / "a.jsonl", [corrected({}) | {"loss_mask": [1, 0, 0, 1]}]))
    assert answers(data.train) == ["eight"] and "not used" not in said(data)
    with pytest.raises(InputError, match=r"for each message.*loss_mask=unused"):
        prepare(write_jsonl(tmp_path / "a.jsonl", [corrected({}) | {"loss_mask": [0, 1]}]))


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("is_correct", lambda a: {"problem": "q", "solution": a}),
        ("valid", lambda a: {"text": a}),
        ("passed", lambda a: {"question": "q", "chosen": a, "rejected": "no"}),
    ],
)
def test_a_column_that_may_judge_the_answer_is_refused_until_the_user_decides(column, row, form, tmp_path):
    path = write_table(tmp_path / f"a.{form}", [row(str(verdict)) | {column: verdict} for verdict in (True, False)])
    with pytest.raises(InputError, match=f'"{column}" is false.*{column}=kto_tag.*{column}=unused'):
        prepare(path, skip_bad_rows=True)
    assert answers(prepare(path, column_map=f"{column}=kto_tag").train) == ["True"]
    assert answers(prepare(path, column_map=f"{column}=unused").train) == ["True", "False"]


def test_verdicts_that_are_all_true_need_no_decision_but_in_a_stream(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": "a", "valid": True}])
    assert answers(prepare(path).train) == ["a"]
    with pytest.raises(InputError, match="valid=kto_tag"):
        prepare(path, dataset_streaming=True)


def test_any_of_several_verdicts_leaves_a_row_out(tmp_path):
    rows = [{"text": f"{one}{other}", "valid": one, "passed": other} for one in (0, 1) for other in (0, 1)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), column_map=["valid=kto_tag", "passed=kto_tag"])
    assert answers(data.train) == ["11"]


def test_a_zero_label_is_asked_about_however_late_it_comes(tmp_path):
    rows = [{"messages": chat("q", "a"), "label": int(at < 50)} for at in range(51)]
    with pytest.raises(InputError, match=r"line 51: .*label=kto_tag"):
        prepare(write_jsonl(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("nothing", [None, "", " "])
@pytest.mark.parametrize(
    "rest", [{"completion": "a"}, {"chosen": "a", "rejected": "b"}, {"system": "Be brief.", "response": "a"}]
)
def test_a_row_without_its_prompt_is_dropped_and_counted_in_every_format(rest, nothing, form, tmp_path):
    path = write_table(tmp_path / f"a.{form}", [{"prompt": prompt} | rest for prompt in ("p", nothing)])
    assert prepare(path).inspection.to_json()["dropped"] == {"empty prompt": 1}


def test_completions_that_never_have_a_prompt_are_pointed_to_the_text_layout(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "", "completion": "a"}])
    with pytest.raises(InputError, match="--column_map completion=text"):
        prepare(path)
    assert answers(prepare(path, column_map="completion=text").train) == ["a"]


def test_labels_of_zero_and_one_may_be_classes_so_the_user_is_asked(tmp_path):
    rows = [{"messages": chat("q", f"a{label}"), "label": label} for label in range(3)]
    assert answers(prepare(write_jsonl(tmp_path / "a.jsonl", rows)).train) == ["a0", "a1", "a2"]
    path = write_jsonl(tmp_path / "a.jsonl", rows[:2])
    with pytest.raises(InputError, match=r"label=kto_tag.*label=unused"):
        prepare(path)
    assert answers(prepare(path, column_map="label=kto_tag").train) == ["a1"]

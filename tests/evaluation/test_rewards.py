"""Rewards by name, on rows as the grpo recipe reads them."""

import pytest
from datasets import Dataset

from chunk_trl.data import DataArguments
from chunk_trl.data.prompts import unpack
from chunk_trl.errors import InputError
from chunk_trl.evaluation.rewards import NAMES, load_reward
from chunk_trl.objectives.grpo import prepare_grpo
from tests.data.small import with_template

CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "rice"}}}
CALLING = [{"role": "user", "content": "Rice?"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]


def prepared(row, *rewards):
    source = DataArguments(dataset_name=Dataset.from_list([row]))
    return prepare_grpo(source, with_template("smollm2"), reward_funcs=list(rewards), max_completion_length=50)


def written(call):
    return f'<tool_call>\n{{"name": "stock", "arguments": {{"item": "{call}"}}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "row", "good", "bad"),
    [
        ("final_answer_match", {"question": "?", "answer": 1200}, "It costs $1,200.", "1200 or 12"),
        ("final_answer_match", {"question": "?", "answer": "6 * 7\n#### 42"}, "\\boxed{42} in 3 steps", "7"),
        ("final_answer_match", {"problem": "?", "ground_truth": "New York"}, "Well.\n#### new york", "York"),
        ("valid_json", {"question": "?"}, '{"a": [1]}', '{"a": NaN}'),
        ("tool_arguments_match", {"messages": CALLING}, written("rice"), written("salt")),
        ("tool_name_match", {"question": "?", "answer": "No need."}, "None needed.", written("rice")),
    ],
)
def test_our_rewards_tell_a_good_answer_from_a_bad_one(name, row, good, bad):
    tokenizer, (row,) = with_template("smollm2"), unpack(prepared(row).train, ())
    ids = [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in (good, bad)]
    columns = {column: [value] * 2 for column, value in row.items()}
    assert load_reward(name, tokenizer, 50)(completion_ids=ids, **columns) == [1, 0]


def test_every_reward_by_name_is_tried_on_the_reference_and_on_a_sample():
    notes = prepared({"question": "6 * 7?", "answer": "\\boxed{42}"}, *NAMES).inspection.notes
    assert sum(note.startswith("The reward ") for note in notes) == len(NAMES)
    assert 'The reward accuracy_reward gives 1 to reference answers and 0 to "I do not know.".' in notes


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def mine(level, **_): return [1 / 0]", r"mine raised ZeroDivisionError.*\(mine.py, line 1\)"),
        ("def mine(completions, levle, **_): ...", r"levle.*is called with the keywords.* level"),
        ("def mine(**_): return 1.0", "mine returned 1.0 for 1 answers. Return a list"),
        ("def mine(**_): return ['yes']", "mine returned 'yes'. Return a finite number"),
        ("def mine(**_): return [float('nan')]", "mine returned no number for any"),
        ("def other(**_): ...", "has no such function. It has other"),
        ("import absent_module", "the file raised ModuleNotFoundError"),
    ],
)
def test_a_faulty_reward_is_named_before_training(tmp_path, source, problem):
    (file := tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=problem):
        prepared({"question": "?", "level": 3}, f"{file}:mine")


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean final_answer_match"):
        load_reward("final_answer", None, 50)

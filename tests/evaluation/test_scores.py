import pytest

from chunk_trl.evaluation.scores import turn_scores
from chunk_trl.models.responses import Response, parse_response
from chunk_trl.tasks.generation import text_scores
from tests.data.small import with_template


def scores(answer, reference, template="smollm2", prompt=""):
    tokenizer = with_template(template)
    return turn_scores(*(parse_response(tokenizer, prompt, text) for text in (answer, reference)))


def hermes(name="stock", arguments='{"item": "rice", "sacks": 1}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "valid_name_arguments"),
    [
        (hermes(arguments='{"sacks":1.0,"item":"rice"}'), [True, True, True]),
        (f"<think>\nLook.\n</think>\n\n{hermes()}", [True, True, True]),
        (hermes(arguments='{"thing": "rice", "sacks": 1}'), [True, True, False]),
        (hermes(arguments='{"item": "rice", "sacks": true}'), [True, True, False]),
        (hermes("ferry"), [True, False, False]),
        (hermes() * 2, [True, False, False]),
        (hermes(arguments='{"item": "rice"'), [False, False, False]),
        (hermes(arguments="[1]"), [False, False, False]),
        ("<tool_call>7</tool_call>", [False, False, False]),
        ("stock item rice", [False, False, False]),
    ],
)
def test_a_call_is_scored_by_its_form_its_function_and_its_arguments(answer, valid_name_arguments):
    found = scores(answer, hermes())
    assert [
        found[key] for key in ("tool_call_valid", "tool_name_match", "tool_arguments_match")
    ] == valid_name_arguments
    assert found["token_f1"] == valid_name_arguments[2]


def test_calls_match_in_any_order_and_in_the_models_own_form():
    assert scores(hermes("a") + hermes("b"), hermes("b") + hermes("a"))["tool_arguments_match"]
    call = "<tool_call>\n<function=stock>\n<parameter=item>\n{}\n</parameter>\n</function>\n</tool_call>"
    found = scores(call.format("salt"), call.format("rice"), "qwen3_coder")
    assert found["tool_name_match"] and not found["tool_arguments_match"]


@pytest.mark.parametrize(
    ("answer", "reference", "matches"),
    [
        ("So it costs $1,200.00 in all.", "600 * 2 = 1200\n#### 1200", True),
        ("#### 42 apples", "It is 42.", True),
        ("\\boxed{42}, after 3 steps", "#### 42", True),
        ("#### Step 1\nIt is 42.", "#### 42", True),
        ("It is -42.", "#### 42", False),
        ("50-8", "#### -8", False),
        ("<think>42</think>I do not know.", "#### 42", False),
        ("<think>So it is 42", "#### 42", False),
        ("<think>\\boxed{7}</think>42", "<think>9</think>\\boxed{42}", True),
        ("0.5", "1/2", True),
        ("It is 1.", "x + 1", False),
        ("So \\boxed{1 + x}", "x + 1", True),
        ("2031-01-02", "2024-01-02", False),
        ("It is 7.", "3 + 4 = 7", True),
        ("0.5", "\\boxed{\\frac{1}{2}}", True),
        ("\\boxed{\\frac{1}{3}}", "\\boxed{\\frac{1}{2}}", False),
        ("42", "So she has 42 apples in all.", True),
        ("2", '{"event": "Vet", "time": "2pm"}', None),
        ("7", "No number here.", None),
    ],
)
def test_the_final_answer_is_found_after_the_reasoning(answer, reference, matches):
    assert scores(answer, reference).get("final_answer_match") is matches


def test_reasoning_that_the_prompt_opened_is_set_aside():
    assert scores("It is 42", "why</think>42", "olmo3_think", "assistant\n<think>")["final_answer_match"] is False


def test_f1_counts_characters_where_a_script_has_no_spaces():
    found = turn_scores(Response("图书馆早上九点开门"), Response("图书馆早上九点钟开门。"))
    assert found["token_f1"] == pytest.approx(18 / 19)


def test_rouge_keeps_the_vowel_signs_of_indic_scripts():
    assert text_scores(["दिन"], [["दान"]])["rouge1"] == 0
    assert text_scores(["आज दिन"], [["आज दान"]])["rouge1"] == 0.5

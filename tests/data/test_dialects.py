import json

import pytest
from datasets import Dataset
from transformers import GenerationConfig

from chunk_trl.data import prepare_dpo
from chunk_trl.errors import InputError
from tests.data.small import answers, chat, learned, merging_tokenizer, prepare, said, with_template, write_jsonl

TOOL = {"name": "moon", "description": "d", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "moon", "arguments": {"day": 3}}


def with_tools(call, result, answer, role="tool"):
    turns = [{"role": "assistant"} | call, {"role": role, "content": result}, {"role": "assistant"} | answer]
    return {"system": "Be brief.", "tools": [TOOL], "messages": [*chat("Moon?"), *turns]}


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


CALLS, RESULT = {"tool_calls": [CALL]}, '{"phase": "full"}'
ANSWER = {"reasoning_content": "It says so.", "content": "Full."}
TWICE = json.dumps(json.dumps(CALL["arguments"]))
USUAL = with_tools(CALLS, RESULT, ANSWER)
CHANNELS = [{"role": "assistant", "channel": "analysis", "content": "It says so."}, chat("", "Full.")[1]]
NESTED = [{"type": "thinking", "thinking": [{"type": "text", "text": "It says so."}]}, {"text": "Full."}]
KEYS = ("role", "content", "tool_calls", "reasoning_content")
DIALECTS = {
    "reasoning in a channel": USUAL | {"messages": USUAL["messages"][:-1] + CHANNELS},
    "reasoning of parts": with_tools(CALLS, RESULT, {"content": NESTED}),
    "a list for each key": USUAL | {"messages": {key: [turn.get(key) for turn in USUAL["messages"]] for key in KEYS}},
    "reasoning as a value": with_tools(CALLS, RESULT, {"content": parts(reasoning="It says so.", text="Full.")}),
    "a result as a value": with_tools(CALLS, parts(text=RESULT), ANSWER),
    "a call as a value": with_tools({"content": parts(tool_call=json.dumps(CALL))}, RESULT, ANSWER),
    "a result in a user's part": with_tools(CALLS, parts(tool_result=RESULT), ANSWER, "user"),
    "arguments encoded twice": with_tools({"tool_calls": [CALL | {"arguments": TWICE}]}, RESULT, ANSWER),
    "a row encoded twice": json.dumps(with_tools(CALLS, RESULT, ANSWER)),
    "a system of parts": with_tools(CALLS, RESULT, ANSWER) | {"system": [{"type": "text", "text": "Be brief."}]},
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be "}, {"text": "brief."}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Moon?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "moon", "args": {"day": 3}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "moon", "response": {"phase": "full"}}}]},
            {"role": "model", "parts": [{"text": "It says so.", "thought": True}, {"text": "Full."}]},
        ],
    },
}


@pytest.fixture(scope="module")
def qwen3():
    return with_template("qwen3")


def one(tmp_path, row, *tokenizer, **options):
    return prepare(write_jsonl(tmp_path / "a.jsonl", [row]), *tokenizer, **options)


@pytest.mark.parametrize("name", DIALECTS)
def test_reasoning_calls_and_results_give_the_same_tokens_in_every_dialect(name, qwen3, tmp_path):
    data = one(tmp_path, DIALECTS[name], qwen3)
    text = qwen3.decode(data.train[-1]["input_ids"])
    assert all(piece in text for piece in ("Be brief.", '{"day": 3}', RESULT, "<think>\nIt says so.\n</think>"))
    assert data.train.to_list() == one(tmp_path, with_tools(CALLS, RESULT, ANSWER), qwen3).train.to_list()
    assert "not used" not in said(data)


def test_a_call_that_joins_the_words_before_it_keeps_its_reasoning(tmp_path):
    call = {"role": "function_call", "content": CALL, "reasoning_content": "A tool knows."}
    assert "A tool knows." in answers(one(tmp_path, {"messages": [*chat("Moon?", "Wait."), call]}).train)[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("<image>\nWhat bird?", "A wren."), "images": ["a.jpg"]}, "images=unused"),
        ({"messages": chat("<image>What bird?", "A wren."), "image_path": "a.jpg"}, "image_path=unused"),
        ({"question": "Who sings? <audio>", "answer": "A wren.", "audio": "a.wav"}, "audio=unused"),
        ({"messages": [chat("q")[0] | {"images": ["aGk="]}, chat("q", "a")[1]]}, "only text"),
        ({"contents": chat([{"inlineData": {"data": "aGk="}}], "a")}, "only text"),
        (with_tools(CALLS, [{"type": "image", "source": {"data": "aGk="}}], ANSWER), "only text"),
        ({"messages": chat("q", [{"type": "text", "body": "a"}])}, 'has no "text" or "value"; it has "body"'),
        ({"dialog": chat("q", "a")}, "--column_map dialog=messages"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_with_its_cause(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        one(tmp_path, row)


def test_an_image_in_parquet_is_refused_and_a_placeholder_without_one_is_text(tmp_path):
    row = {"messages": chat("What is <image> in SVG?", "A tag.")}
    Dataset.from_list([row | {"image": b"\x89PNG"}]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="<image> stands for"):
        prepare(tmp_path / "a.parquet")
    assert answers(one(tmp_path, row | {"images": []}).train) == ["A tag."]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("q", "a", "Bird?", "Wren."), "rejected_response": "Bat."},
        {"messages": chat("q", "a", "Bird?", "Wren."), "rejected_messages": chat("q", "a", "Bird?", "Bat.")},
        {"history": [["q", "a"]], "query": "Bird?", "response": "Wren.", "rejected_response": "Bat."},
    ],
)
def test_beside_a_rejected_response_the_last_answer_is_the_chosen_one(row, tmp_path):
    pair = {"prompt": chat("q", "a", "Bird?"), "chosen": "Wren.", "rejected": "Bat."}
    assert one(tmp_path, row, task=prepare_dpo).train[0] == one(tmp_path, pair, task=prepare_dpo).train[0]
    assert answers(one(tmp_path, row).train) == ["a", "Wren."]


PLAIN, OFF, ON = {"messages": chat("q", "a")}, {"enable_thinking": False}, {"enable_thinking": True}


def test_template_options_reach_every_row_and_a_rows_own_win(qwen3, tmp_path):
    reasoned = {"messages": chat("q", "<think>so</think>a")}
    path = write_jsonl(tmp_path / "a.jsonl", [reasoned, reasoned | {"chat_template_kwargs": ON}])
    rows = (data := prepare(path, qwen3, chat_template_kwargs=OFF)).train
    assert "1 row: an answer has reasoning, which is not trained" in said(data)
    assert [learned(qwen3, row) for row in rows] == [["a<|im_end|>"], ["<think>\nso\n</think>\n\na<|im_end|>"]]
    pair = {"prompt": chat("q"), "chosen": "a", "rejected": "b"}
    prompt = one(tmp_path, pair, qwen3, task=prepare_dpo, chat_template_kwargs=OFF).train[0]["prompt_ids"]
    assert qwen3.decode(prompt).endswith("</think>\n\n")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe"])
def test_an_empty_think_block_comes_before_each_plain_answer_and_carries_no_loss(name, tmp_path):
    tokenizer = with_template(name)
    data = one(tmp_path, {"messages": chat("q", "one", "q", "<think></think>two")}, tokenizer)
    taught = [text for row in data.train for text in learned(tokenizer, row)]
    assert [text.partition("<")[0] for text in taught] == ["one", "two"] and "think" not in "".join(taught)
    whole = "".join(tokenizer.decode(row["input_ids"]) for row in data.train)
    assert all(f"</think>{answer}" in "".join(whole.split()) for answer in ("one", "two"))


def test_a_think_block_that_is_only_the_answers_text_is_learned(tmp_path):
    tokenizer = with_template("smollm2")
    row = one(tmp_path, {"messages": chat("q", "<think></think>a")}, tokenizer).train[0]
    assert learned(tokenizer, row) == ["<think></think>a<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_pair_is_judged_on_an_empty_think_block_only_if_its_other_answer_reasons(name, tmp_path):
    tokenizer = with_template(name, merging_tokenizer())

    def chosen(rejected):
        pair = {"question": "q", "chosen": "one", "rejected": rejected}
        return tokenizer.decode(one(tmp_path, pair, tokenizer, task=prepare_dpo).train[0]["chosen_ids"])

    assert chosen("two") == "one<|im_end|>"
    assert chosen("<think>why</think>two").endswith("</think>\n\none<|im_end|>")


def test_the_saved_template_renders_as_in_training_unless_it_is_told_otherwise(qwen3, tmp_path):
    tokenizer, model = with_template("qwen3"), type("Model", (), {"generation_config": GenerationConfig()})
    one(tmp_path, PLAIN, tokenizer, chat_template_kwargs=OFF).configure(model, None)

    def prompt(tokenizer, **options):
        return tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True, tokenize=False, **options)

    assert prompt(tokenizer) == prompt(qwen3, **OFF) != prompt(qwen3) == prompt(tokenizer, **ON)


def test_a_template_option_that_does_nothing_is_named(qwen3, tmp_path):
    assert '"enable_thinkng" of' in said(one(tmp_path, PLAIN, qwen3, chat_template_kwargs={"enable_thinkng": False}))
    assert "no row goes through" in said(one(tmp_path, {"text": "t"}, qwen3, chat_template_kwargs=OFF))
    with pytest.raises(InputError, match='--chat_template_kwargs cannot set "tokenize"'):
        one(tmp_path, PLAIN, qwen3, chat_template_kwargs={"tokenize": True})

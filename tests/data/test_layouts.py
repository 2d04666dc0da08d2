import json

import pytest
from datasets import Dataset

from chunk_trl.errors import InputError
from tests.data.small import answers, chat, learned, prepare, said, with_template, write_jsonl
from tests.tiny import tiny_tokenizer

Q, A = "Translate.\n\nchat", "cat"
SAME = {
    "messages": [
        {"Messages": [{"Role": "USER", "Content": Q}, {"Role": " Assistant", "Content": A}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": Q}]}, chat(Q, [{"text": A}])[1]]},
        {"messages": [{"role": "system", "content": ""}, *chat(Q, A, "unanswered")], "tools": []},
        {"messages": chat(Q, A + "</s>"), "prompt": Q},
    ],
    "sharegpt": [{"conversations": [{"from": "Human", "value": Q}, {"from": "GPT", "value": A}], "tools": "[]"}],
    "prompt_completion": [{"prompt": chat(Q), "completion": chat(Q, A)[1:]}],
    "question_answer": [
        {"question": Q, "answer": A},
        {"prompt": Q, "response": A},
        {"input": Q, "output": A},
        {"question": "Translate.", "context": "chat", "answer": A},
    ],
    "alpaca": [
        {"instruction": "Translate.", "input": "chat", "output": A, "text": "### Instruction: ..."},
        {"instruction": "Translate.", "context": "chat", "response": A},
        {"instruction": Q, "input": None, "output": A},
        {"instruction": Q, "input": float("nan"), "output": A},
        {"instruction": Q, "output": A},
    ],
    "preference_sharegpt": [{"conversations": chat(Q), "chosen": {"from": "gpt", "value": A}, "rejected": "dog"}],
}


def one(tmp_path, row, *tokenizer, **options):
    return prepare(write_jsonl(tmp_path / "a.jsonl", [row]), *tokenizer, **options)


@pytest.mark.parametrize(("layout", "row"), [(layout, row) for layout, rows in SAME.items() for row in rows])
def test_the_same_conversation_gives_the_same_tokens_in_every_layout(layout, row, tmp_path):
    tokenizer = tiny_tokenizer()
    data = one(tmp_path, row, tokenizer)
    assert data.inspection.format == layout
    assert tokenizer.decode(data.train[0]["input_ids"]) == f"### User:\n{Q}\n\n### Assistant:\n{A}</s>\n\n"
    assert learned(tokenizer, data.train[0]) == ["cat</s>"]


def test_one_file_may_mix_layouts(tmp_path):
    rows = [SAME["alpaca"][0], SAME["alpaca"][0], SAME["sharegpt"][0]]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (data.inspection.format, answers(data.train)) == ("alpaca + sharegpt", [A] * 3)


def test_an_alpaca_row_without_its_instruction_is_not_taken_for_another_layout(tmp_path):
    rows = [SAME["alpaca"][0], SAME["alpaca"][0], {"input": "chat", "output": A}]
    with pytest.raises(InputError, match='line 3: the row has no "instruction"'):
        prepare(write_jsonl(tmp_path / "a.jsonl", rows))


def test_system_and_history_columns_are_part_of_the_conversation(tmp_path):
    alpaca = one(tmp_path, {"system": "S", "history": [["q", "a"]], "instruction": Q, "output": A})
    messages = one(tmp_path, {"messages": [{"role": "system", "content": "S"}, *chat("q", "a", Q, A)]})
    assert alpaca.train[0] == messages.train[0]


def test_answers_in_a_prompt_or_with_weight_zero_are_not_learned(tmp_path):
    messages = chat("q", "a", Q, A)
    assert answers(one(tmp_path, {"prompt": messages[:3], "completion": messages[3:]}).train) == [A]
    messages[1]["weight"] = 0
    assert answers(one(tmp_path, {"messages": messages}).train) == [A]


TOOL = {"name": "weather", "description": "d", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
OPENAI_CALL = {"id": "x9", "type": "function", "function": CALL | {"arguments": '{"city":"Oslo"}'}}
TOOL_ROWS = [
    {
        "messages": [
            *chat("q"),
            {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
            {"role": "tool", "tool_call_id": "x9", "content": {"t": 3}},
            {"role": "assistant", "content": "cold"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    {
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"t": 3}'},
            {"from": "gpt", "value": "cold"},
        ],
        "tools": json.dumps([TOOL]),
    },
    {
        "messages": chat(
            "q",
            [{"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Oslo"}}],
            [{"type": "tool_result", "tool_use_id": "t", "content": '{"t": 3}'}],
            "cold",
        ),
        "tools": [{"name": "weather", "description": "d", "input_schema": TOOL["parameters"]}],
    },
]


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2", "llama3_1"])
def test_tool_calls_give_the_same_tokens_in_every_dialect(template, tmp_path):
    tokenizer = with_template(template)
    data = prepare(write_jsonl(tmp_path / "a.jsonl", TOOL_ROWS), tokenizer)
    assert data.train[0] == data.train[1] == data.train[2]
    call, answer = learned(tokenizer, data.train[0])
    assert '{"city": "Oslo"}' in call
    assert answer.startswith("cold<|")
    assert '"description": "d"' in tokenizer.decode(data.train[0]["input_ids"])
    assert ("chat template is extended" in said(data)) == (template == "smollm2")


def test_arrow_does_not_lend_one_call_the_arguments_of_another(tmp_path):
    rows = [
        {"messages": [*chat("q"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]}
        for arguments in ({"a": 1}, {"b": "2"})
    ]
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert answers(prepare(tmp_path / "a.parquet").train) == [
        '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"b": "2"}}</tool_call>',
    ]


def test_an_unknown_role_is_named_and_can_be_mapped(tmp_path):
    row = {"conversations": [{"from": "Narrator", "value": Q}, {"from": "gpt", "value": A}]}
    with pytest.raises(InputError, match='line 1: role "Narrator" is unknown; map it with --role_map narrator=user'):
        one(tmp_path, row)
    assert one(tmp_path, row, role_map=["narrator=user"]).train[0] == one(tmp_path, {"messages": chat(Q, A)}).train[0]


def test_unknown_columns_are_named_and_can_be_mapped(tmp_path):
    row = {"Frage": Q, "Gute Antwort": A}
    with pytest.raises(InputError, match=r'"Frage", "Gute Antwort".*--column_map'):
        one(tmp_path, row)
    assert answers(one(tmp_path, row, column_map=["frage=question", "Gute Antwort=answer"]).train) == [A]
    assert answers(one(tmp_path, row, column_map={"Frage": "question", "Gute Antwort": "answer"}).train) == [A]
    assert answers(one(tmp_path, row, dataset_text_field="Frage").train) == [Q]
    with pytest.raises(InputError, match="YOURS=OURS"):
        one(tmp_path, row, column_map=["question=Frage"])


def test_a_mapped_column_that_no_row_has_gets_a_warning(tmp_path):
    assert 'No row has the column "typo"' in said(one(tmp_path, {"question": Q, "answer": A}, column_map="typo=unused"))
    with pytest.raises(InputError, match='--column_map names "pasage"'):
        one(tmp_path, {"passage": "p", "question": Q, "answer": A}, column_map="pasage=context")


def test_a_known_column_can_be_left_out(tmp_path):
    row = {"question": Q, "context": ["a", "list"], "answer": A}
    assert one(tmp_path, row, column_map="context=unused").train[0] == one(tmp_path, {"messages": chat(Q, A)}).train[0]


def test_ambiguous_columns_name_the_flag_that_settles_them(tmp_path):
    row = {"messages": chat("q", "a"), "question": Q, "answer": A}
    with pytest.raises(InputError, match=r"messages \(messages\) or as question_answer .* --dataset_format messages"):
        one(tmp_path, row)
    assert answers(one(tmp_path, row, dataset_format="question_answer").train) == [A]

    row = {"problem": Q, "solution": "long", "answer": "short"}
    with pytest.raises(
        InputError, match=r"\(problem, answer\) or .*\(problem, solution\).* --column_map answer=answer"
    ):
        one(tmp_path, row)
    assert answers(one(tmp_path, row, column_map="answer=answer").train) == ["short"]
    assert answers(one(tmp_path, row, column_map="solution=answer").train) == ["long"]


def test_an_image_is_refused_and_not_left_out(tmp_path):
    with pytest.raises(InputError, match='part of type "image_url"'):
        one(tmp_path, {"messages": chat([{"type": "image_url", "image_url": "cat.png"}], A)})


@pytest.mark.parametrize("empty", ["", " \n", None])
def test_an_empty_output_is_dropped_and_counted(empty, tmp_path):
    rows = [{"instruction": Q, "output": output} for output in (empty, A, A)]
    report = prepare(write_jsonl(tmp_path / "a.jsonl", rows)).inspection.to_json()
    assert (report["rows_read"], report["rows_kept"], report["dropped"]) == (3, 2, {"empty answer": 1})


def test_tokenized_rows_pass_through_without_their_padding(tmp_path):
    row = {"input_ids": [5, 6, 2, 0], "labels": [-100, 6, 2, 0], "attention_mask": [1, 1, 1, 0]}
    assert one(tmp_path, row).train[0] == {"input_ids": [5, 6, 2], "labels": [-100, 6, 2]}
    with pytest.raises(InputError, match="token 999 is not among"):
        one(tmp_path, {"input_ids": [5, 999]})

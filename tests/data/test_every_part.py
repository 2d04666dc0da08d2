"""What a row holds is trained, or the row is refused; and the saved template renders what was trained."""

import json
import random
from datetime import datetime
from importlib.resources import files
from itertools import count

import pytest
from datasets import Dataset
from pyarrow import Table
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from chunk_trl.data import prepare_dpo
from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.layouts.tools import number_calls
from chunk_trl.data.readers.records import BadRow
from chunk_trl.data.tokenize.templates import Templates
from chunk_trl.data.tokenize.turns import Conversation
from chunk_trl.data.tokenize.vocabulary import Vocabulary
from chunk_trl.errors import InputError
from tests.data.small import call, chat, learned, prepare, result, said, tool, with_template, write_jsonl

TEMPLATES = sorted(
    path.name[:-6] for path in (files("trl") / "chat_templates").iterdir() if path.name.endswith(".jinja")
)
USER, DONE = chat("Any rice or salt?", "Both.")
SYSTEM = {"role": "system", "content": "You work in a shop."}
BOTH = {"role": "assistant", "content": "", "tool_calls": [call("c1", item="rice"), call("c2", item="salt")]}
AGENT = [SYSTEM, USER, BOTH | {"reasoning_content": "Look."}, result("c1", "40 sacks"), result("c2", "3 tins"), DONE]


def train(tmp_path, name, *messages, tools=None, **options):
    tokenizer = with_template(name)
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools or [tool()]}])
    return tokenizer, prepare(path, tokenizer, max_length=None, **options)


def random_conversation(draw):
    """Messages and tools, the words that must be in a prompt or an answer, and those that must be in an answer."""
    words, shown, written = (f"w{number}w" for number in count()), [], []

    def word(into):
        into.append(next(words))
        return into[-1]

    def answer(**more):
        reasoning = {"reasoning_content": word(written)} if draw.random() < 0.3 else {}
        return {"role": "assistant", **reasoning, **more}

    messages, tools = [], [tool(word(shown), word(shown)) for _ in range(draw.choice([0, 1, 2]))]
    for turn in range(draw.randint(1, 2)):
        if draw.random() < (0.15 if turn else 0.5):
            messages.append({"role": "system", "content": word(shown)})
        messages.append({"role": "user", "content": f'"{word(shown)}"\n<&>'})
        if tools and draw.random() < 0.7:
            ids = [f"c{at}" for at in range(draw.choice([1, 1, 2]))]
            calls = [call(id_, tools[0]["function"]["name"], item=word(written), count=7) for id_ in ids]
            messages.append(answer(content=word(written) if draw.random() < 0.3 else "", tool_calls=calls))
            messages += [result(id_, word(shown)) for id_ in draw.sample(ids, len(ids))]
        elif draw.random() < 0.1:
            messages += [answer(content=word(written)), result("", word(shown))]
        messages.append(answer(content=word(written)))
    number_calls(messages, {})
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    return Chat(messages, answers, tools), shown, written


def assert_trained_or_refused(names, conversations):
    trained = total = 0
    for name in names:
        try:
            templates = Templates(Vocabulary(with_template(name)))
        except InputError as error:  # Some image models' templates read a message only as a list of parts.
            assert "leaves out the text of messages" in str(error) or "template fails" in str(error), name
            continue
        draw = random.Random(name)
        for sample, shown, written in (random_conversation(draw) for _ in range(conversations)):
            total += 1
            try:
                transcripts = Conversation(sample, templates.for_chat(sample), set()).transcripts(None)
            except BadRow as refusal:
                assert any(cause in str(refusal) for cause in (" message ", " tool ", "template fails: ")), name
                continue
            trained += 1
            text = "".join(each.text for each in transcripts)
            answers = "".join(each.text[start:end] for each in transcripts for start, end, _ in each.answers)
            assert [word for word in shown if word not in text] == [], (name, sample)
            assert [word for word in written if word not in answers] == [], (name, sample)
    assert trained > 0.75 * total


def test_each_part_is_trained_or_the_row_is_refused_under_the_usual_templates():
    assert_trained_or_refused(["smollm2", "gemma", "mistral", "llama3_2", "qwen3", "gptoss", "gemma4", "phi3"], 25)


@pytest.mark.slow
def test_each_part_is_trained_or_the_row_is_refused_under_every_template_of_trl():
    assert len(TEMPLATES) > 100
    assert_trained_or_refused(TEMPLATES, 12)


@pytest.mark.parametrize("name", ["smollm2", "gemma", "gemma3", "llama3", "mistral", "phi3", "qwen2_5"])
def test_the_saved_template_renders_what_was_trained_and_other_conversations_as_before(name, tmp_path):
    tokenizer, data = train(tmp_path, name, *AGENT)
    tokenizer.save_pretrained(tmp_path / "saved")
    saved, (row,) = AutoTokenizer.from_pretrained(tmp_path / "saved"), data.train
    assert saved.apply_chat_template(AGENT, tools=[tool()])["input_ids"] == row["input_ids"]
    assert saved.apply_chat_template([USER, DONE]) == with_template(name).apply_chat_template([USER, DONE])
    assert "The chat template is extended" in said(data)

    prompt = saved.apply_chat_template(AGENT[:2], tools=[tool()], add_generation_prompt=True, tokenize=False)
    calls = learned(saved, row)[0]
    assert '<tool_call>\n{"name": "stock", "arguments": {"item": "salt"}}\n</tool_call>' in calls
    parsed = saved.parse_response(calls, prefix=prompt)
    assert parsed["reasoning_content"] == "Look."
    assert [each["function"] for each in parsed["tool_calls"]] == [each["function"] for each in BOTH["tool_calls"]]


def test_a_template_is_extended_once_and_only_if_the_rows_need_it(tmp_path):
    tokenizer = with_template("gemma")
    prepare(write_jsonl(tmp_path / "plain.jsonl", [{"messages": [USER, DONE]}]), tokenizer)
    assert tokenizer.chat_template == with_template("gemma").chat_template
    tokenizer, first = train(tmp_path, "gemma", *AGENT)
    extended = tokenizer.chat_template
    assert prepare(tmp_path / "a.jsonl", tokenizer, max_length=None).train[0] == first.train[0]
    assert tokenizer.chat_template == extended


@pytest.mark.parametrize("options", [{"dataset_num_proc": 2}, {"dataset_streaming": True}])
def test_an_extension_reaches_the_tokenizer_from_workers_and_from_late_in_a_stream(options, tmp_path, monkeypatch):
    monkeypatch.setattr("chunk_trl.data.prepare.STREAM_ROWS_INSPECTED", 1)
    tokenizer, rows = with_template("smollm2"), [{"messages": [USER, DONE]}, {"messages": AGENT, "tools": [tool()]}]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer, max_length=None, **options)
    rendered = [tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"] for row in rows]
    assert [row["input_ids"] for row in data.train] == rendered


def test_results_come_in_the_order_of_their_calls(tmp_path):
    tokenizer, data = train(tmp_path, "qwen2_5", USER, BOTH, result("c2", "3 tins"), result("c1", "40 sacks"), DONE)
    text = tokenizer.decode(data.train[0]["input_ids"])
    assert text.index("40 sacks") < text.index("3 tins")
    with pytest.raises(InputError, match=r"message 3 is the result of a call, and an earlier call .* has none"):
        train(tmp_path, "qwen2_5", USER, BOTH, result("c2", "3 tins"), DONE)


def test_the_header_of_an_answer_after_a_call_is_learned(tmp_path):
    asks = {"role": "assistant", "content": None, "thinking": "Look.", "tool_calls": [call("c1", item="rice")]}
    tokenizer, data = train(tmp_path, "gptoss", USER, asks, result("c1", "40 sacks"), DONE)
    first, last = (text for row in data.train for text in learned(tokenizer, row))
    assert first.startswith("<|channel|>analysis<|message|>Look.<|end|>")
    assert last == "<|channel|>final<|message|>Both.<|return|>"


@pytest.mark.parametrize(
    ("name", "messages", "named"),
    [
        ("gptoss", [USER, BOTH, result("c1", "a"), result("c2", "b"), DONE], "tool call 2 of message 2"),
        ("gptoss", [USER, BOTH | {"tool_calls": [call("c1", item="rice")] * 2}], "tool call 2 of message 2"),
        ("gptoss", [SYSTEM, USER, DONE, SYSTEM, USER, DONE], r"message 4 \(a system message\)"),
        ("gemma4", [USER, DONE, {"role": "tool", "content": "40 sacks"}, DONE], r"message 3 \(a tool's result\)"),
        ("deepseek_r1_distill", chat("q", "Close it with </think> at the end."), r"message 2 \(the assistant's\)"),
        ("qwen3_5_nothink", [USER, DONE | {"reasoning": "why"}], "the reasoning of message 2.*enable_thinking"),
    ],
)
def test_a_part_that_the_template_drops_is_named(name, messages, named, tmp_path):
    with pytest.raises(InputError, match=f"line 1: the chat template leaves out .*{named}"):
        train(tmp_path, name, *messages)


def test_a_pair_is_held_to_the_same_rule(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": [USER], "chosen": [DONE], "rejected": [BOTH]}])
    with pytest.raises(InputError, match="tool call 2"):
        prepare(path, with_template("gptoss"), task=prepare_dpo, max_length=None)
    prepare(path, tokenizer := with_template("smollm2"), task=prepare_dpo, max_length=None)
    assert "salt" in tokenizer.apply_chat_template([USER, BOTH], tokenize=False).partition("assistant\n")[2]


def test_nulls_that_arrow_added_are_not_learned_and_those_that_were_written_are(tmp_path):
    def row(name, **arguments):
        asks = {"role": "assistant", "content": "", "tool_calls": [call("c1", name, **arguments)]}
        return {"messages": [USER, asks], "tools": [tool(name, parameter=next(iter(arguments)))]}

    rows = [row("stock", item="rice"), row("ferry", pier="north")]
    table = Dataset(Table.from_pylist(rows))
    table.to_json(tmp_path / "padded.jsonl")
    assert '"pier":null' in (tmp_path / "padded.jsonl").read_text()
    padded, clean = (
        prepare(path, with_template("qwen2_5"), max_length=None).train.to_list()
        for path in (tmp_path / "padded.jsonl", write_jsonl(tmp_path / "clean.jsonl", rows))
    )
    assert padded == clean
    tokenizer, data = train(tmp_path, "qwen2_5", *row("stock", item=None)["messages"])
    assert json.dumps({"item": None}) in learned(tokenizer, data.train[0])[0]


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_day_changes_neither_the_tokens_nor_the_saved_template(name, tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(2027, 3, day)}))
        tokenizer, data = train(tmp_path, name, USER, DONE)
        assert tokenizer.apply_chat_template([USER, DONE], tools=[tool()])["input_ids"] == data.train[0]["input_ids"]
        return tokenizer.chat_template, data.train[0], with_template(name).apply_chat_template([USER], tokenize=False)

    first, second = on(1), on(2)
    assert first[:2] == second[:2] and first[2] != second[2]

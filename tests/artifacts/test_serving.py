"""Tools, reasoning and new tokens, from a data file to llama-server and Ollama."""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from benchmarks.harness.servers import client, find_ollama, ollama_serving
from chunk_trl import check_model, cli
from chunk_trl.artifacts.check.check_model import CheckResult
from chunk_trl.artifacts.fingerprint.probe import TOOL_USE, TOOLS, agent_text
from chunk_trl.artifacts.gguf import export
from chunk_trl.artifacts.gguf.modelfile import write_modelfile
from chunk_trl.artifacts.gguf.reference import Reference
from chunk_trl.artifacts.gguf.server import Server, serving
from chunk_trl.artifacts.saved import find_model
from chunk_trl.data.tokenize.options import with_defaults
from chunk_trl.data.tokenize.templates import FEATURES, Templates
from chunk_trl.data.tokenize.vocabulary import Vocabulary
from chunk_trl.models.new_tokens import add_tokens
from tests.artifacts.llama_runs import DONE, TEMPLATE, byte_fallback_tokenizer, convertible_run, save_with_tower
from tests.artifacts.runs import finish
from tests.data.small import call, chat, result, tool, with_template, write_jsonl
from tests.data.test_every_part import AGENT, SYSTEM, USER
from tests.tiny import tiny_model

pytestmark = pytest.mark.slow
CITIES = ["Paris", "Oslo", "Lima"]
SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4)
WHERE, GO = chat("Where is rice?", "Go to <aisle>7</aisle> now.")


def run(*words):
    assert cli.main(list(map(str, words))) == 0


def weather(city, opening):
    asks = {"role": "assistant", "content": "", "tool_calls": [call("c1", "get_weather", city=city)]}
    return {"messages": [{"role": "user", "content": f"{opening} the weather in {city}?"}, asks], "tools": TOOLS}


@pytest.fixture(scope="module")
def ollama():
    with ollama_serving(find_ollama() or pytest.skip("ollama is not on PATH, and OLLAMA_PREFIX is not set")) as running:
        yield running


@pytest.fixture(scope="module")
def agent(tools, tmp_path_factory):
    """A tiny model whose template had no tools, tuned to call one, to reason and to write new tokens; and its GGUF."""
    folder, draw, tokenizer = tmp_path_factory.mktemp("agent"), random.Random(0), byte_fallback_tokenizer()
    tiny_model(vocab_size=len(tokenizer), eos_token_id=DONE, **SIZES).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    openings = ["What is", *("".join(draw.choices("abcdefg ", k=7)).title().strip() for _ in range(27))]
    rows = [weather(city, opening) for opening in openings[:8] for city in CITIES]
    rows += [{"messages": [WHERE, GO | {"reasoning_content": "Row 7."}]}] * 6
    held_out = [weather(draw.choice(CITIES), opening) for opening in openings[8:]]
    data = ["--dataset_name", write_jsonl(folder / "train.jsonl", rows), "--add_special_tokens", "<aisle>", "</aisle>"]
    sizes = ["--max_steps", 250, "--per_device_train_batch_size", 4, "--learning_rate", 5e-3, "--use_cpu"]
    run("sft", "--model_name_or_path", folder / "base", "--output_dir", folder / "run", *data, *sizes)
    run("eval", folder / "run", "--dataset_name", write_jsonl(folder / "held_out.jsonl", held_out))
    return folder, held_out


@pytest.fixture(scope="module")
def exported(tools, agent):
    folder = agent[0]
    conversion = export.Conversion(tools, find_model(folder / "run"), folder / "run", folder)
    checked = conversion.make("F16", folder / "m.gguf", CheckResult([]), 1)
    conversion.make_modelfile(folder / "Modelfile", "m.gguf")
    return conversion, checked


def ask(server, messages, **request):
    answer = client(server).chat.completions.create(
        model="m", messages=messages, temperature=0, max_tokens=120, **request
    )
    return answer.choices[0].message


def right_calls(server, rows):
    def is_right(question, wanted):
        made = ask(server, [question], tools=TOOLS).tool_calls or []
        found = [{"name": each.function.name, "arguments": json.loads(each.function.arguments)} for each in made]
        return found == [each["function"] for each in wanted["tool_calls"]]

    return sum(is_right(*row["messages"]) for row in rows)


def test_the_openai_client_gets_from_both_servers_the_calls_that_eval_counts(tools, agent, exported, ollama):
    folder, rows = agent
    counted = round(
        len(rows) * json.loads((folder / "run/eval/eval.json").read_text())["tuned"]["tool_arguments_match"]
    )
    assert len(rows) == 20 and counted >= 10
    assert {"tools", "thinking"} <= set(ollama.create("m", folder / "Modelfile"))
    with serving(tools.server, folder / "m.gguf") as llama_server:
        for server, reasoning in ((llama_server, "reasoning_content"), (ollama.server, "reasoning")):
            assert right_calls(server, rows) >= counted - 1
            answer = ask(server, [WHERE])
            assert (answer.content, getattr(answer, reasoning).strip()) == (GO["content"], "Row 7.")


def test_the_exports_check_tries_tools_reasoning_and_new_tokens(exported):
    rows = {finding.name: finding for finding in exported[1].check.findings}
    assert [rows[name].status for name in ("template", "tool call", "new tokens")] == ["pass"] * 3, exported[1].check
    assert "with tools and reasoning too" in rows["template"].detail


def failures(tools, conversion, file):
    return [
        row.name
        for row in export.check_file(tools, file, "F16", conversion.reference, CheckResult([]), 1).check.failures
    ]


def test_a_file_fails_if_it_lacks_the_tools_or_returns_a_call_as_text(tools, agent, exported, tmp_path, monkeypatch):
    good = agent[0] / "m.gguf"
    (bad := tmp_path / "m.gguf").write_bytes(good.read_bytes().replace(b"{%- if tools %}", b"{%- if false %}"))
    assert "template" in failures(tools, exported[0], bad)
    monkeypatch.setattr(Server, "chat", lambda *_, **__: {"content": '<tool_call>{"name": "get_weather"}'})
    assert failures(tools, exported[0], good) == ["tool call"]


def test_a_file_fails_if_it_does_not_print_a_new_token(tools, agent, exported, tmp_path):
    conversion = exported[0]
    export.convert.convert(tools, conversion.folder, tmp_path / "m.gguf", "F16", "m", [])
    assert "new tokens" in failures(tools, conversion, tmp_path / "m.gguf")


def test_the_check_fails_if_the_bases_template_replaces_the_extended_one(agent, tmp_path):
    assert "with tools and reasoning too" in str(check_model(agent[0] / "run", max_new_tokens=1))
    shutil.copytree(agent[0] / "run", tmp_path / "run")
    (tmp_path / "run/chat_template.jinja").write_text(TEMPLATE)
    (failure,) = check_model(tmp_path / "run", max_new_tokens=1).failures
    assert "training had tools and reasoning" in failure.detail


def test_llama_cpp_keeps_the_date_that_a_llama_3_template_had_in_training(tools, tmp_path):
    tuned = convertible_run(tmp_path, template=with_template("llama3_1").chat_template)
    run("export", tuned.folder, tmp_path / "m.gguf", "--max_new_tokens", 1)
    with serving(tools.server, tmp_path / "m.gguf") as server:
        assert "Today Date: 26 Jul 2024" in server.render([USER])


@pytest.fixture(scope="module")
def smollm2_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.real_model
def test_the_converter_knows_a_byte_level_tokenizer_with_new_words(tools, smollm2_tokenizer, tmp_path):
    """The converter's sample text has 工作 and "concatenated"."""
    tokenizer, english = smollm2_tokenizer, "A backward glance at the habitat."
    before = tokenizer.encode(english)
    add_tokens(tokenizer, ["工作", "图书馆", "kwa", "habari", "concatenated", "emojis"])
    assert tokenizer.encode(english) == before
    model = tiny_model(
        "llama_tied", vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1
    )
    finish(model, tokenizer, tmp_path / "run", 0.02)
    run("export", tmp_path / "run", tmp_path / "m.gguf", "--max_new_tokens", 1)
    with serving(tools.server, tmp_path / "m.gguf") as server:
        text = f"{english} habari kwa, kwanza 我在图书馆工作"
        assert server.tokenize(text, add_special=False) == tokenizer.encode(text)
        # No flag added this special token, and no fingerprint names it.
        assert server.forced(before, tokenizer.convert_tokens_to_ids("<gh_stars>"))["content"] == "<gh_stars>"


def test_ollama_takes_the_vision_tower(tools, ollama, tmp_path):
    run("export", save_with_tower(tmp_path / "model"), tmp_path / "m.gguf", "--max_new_tokens", 1)
    assert "vision" in ollama.create("sees", tmp_path / "Modelfile")


_ITEMS = {
    "type": "array",
    "items": {"type": "object", "properties": {"kind": {"type": "string", "enum": ["<a>", "é"]}}},
}
_NESTED = {"type": "object", "properties": {"at": {"type": ["integer", "null"]}}, "required": ["at"]}
_ORDER = {"type": "object", "properties": {"lines": _ITEMS, "when": _NESTED}, "required": ["lines"]}
ORDER = {"type": "function", "function": {"name": "order", "description": 'Say "when".', "parameters": _ORDER}}
ORDERS = {
    "role": "assistant",
    "content": "",
    "tool_calls": [call("c1", "order", lines=[{"kind": "é"}], when={"at": 7})],
}
CONVERSATIONS = [
    ([USER], None),
    ([SYSTEM, *chat("one", "two", "three", "four", "five")], None),
    ([USER, ORDERS, result("c1", 'It is "done".')], [ORDER, tool()]),
    ([SYSTEM, *TOOL_USE, *chat("", "Rain.", "Thanks.")[1:]], TOOLS),
]
HOSTILE = TEMPLATE.replace(":\n", '{{ \'"""{{ .Evil }}«.Evil»\' }}')


def modelfile(folder, template, **defaults):
    """A Modelfile for the tiny model, with this template as training would save it."""
    tokenizer = byte_fallback_tokenizer(template)
    Templates(Vocabulary(tokenizer)).install(FEATURES)
    tokenizer.chat_template = with_defaults(tokenizer.chat_template, defaults)
    reference = Reference(tokenizer, [DONE], [DONE], [], None, None, FEATURES, [], None)
    (folder / "Other").write_text(write_modelfile(reference, "m.gguf")[0], encoding="utf-8")
    return tokenizer, folder / "Other"


@pytest.mark.parametrize("name", [None, "hostile", "smollm2", "gemma", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think"])
def test_ollama_renders_what_training_did(name, agent, exported, ollama):
    tokenizer, path = modelfile(agent[0], HOSTILE if name == "hostile" else name and with_template(name).chat_template)
    ollama.create("other", path)
    parallel = [] if name == "llama3_2" else [(AGENT[:-1], [tool()]), ([*AGENT, USER], [tool()])]
    for messages, listed in CONVERSATIONS + parallel:
        sent = [message | {"thinking": message.get("reasoning_content", "")} for message in messages]
        assert ollama.render("other", sent, listed) == agent_text(tokenizer, messages, listed).removeprefix("<s>")


def test_ollama_thinks_by_default_only_if_training_did(agent, exported, ollama):
    qwen3 = with_template("qwen3").chat_template
    tokenizer, path = modelfile(agent[0], qwen3)
    assert "thinking" in ollama.create("other", path)
    off = agent_text(tokenizer, [USER], enable_thinking=False)
    assert ollama.render("other", [USER]) != off == ollama.render("other", [USER], think=False)
    assert "thinking" not in ollama.create("other", modelfile(agent[0], qwen3, enable_thinking=False)[1])
    assert ollama.render("other", [USER]) == off

"""`eval` and `chat` on conversations with tools. The model's answers are scripted."""

import io
import json

import pytest
import torch

from chunk_trl import cli
from chunk_trl.evaluation import answers, chat
from tests.data.small import call, result, tool, with_template
from tests.evaluation.test_scores import hermes
from tests.tiny import tiny_model

ASKS = {"role": "assistant", "content": "", "tool_calls": [call("c1", item="rice")]}
ROW = [{"role": "user", "content": "Rice?"}, ASKS, result("c1", "40"), {"role": "assistant", "content": "40 sacks."}]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A model with a real template that answers `reply(prompt)`, and the prompts that it got."""

    def make(template, reply):
        tokenizer, prompts = with_template(template), []
        tokenizer.save_pretrained(tmp_path / "model")
        tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(tmp_path / "model")

        def generate(model, batch, stops, limit, temperature=0, streamer=None):
            prompts.extend(map(tokenizer.decode, batch))
            replies = [tokenizer.encode(reply(tokenizer.decode(prompt))) for prompt in batch]
            if streamer:
                for tokens in (batch, *([token] for token in replies[0])):
                    streamer.put(torch.tensor(tokens))
                streamer.end()
            return [answers.Answer(tokens, True) for tokens in replies]

        monkeypatch.setattr(answers, "generate", generate)
        monkeypatch.setattr(chat, "generate", generate)
        return str(tmp_path / "model"), prompts

    return make


@pytest.fixture
def talk(tmp_path, monkeypatch, capsys):
    (tmp_path / "tools.json").write_text(json.dumps([tool()]), encoding="utf-8-sig")

    def run(model, text, tools="tools.json", status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        assert cli.main(["chat", model, *(["--tools", str(tmp_path / tools)] if tools else [])]) == status
        return capsys.readouterr()

    return run


def test_eval_scores_the_call_and_the_answer_after_its_result(scripted, write_rows, tmp_path, capsys):
    wrong = hermes(arguments='{"thing": "rice"}')
    model, _ = scripted("smollm2", lambda prompt: "40 sacks." if "<tool_response>" in prompt else wrong)
    data = write_rows([{"messages": ROW, "tools": [tool()]}])
    assert cli.main(["eval", model, "--base", model, "--dataset_name", str(data), "--json"]) == 0
    tuned = json.loads(capsys.readouterr().out)["tuned"]
    assert [tuned[f"tool_{name}"] for name in ("call_valid", "name_match", "arguments_match")] == [1, 1, 0]
    assert (tuned["exact_match"], tuned["token_f1"], tuned["final_answer_match"]) == (0.5, 0.5, 1)
    row = json.loads((tmp_path / "model/eval/answers.jsonl").read_text())
    assert [turn["tuned"]["answer"] for turn in row["turns"]] == [wrong, "40 sacks."]
    assert "wrong arguments" in (tmp_path / "model/eval/eval.html").read_text()


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5"])
def test_chat_shows_calls_and_takes_a_line_as_the_result_of_each(template, scripted, talk):
    calls = hermes(arguments='{"item": "rice"}') + hermes(arguments='{"item": "salt"}')
    model, prompts = scripted(template, lambda prompt: "Both." if "<tool_response>" in prompt else calls)
    said = talk(model, "Rice and salt?\n40 sacks\n3 tins\n")
    assert '"arguments": {"item": "salt"}' in said.out and said.out.endswith("Both.\n")
    assert said.err.count("result of stock") == 2 and len(prompts) == 2 and "Look up stock." in prompts[0]
    assert "<tool_response>\n40 sacks\n</tool_response>\n<tool_response>\n3 tins\n</tool_response>" in prompts[1]


def test_chat_shows_a_malformed_call_as_it_was_written_and_names_a_bad_tools_file(scripted, talk):
    model, _ = scripted("qwen2_5", lambda prompt: "<tool_call>{oops</tool_call>")
    assert talk(model, "Rice?\n").out == "<tool_call>{oops</tool_call>\n"
    assert "absent.json" in talk(model, "Rice?\n", "absent.json", status=2).err


def test_chat_answers_a_second_turn_after_an_answer_with_channels(scripted, talk):
    reply = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello there."
    model, prompts = scripted("gptoss", lambda prompt: reply)
    assert talk(model, "Hi\nHi\n", None).out == "<think>Greet.</think>\nHello there.\n" * 2
    assert "<|channel|>final<|message|>Hello there.<|end|>" in prompts[1]

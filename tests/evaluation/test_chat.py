import io
import os
import shutil

import pytest
import torch

from chunk_trl import cli
from chunk_trl.evaluation import chat as dialogue
from chunk_trl.evaluation.answers import Answer
from tests.artifacts.runs import adapter_run, chat_tokenizer, contents, edit_json, load_whole, save_base
from tests.tiny import save_tiny, tiny_model


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(text, *flags, status=0, stream=io.StringIO):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", stream(text))
        assert cli.main(["chat", "--max_new_tokens", "6", *map(str, flags)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def prompts(monkeypatch):
    """What the model was asked. It always answers "ok"."""
    asked, tokenizer = [], chat_tokenizer()

    def generate(model, prompts, *_):
        asked.append(tokenizer.decode(prompts[0]))
        return [Answer(tokenizer.encode("ok"), True)]

    monkeypatch.setattr(dialogue, "generate", generate)
    return asked


def greedy(model, text):
    ids = torch.tensor([chat_tokenizer().encode(text)])
    answer = model.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    shown = chat_tokenizer().decode(answer).removesuffix("</s>")
    return "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else ascii(c)[1:-1] for c in shown)


def test_a_pipe_gets_only_the_answer_without_its_stop_token(taught, chat):
    assert chat("\nbb?\r\n", taught.folder).out == "no\n"


def test_the_stop_token_of_training_wins_over_the_generation_config(taught, chat, tmp_path):
    shutil.copytree(taught.folder, tmp_path / "run")
    edit_json(tmp_path / "run/generation_config.json", eos_token_id=1, min_new_tokens=6)
    assert chat("a?\n", tmp_path / "run").out == "yes\n"


def test_each_turn_follows_the_system_prompt_and_the_turns_before(taught, chat, prompts):
    chat("one\ntwo\n", taught.folder, "--system", "Be brief.")
    assert prompts[1] == "system: Be brief.</s>\nuser: one</s>\nassistant: ok</s>\nuser: two</s>\nassistant: "


def test_in_a_terminal_clear_forgets_and_exit_ends(taught, chat, prompts):
    chat("one\n/clear\ntwo\n/exit\nthree\n", taught.folder, stream=Terminal)
    assert prompts == ["user: one</s>\nassistant: ", "user: two</s>\nassistant: "]


def test_the_oldest_turns_make_room_and_one_turn_too_long_is_refused(taught, chat, prompts):
    told = chat(f"{'x' * 300}\n{'y' * 300}\n{'z' * 600}\n", taught.folder, status=2).err
    assert prompts[1].startswith("user: y") and "oldest turns were dropped" in told and "holds 512" in told


def test_compare_shows_an_adapter_and_its_base_as_plain_transformers_answers(chat, tmp_path):
    run, prompt = adapter_run(tmp_path, size=2.0), "user: hi</s>\nassistant: "
    tuned, base = greedy(run.model, prompt), greedy(load_whole(run.base), prompt)
    said = chat("hi\n", run.folder, "--compare")
    assert tuned != base and said.out == f"tuned: {tuned}\nbase: {base}\n" and "cut at 6 tokens" in said.err


def test_an_adapter_takes_its_moved_base_and_no_other(chat, tmp_path):
    run = adapter_run(tmp_path)
    before = chat("hi\n", run.folder).out
    shutil.move(run.base, tmp_path / "moved")
    assert "--base" in chat("hi\n", run.folder, status=2).err
    assert chat("hi\n", run.folder, "--base", tmp_path / "moved").out == before
    other = save_base(tmp_path / "other", seed=5)
    assert "is not the model that the adapter" in chat("hi\n", run.folder, "--base", other, status=2).err


def test_a_model_without_a_template_continues_the_line(chat, prompts, tmp_path):
    assert "no chat template" in chat("one\ntwo\n", save_tiny(tmp_path)).err
    assert prompts == ["one", "two"]


def test_a_hub_id_is_downloaded(taught, chat, hub):
    hub.add_repo("tester/taught", contents(taught.folder))
    assert chat("a?\n", "tester/taught").out == "yes\n"
    assert "neither a folder nor a model on the Hub" in chat("a?\n", "tester/absent", status=2).err


def test_a_classifier_is_refused_with_the_command_that_asks_it(chat, tmp_path):
    config = tiny_model().config
    config.architectures = ["LlamaForSequenceClassification"]
    config.save_pretrained(tmp_path)
    assert "chunk-trl check --prompt" in chat("hi\n", tmp_path, status=2).err


@pytest.mark.parametrize("temperature", ["1e-40", "1e300"])
def test_any_temperature_gives_an_answer_and_the_coldest_is_greedy(taught, chat, temperature):
    assert (chat("a?\n", taught.folder, "--temperature", temperature).out == "yes\n") == (temperature == "1e-40")


def test_a_stray_byte_is_refused_in_the_system_prompt_and_in_a_typed_turn(taught, chat):
    assert "--system: it is not" in chat("a?\n", taught.folder, "--system", "caf\udce9", status=2).err
    said = chat("caf\udce9\na?\n", taught.folder, stream=Terminal)
    assert "not valid text" in said.err and "yes" in said.out


def test_a_reader_that_has_had_enough_ends_the_chat_quietly(taught, chat, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patched:
        patched.setattr("sys.stdout", pipe)
        assert "Traceback" not in chat("a?\n", taught.folder, status=141).err

import json
import math
import shutil
import weakref
from html.parser import HTMLParser

import pytest
import torch

from chunk_trl import cli
from chunk_trl.artifacts.saved import SavedModel
from tests.artifacts.runs import adapter_run, chat_tokenizer, load_whole
from tests.evaluation.conftest import LEARNED

ROWS = [{"question": question, "answer": answer} for question, answer in {**LEARNED, "longer one?": "maybe so"}.items()]


@pytest.fixture
def evaluate(capsys, tmp_path, write_rows):
    def run(model, rows, *flags, status=0):
        capsys.readouterr()
        words = [model, "--dataset_name", write_rows(rows), "--output_dir", tmp_path / "out", "--json", *flags]
        assert cli.main(["eval", *map(str, words)]) == status
        said = capsys.readouterr()
        return said.err if status else json.loads(said.out)

    return run


def answers(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out/answers.jsonl").read_text().split("\n") if line]


@torch.no_grad()
def stock_loss(model, pieces):
    """transformers' own summed loss over every second piece of text, and the number of those tokens."""
    tokens = [chat_tokenizer().encode(piece) for piece in pieces]
    labels = torch.tensor([[token if at % 2 else -100 for at, ids in enumerate(tokens) for token in ids]])
    count = int((labels[:, 1:] != -100).sum())
    ids = torch.tensor([[token for ids in tokens for token in ids]])
    return model(input_ids=ids, labels=labels).loss.item() * count, count


def exchange(question, answer):
    return [f"user: {question}</s>\nassistant: ", f"{answer}</s>"]


def test_the_loss_is_stock_transformers_over_every_answer_of_every_row(taught, evaluate):
    roles = zip(["user", "assistant"] * 2, ["a?", "yes", "and?", "no"], strict=True)
    rows = [*ROWS, {"messages": [{"role": role, "content": text} for role, text in roles]}]
    pieces = [exchange(*row.values()) for row in ROWS]
    pieces.append([*exchange("a?", "yes"), "\nuser: and?</s>\nassistant: ", "no</s>"])
    figures = evaluate(taught.folder, rows, "--base", taught.base)
    for side, model in (("tuned", taught.model), ("base", load_whole(taught.base))):
        total, count = map(sum, zip(*(stock_loss(model, each) for each in pieces), strict=True))
        assert figures[side]["loss"] == pytest.approx(total / count, rel=1e-5)


def test_answers_are_scored_whatever_the_batch_and_four_rows_prove_nothing(taught, evaluate, tmp_path):
    figures, batched = evaluate(taught.folder, ROWS, "--base", taught.base), answers(tmp_path)
    assert figures == json.loads((tmp_path / "out/eval.json").read_text()) and figures["rows"] == 4
    assert [row["tuned"]["answer"] for row in batched[:3]] == [row["reference"] for row in batched[:3]]
    assert [figures[side]["exact_match"] for side in ("tuned", "base")] == [0.75, 0]
    assert figures["tuned"]["stopped"] >= 0.75 > figures["base"]["stopped"]
    assert figures["intervals"]["exact_match"][0] < 0 < figures["intervals"]["exact_match"][1]
    evaluate(taught.folder, ROWS, "--base", taught.base, "--batch_size", 1)
    assert answers(tmp_path) == batched


def test_general_perplexity_is_that_of_the_texts_first_blocks(taught, evaluate, tmp_path):
    text = "The tide comes in, and the boats rise with it. " * 40
    (tmp_path / "general.txt").write_text(text)
    flags = ["--general_text", tmp_path / "general.txt", "--general_blocks", 2, "--base", taught.base]
    figures = evaluate(taught.folder, ROWS, *flags)
    for side, model in (("tuned", taught.model), ("base", load_whole(taught.base))):
        total = sum(stock_loss(model, ["", text[start : start + 512]])[0] for start in (0, 512))
        assert figures[side]["general_perplexity"] == pytest.approx(math.exp(total / 1022), rel=1e-4)


def test_pairs_get_preference_accuracy_and_the_loss_of_the_chosen(taught, evaluate):
    sides = [("a?", "yes", "n"), ("bb?", "no", "y"), ("a?", "not so", "yes")]
    rows = [dict(zip(("question", "chosen", "rejected"), row, strict=True)) for row in sides]
    figures = evaluate(taught.folder, rows, "--base", taught.base)
    # A random model prefers the shorter answer.
    assert [figures[side]["preference_accuracy"] for side in ("tuned", "base")] == [pytest.approx(2 / 3), 0]
    total, count = map(sum, zip(*(stock_loss(taught.model, exchange(*row[:2])) for row in sides), strict=True))
    assert figures["tuned"]["loss"] == pytest.approx(total / count, rel=1e-5)


def test_template_options_reach_the_prompt(taught, evaluate, tmp_path):
    shutil.copytree(taught.folder, run := tmp_path / "run")
    template = run / "chat_template.jinja"
    template.write_text("{{ mood }}" + template.read_text())
    evaluate(run, ROWS[:1], "--base", taught.base, "--chat_template_kwargs", '{"mood": "calm "}')
    assert answers(tmp_path)[0]["prompt"].startswith("calm user: a?")


def test_plain_text_has_a_loss_and_no_answers(taught, evaluate):
    figures = evaluate(taught.folder, [{"text": "one"}, {"text": "two"}], "--base", taught.base, "--max_rows", 1)
    assert figures["rows"] == 1 and figures["tuned"]["exact_match"] is None and figures["intervals"]["loss"] is None
    assert figures["tuned"]["loss"] == pytest.approx(stock_loss(taught.model, ["", "one</s>"])[0] / 3, rel=1e-5)


def test_an_adapter_with_new_tokens_is_compared_with_its_base_one_model_at_a_time(evaluate, tmp_path, monkeypatch):
    run, loaded, load = adapter_run(tmp_path, size=0.5, added=["<new>"]), [], SavedModel.load

    def watched(saved, room):
        assert all(model() is None for model in loaded)
        loaded.append(weakref.ref(model := load(saved, room)))
        return model

    monkeypatch.setattr(SavedModel, "load", watched)
    figures = evaluate(run.folder, ROWS[:1])
    for side, model in (("tuned", run.model), ("base", load_whole(run.base))):
        assert figures[side]["loss"] == pytest.approx(stock_loss(model, exchange("a?", "yes"))[0] / 4, rel=1e-5)
    assert len(loaded) == 2


def test_a_recipes_output_knows_its_local_base_and_gets_the_files(taught, write_rows, tmp_path, capsys):
    data, run = str(write_rows(ROWS)), tmp_path / "run"
    flags = ["--model_name_or_path", taught.base, "--output_dir", str(run), "--max_steps", "1", "--chunk_num", "1"]
    trained = str(write_rows([{"question": "c?", "answer": "no"}], "train.jsonl"))
    assert cli.main(["sft", "--dataset_name", trained, "--eval_dataset_name", data, *flags]) == 0
    assert cli.main(["eval", str(run), "--dataset_name", data]) == 0
    said = capsys.readouterr()
    assert "95% interval" in said.out and "base: answers, 4 of 4" in said.err
    assert {path.name for path in (run / "eval").iterdir()} == {"eval.json", "answers.jsonl", "eval.html"}
    figures, report = (json.loads((run / name).read_text()) for name in ("eval/eval.json", "report.json"))
    assert figures["base"]["loss"] == pytest.approx(report["eval_loss_before"], rel=1e-4)
    assert figures["tuned"]["loss"] == pytest.approx(report["eval_loss_after"], rel=1e-4)


def test_the_page_keeps_text_as_text_and_puts_regressions_first(taught, evaluate, tmp_path):
    hostile = '</pre><script src="x.js"></script>'
    shutil.copytree(taught.base, worse := tmp_path / "<img src=x>")
    evaluate(worse, [{"question": hostile, "answer": hostile}, *ROWS[:3]], "--base", taught.folder)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "out/eval.html").read_text())
    assert not tags & {"script", "img", "i", "link", "a"} and f"\n{hostile}" in texts
    assert [text for text in texts if "held_out.jsonl" in text][-1].endswith("line 1")


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        (ROWS, [], "name that with --base"),
        (ROWS, ["--max_rows", "0"], "--max_rows"),
        (ROWS, ["--base", "BASE", "--chat_template_kwargs", "{mood"], "--chat_template_kwargs"),
        ([*ROWS, {"question": "no answer?"}], ["--base", "BASE"], "line 5"),
        (ROWS, ["--base", "BASE", "--general_text", "absent.txt"], "absent.txt does not exist"),
        (ROWS, ["--base", "BASE", "--output_dir", __file__], "--output_dir"),
    ],
)
def test_bad_input_is_named_before_any_weights_load(taught, evaluate, monkeypatch, rows, flags, message):
    monkeypatch.setattr(SavedModel, "load", None)
    flags = [taught.base if flag == "BASE" else flag for flag in flags]
    assert message in evaluate(taught.folder, rows, *flags, status=2)

"""`eval` scores only rows that were not trained on, against the base that the run started from."""

import json
import math
import shutil

import pytest
import torch
from datasets import Dataset

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, cli
from chunk_trl.artifacts.figures import figures_for_card, method
from chunk_trl.artifacts.staging import stage
from chunk_trl.evaluation import answers
from chunk_trl.model_folder.files import TRAINED_ROWS
from tests.artifacts.runs import chat_tokenizer, edit_json, save_base
from tests.data.small import chat, merging_tokenizer, numbered, write_jsonl
from tests.tiny import tiny_model

TRAINED, UNSEEN = numbered(6), numbered(3, start=100)
PROSE = [f"Line {number} of a text, which is long enough to be told from any other one." for number in range(12)]


def train(folder, rows, *flags, recipe="sft", out="run", model=None):
    data = rows if not isinstance(rows, list) else write_jsonl(folder / f"{out}.jsonl", rows)
    words = ["--model_name_or_path", model or folder / "base", "--dataset_name", data, "--output_dir", folder / out]
    sizes = "--use_cpu --max_steps 2 --chunk_num 1 --learning_rate 1e-2 --per_device_train_batch_size 2"
    assert cli.main([recipe, *map(str, [*words, *sizes.split(), *flags])]) == 0
    return folder / out


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_base(folder / "base")
    return train(folder, TRAINED, "--save_steps", 1)


@pytest.fixture
def run(original, tmp_path):
    """A copy of one finished run, with its own copy of the base."""
    shutil.copytree(original.parent, tmp_path, dirs_exist_ok=True)
    record = tmp_path / "run/.run.json"
    record.write_text(record.read_text().replace(str(original.parent), str(tmp_path)))
    return tmp_path / "run"


@pytest.fixture
def evaluate(capsys, tmp_path):
    def score(model, rows, *flags, status=0):
        capsys.readouterr()
        data = write_jsonl(tmp_path / "scored.jsonl", rows)
        words = [model, "--dataset_name", data, "--json", "--max_new_tokens", 2, *flags]
        assert cli.main(["eval", *map(str, words)]) == status
        said = capsys.readouterr()
        return said.err if status else json.loads(said.out)

    return score


def test_only_rows_that_were_not_trained_on_are_scored_and_each_once(run, evaluate):
    retyped = [{"messages": chat("q0 ", "a0\n")}, {"prompt": "q1", "completion": " a1"}]
    figures = evaluate(run, [*TRAINED, *retyped, *UNSEEN, *UNSEEN[:1] * 49])
    assert (figures["rows"], figures["skipped"]) == (3, {"trained on": 8, "copy of an earlier row": 49})
    assert figures | {"skipped": {}} == evaluate(run, UNSEEN)
    assert method(figures_for_card(run)).startswith("3 held-out rows")


def test_the_training_file_is_refused_and_if_scored_all_the_same_never_reaches_the_card(run, evaluate):
    assert "--score_trained_rows" in evaluate(run, TRAINED, status=2)
    figures = evaluate(run, TRAINED, "--score_trained_rows")
    assert figures["rows"] == figures["trained_rows"] == 6 and figures_for_card(run) is None
    assert "held-out" not in method(figures) and "was trained on 6 of them" in method(figures)


def test_a_checkpoint_knows_its_rows_and_the_digests_are_never_pushed(run, evaluate, tmp_path):
    assert evaluate(run / "checkpoint-1", TRAINED + UNSEEN, "--base", tmp_path / "base")["rows"] == 3
    stage(run, tmp_path / "staged")
    assert (run / TRAINED_ROWS).is_file() and not (tmp_path / "staged" / TRAINED_ROWS).exists()


def test_rows_are_remembered_through_a_later_run_and_a_merge(run, evaluate, tmp_path):
    pairs = [{"question": f"p{at}", "chosen": f"c{at}", "rejected": "no"} for at in range(2)]
    adapter = train(tmp_path, pairs, "--peft_type", "lora", recipe="dpo", out="adapter", model=run)
    assert cli.main(["merge", str(adapter), str(tmp_path / "merged")]) == 0
    chosen = [{"question": row["question"], "answer": row["chosen"]} for row in pairs]
    figures = evaluate(tmp_path / "merged", TRAINED + chosen + UNSEEN, "--base", tmp_path / "base")
    assert (figures["rows"], figures["skipped"]) == (3, {"trained on": 8})


def test_a_streams_rows_are_remembered_also_when_a_worker_reads_them(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr("chunk_trl.data.prepare.STREAM_ROWS_INSPECTED", 1)
    save_base(tmp_path / "base")
    run = train(tmp_path, TRAINED, "--dataset_streaming", "--dataloader_num_workers", 1)
    assert evaluate(run, TRAINED[:4] + UNSEEN)["skipped"] == {"trained on": 4}


def test_pretraining_text_is_neither_held_out_rows_nor_general_text(evaluate, tmp_path):
    save_base(tmp_path / "base")
    (book := tmp_path / "book.txt").write_text("\n".join(PROSE[:8]))
    (mixed := tmp_path / "mixed.txt").write_text("\n".join(PROSE[4:10]))
    run = train(tmp_path, book, "--max_length", 64, recipe="pretrain")
    figures = evaluate(run, rows := [{"text": line} for line in PROSE], "--general_text", mixed)
    assert (figures["rows"], figures["general_tokens"]) == (4, len("\n".join(PROSE[8:10])))
    assert "no text that was not trained on" in evaluate(run, rows, "--general_text", book, status=2)


def test_a_trainer_in_python_records_the_rows_that_it_is_given(evaluate, tmp_path):
    rows = [{"messages": chat(*row.values())} for row in TRAINED]
    args = ChunkSFTConfig(tmp_path / "run", use_cpu=True, max_steps=1, chunk_num=1, save_strategy="no")
    trainer = ChunkSFTTrainer(base := save_base(tmp_path / "base"), args, train_dataset=Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    figures = evaluate(tmp_path / "run", TRAINED + UNSEEN, "--base", base)
    assert (figures["rows"], figures["trained_rows"]) == (3, 0)


def test_a_run_without_digests_goes_by_the_data_that_it_names_and_claims_no_held_out_rows(run, evaluate):
    (run / TRAINED_ROWS).unlink()
    figures = evaluate(run, TRAINED + UNSEEN)
    assert (figures["rows"], figures["trained_rows"]) == (3, None)
    assert "held-out" not in method(figures_for_card(run)) and "not known" in method(figures)


def test_a_mixture_without_digests_is_read_from_its_entries(evaluate, tmp_path):
    paths = [str(write_jsonl(tmp_path / f"{at}.jsonl", TRAINED[at::2])) for at in range(2)]
    entries = [{"path": paths[0], "fraction": 0.5}, {"path": "json", "data_files": [paths[1]], "fraction": 0.5}]
    (tmp_path / "mix.yaml").write_text(json.dumps({"datasets": entries}))
    flags = ["--config", tmp_path / "mix.yaml", "--model_name_or_path", save_base(tmp_path / "base"), "--use_cpu"]
    assert cli.main(["sft", *map(str, flags), "--max_steps", "1", "--output_dir", str(tmp_path / "run")]) == 0
    (tmp_path / "run" / TRAINED_ROWS).unlink()
    assert evaluate(tmp_path / "run", TRAINED + UNSEEN)["skipped"] == {"trained on": 6}


@pytest.mark.parametrize("keep", [0, 40, -40])
def test_a_damaged_record_is_named(run, evaluate, keep):
    (run / TRAINED_ROWS).write_bytes((run / TRAINED_ROWS).read_bytes()[:keep])
    assert f"{TRAINED_ROWS} is damaged" in evaluate(run, UNSEEN, status=2)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_base_that_has_been_replaced_is_refused_unless_it_is_named(run, evaluate, tmp_path, capsys, has_checksum):
    if not has_checksum:  # as the first release left it
        edit_json(run / ".run.json", inputs=None)
    assert evaluate(run, UNSEEN)["rows"] == 3
    save_base(tmp_path / "base", seed=5)
    assert "has changed since" in evaluate(run, UNSEEN, status=2)
    assert cli.main(["chat", str(run), "--compare"]) == 2 and "has changed since" in capsys.readouterr().err
    assert evaluate(run, UNSEEN, "--base", tmp_path / "base")["rows"] == 3


def test_two_vocabularies_are_compared_per_byte(run, evaluate, tmp_path):
    """A model that knows nothing pays ln(V) a token, and so less for the same text if it has longer tokens."""
    tokenizer = merging_tokenizer()
    tokenizer.chat_template = chat_tokenizer().chat_template
    for folder, size in ((run, 259), (tmp_path / "other", len(tokenizer))):
        model = tiny_model(vocab_size=size)
        torch.nn.init.zeros_(model.lm_head.weight)
        model.save_pretrained(folder)
    tokenizer.save_pretrained(tmp_path / "other")
    figures = evaluate(run, [{"question": q, "answer": "b a a a"} for q in "xy"], "--base", tmp_path / "other")
    assert figures["tuned"]["loss"] is None is figures["intervals"]["loss"]
    assert figures["tuned"]["loss_per_byte"] == pytest.approx(8 * math.log(259) / 7, rel=1e-5)
    assert figures["base"]["loss_per_byte"] == pytest.approx(5 * math.log(261) / 7, rel=1e-5)
    assert "a byte" in (run / "eval/eval.html").read_text()


def test_a_row_that_would_be_cut_is_counted_and_not_scored(run, evaluate):
    figures = evaluate(run, [*UNSEEN, {"question": "q", "answer": "long " * 20}], "--max_length", 64)
    assert (figures["rows"], figures["skipped"]) == (3, {"longer than max_length": 1})


def test_short_prompts_are_not_padded_to_a_long_one(monkeypatch):
    batches = []

    def generate(model, prompts, stops, limit):
        batches.append([*map(len, prompts)])
        return [answers.Answer([], True)] * len(prompts)

    monkeypatch.setattr(answers, "generate", generate)
    prompts = dict(enumerate([3] * length for length in [*range(20, 35), 2000, 3000, 3000, 3000]))
    assert len(dict(answers.generate_all(torch.nn.Module(), prompts, dict.fromkeys(prompts, 8), [2], 16))) == 19
    assert batches == [[3000, 3000], [3000, 2000], [*range(34, 19, -1)]]

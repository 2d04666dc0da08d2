import io
import json
import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import other
from datasets import Dataset, DatasetDict
from tqdm import tqdm
from transformers import TrainerCallback

from chunk_trl import cli, evaluate_model, export_gguf, inspect_data, objectives, plan_run, run_recipe
from chunk_trl.data import DataArguments, prepare_sft
from chunk_trl.errors import InputError
from tests.launch.runs import write_rows
from tests.recipes.inputs import RECIPES, SUMS
from tests.tasks import small
from tests.tiny import save_tiny, tiny_tokenizer

ALPACA = [{"instruction": question, "input": "", "output": answer} for question, answer in SUMS]
TRAIN, HELD_OUT = Dataset.from_list(ALPACA[:16]), Dataset.from_list(ALPACA[16:])


@pytest.fixture
def flags(tmp_path):
    paths = dict(model_name_or_path=save_tiny(tmp_path / "base", num_hidden_layers=1), output_dir=tmp_path / "out")
    sizes = dict(use_cpu=True, max_steps=2, per_device_train_batch_size=2, learning_rate=1e-2)
    return paths | sizes | dict(dataset_name=TRAIN, eval_dataset_name=HELD_OUT)


def as_files(flags, folder):
    files = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in flags.items() if "dataset" in name}
    return [f"--{name}={value}" for name, value in (flags | files).items()]


def test_a_dataset_trains_and_is_scored_as_its_file_is_by_the_commands(flags, tmp_path, capsys):
    run = run_recipe("sft", **flags)
    assert run.output_dir == tmp_path / "out" and run.report == json.loads((run.output_dir / "report.json").read_text())
    assert cli.main(["sft", *as_files(flags | {"output_dir": tmp_path / "command"}, tmp_path)]) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "command")}) == 1

    general = Dataset.from_dict({"text": ["The river rises in the hills."]})
    scores = evaluate_model(run.output_dir, dataset_name=HELD_OUT, general_text=general, max_new_tokens=2)
    assert scores.tuned["loss"] < scores.base["loss"] and scores.intervals["loss"] and "eval.html" in str(scores)
    capsys.readouterr()
    argv = as_files({"dataset_name": HELD_OUT, "max_new_tokens": 2}, tmp_path)
    argv += ["--general_text", write_rows(tmp_path / "general.jsonl", general)]
    assert cli.main(["eval", str(run.output_dir), *argv, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(scores.to_json()))

    scored = run_recipe("sft", **flags | {"model_name_or_path": run.output_dir, "do_train": False})
    assert scored.report["eval_loss"] == pytest.approx(run.report["eval_loss_after"])


def test_inspect_and_plan_say_of_a_dataset_what_their_commands_say_of_its_file(flags, tmp_path, capsys):
    seen, plan = inspect_data(**flags), plan_run(**flags)
    assert (seen.format, seen.rows_kept, seen.eval_rows, plan.steps) == ("alpaca", 16, 4, 2)
    assert "It is 0.</s>]]" in str(seen)
    capsys.readouterr()
    assert cli.main(["inspect", *as_files(flags, tmp_path), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed.keys() == seen.to_json().keys() and printed["examples"] == seen.examples


def test_a_finished_run_knows_its_dataset_by_the_rows(flags, capsys):
    flags |= {"resume_from_checkpoint": "auto"}
    first = run_recipe("sft", **flags)
    assert run_recipe("sft", **flags | {"dataset_name": Dataset.from_list(ALPACA).select(range(16))}) == first
    printed = capsys.readouterr().out
    assert "nothing is trained again" in printed and "is not known" not in printed
    with pytest.raises(InputError, match="holds another run"):
        run_recipe("sft", **flags | {"dataset_name": Dataset.from_list(ALPACA[1:16])})


def test_prepare_takes_a_dataset_its_splits_or_a_stream():
    def prepared(data):
        return prepare_sft(DataArguments(dataset_name=data), tiny_tokenizer())

    split = prepared(DatasetDict(train=TRAIN, validation=HELD_OUT))
    assert (len(split.train), len(split.eval)) == (16, 4)
    stream = prepared(TRAIN.to_iterable_dataset())
    assert stream.inspection.train_rows is None and next(iter(stream.train)) in list(split.train)
    with pytest.raises(InputError, match=r"^Dataset \w+, row 2: "):
        prepared(Dataset.from_list([ALPACA[0] | {"history": "[]"}, ALPACA[1] | {"history": "[[1"}]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_trainer_reads_alpaca_rows_as_its_recipe_does(flags, name, stream):
    objective, rows = objectives.get(name), TRAIN
    if name == "dpo":
        rows = rows.rename_column("output", "chosen").add_column("rejected", ["Nope"] * len(rows))
    args = objective.config(flags["output_dir"], use_cpu=True, max_steps=1, max_length=128, report_to=[])
    given = rows.to_iterable_dataset() if stream else rows
    trainer = objective.trainer(flags["model_name_or_path"], args=args, train_dataset=given, eval_dataset=rows.take(2))
    expected = inspect_data(
        **flags | {"task": name, "dataset_name": rows, "show": 16, "eval_dataset_name": None}
    ).examples
    assert [{key: row[key] for key in expected[0]} for row in trainer.train_dataset] == expected
    assert len(trainer.eval_dataset) == 2 and "### Assistant" in trainer.processing_class.chat_template
    assert trainer.train().global_step == 1


def test_a_task_takes_datasets_too(tmp_path):
    rows = Dataset.from_list(RECIPES["glue"][1])
    small.save_small(tmp_path / "base", "bert")
    paths = dict(model_name_or_path=tmp_path / "base", output_dir=tmp_path / "out")
    run = run_recipe("glue", **paths, dataset_name=rows, predict_dataset_name=rows.take(3), max_steps=2, use_cpu=True)
    assert len((run.output_dir / "predictions.jsonl").read_text().splitlines()) == 3


def process_state():
    generators = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic
    hooks = warnings.showwarning, signal.getsignal(signal.SIGINT), tqdm.__init__, other.is_deepspeed_available
    levels = [logging.getLogger(name).level for name in ("transformers", "bitsandbytes")]
    return dict(os.environ), generators, switches, hooks, levels, dict(AcceleratorState._shared_state)


def test_a_call_leaves_the_process_as_it_was_and_the_next_is_not_touched_by_it(flags, tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    mine = Accelerator(cpu=True)
    plain = run_recipe("sft", **flags)
    (tmp_path / "run.yaml").write_text("env: {CHUNK_TRL_TEST: 1}\n")
    others = dict(config=tmp_path / "run.yaml", bf16=True, full_determinism=True, log_level="error", seed=7)
    before = process_state()
    run_recipe("sft", **flags | others | {"output_dir": tmp_path / "other", "peft_type": "lora"})
    assert process_state() == before
    with pytest.raises(InputError, match="does not exist"):
        run_recipe("sft", **flags | others | {"output_dir": tmp_path / "failed", "dataset_name": "absent.jsonl"})
    assert process_state() == before and mine.mixed_precision == "no"
    again = run_recipe("sft", **flags | {"output_dir": tmp_path / "again"})
    assert len({(run.output_dir / "model.safetensors").read_bytes() for run in (plain, again)}) == 1


@pytest.mark.parametrize("notebook", [False, True])
def test_a_notebook_gets_one_bar_and_a_log_none(flags, monkeypatch, notebook):
    class StockTable(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            pytest.fail("transformers' own display is drawn beside ours")

    for module in ("transformers.trainer", "chunk_trl.launch.run"):
        monkeypatch.setattr(f"{module}.DEFAULT_PROGRESS_CALLBACK", StockTable)
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})() if notebook else io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    run_recipe("sft", **flags)
    assert ("2/2" in stream.getvalue()) == notebook


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: run_recipe("sfft"), "The recipes are sft, d"),
        (lambda: run_recipe("sft", lerning_rate=1), "lerning_rate is not a setting. Did you mean learning_rate?"),
        (lambda: run_recipe("sft", max_steps=2.5), "max_steps must be a whole number, not '2.5'"),
        (lambda: run_recipe("sft", max_steps=[1]), "max_steps cannot be a list"),
        (lambda: run_recipe("sft", dtype=torch.int8), "dtype cannot be 'int8'"),
        (lambda: run_recipe("sft", dataset_name=ALPACA), "Dataset.from_list(rows)"),
        (lambda: run_recipe("sft", datasets=[{"paht": "a"}]), "Did you mean path?"),
        (lambda: run_recipe("sft", model_name_or_path="a/b", learning_rate=-1), "learning_rate must be above 0"),
        (lambda: inspect_data(task="glue"), "It takes sft, d"),
        (lambda: evaluate_model("a"), "dataset_name is missing"),
        (lambda: evaluate_model("a", dataset_name=TRAIN, max_row=1), "Did you mean max_rows?"),
        (lambda: evaluate_model("a", dataset_name=TRAIN, max_rows=0), "max_rows: it must be a whole number of 1"),
        (lambda: evaluate_model("a", dataset_name=TRAIN, skip_bad_rows="no"), "must be True or False"),
        (lambda: export_gguf("a", "a.bin"), "give one that ends in .gguf"),
    ],
)
def test_a_wrong_keyword_is_named(call, message):
    with pytest.raises(InputError) as error:
        call()
    assert message in str(error.value)

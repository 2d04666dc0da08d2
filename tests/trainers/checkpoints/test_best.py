"""`load_best_model_at_end` and `early_stopping_patience`, with no other flag beside them."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import TrainerCallback

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.artifacts.objections import objections, objections_to
from chunk_trl.errors import InputError
from tests.launch.runs import Job, chat, write_rows
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def job(tmp_path):
    """It first learns what its held-out rows share with the training rows, and then overfits."""
    job = Job(tmp_path)
    write_rows(tmp_path / "held_out.jsonl", [chat("9+9?", "It is big."), chat("8+8?", "It is many.")])
    return job


def checks(job):
    log = json.loads((job.out / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], entry["eval_loss"]) for entry in log if "eval_loss" in entry][1:-1]


@pytest.mark.parametrize(
    "flags",
    [
        "--chunk_num 2 --learning_rate 0.015",
        "--eval_steps 7 --save_strategy no --chunk_num 1 --chunk_weights disk",
        "--eval_strategy epoch",
    ],
)
def test_the_best_model_is_saved_whenever_the_checks_and_the_saves_are_due(job, capsys, flags):
    assert job.run(f"--max_steps 40 --learning_rate 0.03 --load_best_model_at_end {flags}") == 0
    step, loss = min(checks(job), key=lambda check: check[1])
    assert len(checks(job)) >= 5 and checks(job)[-1][0] == 40 > step
    assert (job.report["saved_step"], job.report["eval_loss_after"]) == (step, pytest.approx(loss, rel=1e-5))
    assert f"model of step {step}" in capsys.readouterr().out and not objections_to(job.out)
    assert {path.name for path in job.out.glob("checkpoint-*")} <= {f"checkpoint-{step}", "checkpoint-40"}


def test_patience_stops_the_run_after_so_many_checks_without_a_gain(job):
    assert job.run("--max_steps 100 --learning_rate 0.03 --early_stopping_patience 2") == 0
    best, *later = (step for step, _ in checks(job)[-3:])
    assert min(checks(job), key=lambda check: check[1])[0] == best == job.report["saved_step"]
    assert job.report["steps"] == later[-1] < 100


def test_a_run_that_diverged_after_its_best_step_is_judged_by_the_model_that_it_saved():
    report = {"verdict": "diverged", "steps": 9, "eval_loss_before": 2.0, "eval_loss_after": 1.0}
    assert objections(report | {"saved_step": 9}) and not objections(report | {"saved_step": 3})
    assert objections(report | {"saved_step": 3, "eval_loss_after": 1.99})


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--early_stopping_patience 0", "early_stopping_patience"),
        ("--early_stopping_patience 2 --eval_strategy no", "needs held-out checks"),
        ("--early_stopping_patience 2 --load_best_model_at_end false", "keeps the best model"),
    ],
)
def test_flags_that_contradict_it_are_named(job, capsys, flags, message):
    assert job.run(flags) == 2 and message in capsys.readouterr().err


def trainer_for(folder, held_out=("It is big.", "It is many."), **settings):
    usual = dict(max_steps=100, learning_rate=0.03, per_device_train_batch_size=2, chunk_num=2, use_cpu=True)
    return ChunkSFTTrainer(
        tiny_model(),
        ChunkSFTConfig(str(folder), early_stopping_patience=3, disable_tqdm=True, **usual | settings),
        train_dataset=Dataset.from_dict({"text": [f"It is {number}." for number in range(8)]}),
        eval_dataset=held_out and Dataset.from_dict({"text": list(held_out)}),
        processing_class=tiny_tokenizer(),
    )


def test_a_python_trainer_stops_early_too_and_counts_on_after_a_resume_in_a_moved_folder(tmp_path):
    whole = trainer_for(tmp_path / "whole")
    whole.train()
    best, last = whole.state.best_global_step, whole.state.global_step
    assert best < last < 100

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == last - 1

    broken = trainer_for(tmp_path / "broken")
    broken.add_callback(Stop)
    broken.train()
    resumed = trainer_for(shutil.move(tmp_path / "broken", tmp_path / "moved"))
    resumed.train(resume_from_checkpoint=True)
    assert (resumed.state.best_global_step, resumed.state.global_step) == (best, last)
    for name, weight in load_file(tmp_path / f"whole/checkpoint-{best}/model.safetensors").items():
        assert torch.equal(resumed.model.get_parameter(name), weight)


def test_a_best_score_on_other_held_out_rows_is_forgotten(tmp_path):
    first = trainer_for(tmp_path, held_out=["It is 1."], max_steps=9)
    first.train()
    second = trainer_for(tmp_path, max_steps=18)
    with pytest.warns(UserWarning, match="Compared with"):
        second.train(resume_from_checkpoint=True)
    assert second.state.best_global_step > 9 and second.state.best_metric > first.state.best_metric


def test_without_held_out_data_nothing_trains(tmp_path):
    with pytest.raises(InputError, match="go by held-out data"):
        trainer_for(tmp_path, held_out=None).train()

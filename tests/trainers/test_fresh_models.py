"""Trainers that are given `model_init`."""

import pytest
import torch
from datasets import Dataset

from chunk_trl import ChunkTrainer, ChunkTrainingArguments, check_model
from tests.tiny import tiny_model, tiny_tokenizer

IDS = [[3 + (row + at) % 7 for at in range(8)] for row in range(8)]
ROWS = Dataset.from_dict({"input_ids": IDS, "labels": IDS})


def new_model(seed=0):
    with torch.random.fork_rng():  # it seeds torch, and the order of the rows goes by that seed
        return tiny_model(seed=seed)


def trainer_for(folder, *, fresh, **settings):
    usual = dict(max_steps=6, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, save_steps=3)
    model = {"model_init": lambda: new_model()} if fresh else {"model": tiny_model()}
    args = ChunkTrainingArguments(str(folder), **usual | settings)
    return ChunkTrainer(args=args, train_dataset=ROWS, eval_dataset=ROWS, processing_class=tiny_tokenizer(), **model)


def test_each_trial_of_a_search_is_the_run_that_its_settings_give(tmp_path):
    optuna = pytest.importorskip("optuna")
    trials = [
        {"learning_rate": 1e-2, "chunk_num": 2, "chunk_assist_rank": 2},
        {"learning_rate": 1e-3, "chunk_num": 3, "chunk_assist_rank": "full"},
        {"learning_rate": 3e-2, "chunk_num": 1},
    ]
    losses = []

    def objective(metrics):
        losses.append(metrics["eval_loss"])
        return metrics["eval_loss"]

    trainer = trainer_for(tmp_path / "search", fresh=True)
    options = dict(n_trials=3, compute_objective=objective, sampler=optuna.samplers.RandomSampler(0))
    best = trainer.hyperparameter_search(lambda trial: trials[trial.number], backend="optuna", **options)
    for settings, loss in zip(trials, losses, strict=True):
        alone = trainer_for(tmp_path / "alone", fresh=False, **settings)
        alone.train()
        assert alone.evaluate()["eval_loss"] == loss
    assert best.objective == min(losses) and (tmp_path / "search/run-1/checkpoint-6/checkpoint.json").is_file()


def test_every_train_starts_from_a_new_model_and_can_resume(tmp_path):
    wanted = trainer_for(tmp_path / "alone", fresh=False, chunk_num=2)
    wanted.train()
    trainer = trainer_for(tmp_path / "fresh", fresh=True, chunk_num=2)
    for checkpoint in (None, None, str(tmp_path / "fresh/checkpoint-3")):
        trainer.train(checkpoint)
        assert all(map(torch.equal, trainer.model.parameters(), wanted.model.parameters()))
        trainer.save_model(str(tmp_path / "saved"))
        trainer.model = None  # as a search does between its trials


@pytest.mark.slow
def test_the_fingerprint_is_of_the_model_that_trained_last(tmp_path):
    seeds = iter(range(3))
    trainer = trainer_for(tmp_path, fresh=True, chunk_num=2, learning_rate=1e-3)
    trainer.model_init = lambda: new_model(seed=next(seeds))
    trainer.train()
    trainer.train()
    trainer.save_model()
    update = next(row for row in check_model(tmp_path, max_new_tokens=1).findings if row.name == "update")
    assert update.status == "pass" and float(update.detail.split()[0]) < 0.05  # two seeds lie further apart

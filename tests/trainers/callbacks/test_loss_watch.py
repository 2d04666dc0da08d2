import math

import pytest
from datasets import Dataset

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.errors import RunError
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = [{"input_ids": [3 + (i * j) % 50 for j in range(8)]} for i in range(16)]


def make_trainer(folder, rows=ROWS, spoil=None, **settings):
    """`spoil(step, loss)` replaces the loss of a step. Nothing is logged, and the NaN filter is on, as by default."""

    class Spoiled(ChunkSFTTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return spoil(self.state.global_step + 1, loss) if spoil else loss

    defaults = dict(max_steps=20, per_device_train_batch_size=2, learning_rate=1e-3, logging_steps=500, chunk_num=2)
    args = ChunkSFTConfig(folder, use_cpu=True, disable_tqdm=True, **{"save_strategy": "no", **defaults, **settings})
    return Spoiled(tiny_model(), args, train_dataset=Dataset.from_list(rows), processing_class=tiny_tokenizer())


@pytest.mark.parametrize("chunk_tuning", [True, False])
@pytest.mark.parametrize("bad, word", [(math.nan, "NaN"), (math.inf, "infinite")])
def test_a_loss_that_stays_bad_stops_the_run_between_logs(tmp_path, chunk_tuning, bad, word):
    trainer = make_trainer(
        tmp_path, spoil=lambda step, loss: loss + bad if step >= 4 else loss, chunk_tuning=chunk_tuning
    )
    with pytest.raises(RunError, match=f"{word} since step 4.*learning rate, 0.001, is too high: try 0.0001"):
        trainer.train()
    assert trainer.state.global_step == 6


def test_a_real_blow_up_is_caught(tmp_path):
    trainer = make_trainer(tmp_path, learning_rate=1e30, max_grad_norm=0, chunk_num=1)
    with pytest.raises(RunError, match=r"is too high.*Clipping is off"):
        trainer.train()
    assert trainer.state.global_step < 10


def test_a_loss_that_is_nan_before_any_update_does_not_blame_the_rate(tmp_path):
    with pytest.raises(RunError, match=r"since step 1.*learning rate is not the cause"):
        make_trainer(tmp_path, spoil=lambda step, loss: loss * math.nan, max_steps=2).train()


def test_a_passing_overflow_is_forgiven_but_not_checkpointed(tmp_path):
    def overflow(step, loss):
        return loss + math.inf if step in (2, 3) else loss

    trainer = make_trainer(tmp_path, spoil=overflow, max_steps=4, save_strategy="steps", save_steps=1)
    trainer.train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4"]


def test_a_last_update_that_ruins_the_weights_is_caught(tmp_path):
    def nan_gradient(step, loss):
        return loss + (loss - loss).sqrt() if step == 4 else loss

    trainer = make_trainer(tmp_path, spoil=nan_gradient, max_steps=4, chunk_assist_rank=16)
    with pytest.raises(RunError, match="ended at step 4 with NaN or infinite values in"):
        trainer.train()
    assert math.isfinite(trainer.loss_watch.curve[-1][1])


@pytest.mark.parametrize("steps, stopped", [(20, 4), (2, 2)])
def test_a_run_with_every_label_masked_stops(tmp_path, steps, stopped):
    rows = [{**row, "labels": [-100] * 8} for row in ROWS]
    trainer = make_trainer(tmp_path, rows, max_length=None, max_steps=steps, chunk_tuning=False)
    with pytest.raises(RunError, match=f"exactly 0 from the first step, so training stopped at step {stopped}"):
        trainer.train()


def test_a_loss_that_reaches_zero_later_is_no_fault(tmp_path):
    trainer = make_trainer(tmp_path, spoil=lambda step, loss: loss * (step < 2), max_steps=8, chunk_tuning=False)
    assert trainer.train().global_step == 8


def test_the_curve_equals_the_trainers_own_log_under_accumulation(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=4, gradient_accumulation_steps=3, logging_steps=1)
    trainer.train()
    logged = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    assert dict(trainer.loss_watch.curve) == pytest.approx(logged)

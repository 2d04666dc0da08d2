import copy

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedModel
from trl import KTOConfig, KTOTrainer

from chunk_trl import ChunkKTOConfig, ChunkKTOTrainer, CURLoRAConfig
from chunk_trl.errors import InputError
from tests.chunk_runs import assert_same_bits, weights_of
from tests.tiny import save_tiny, tiny_model
from tests.trainers.dpo import test_trainer as dpo
from tests.trainers.dpo.test_trainer import lora, losses, pairs, plain_margins

STOCK = (KTOTrainer, KTOConfig)


def judged(count=6, start=0):
    sides = (("chosen", True), ("rejected", False))
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": good}
        for row in pairs(count, start)
        for side, good in sides
    ]
    return Dataset.from_list(rows[:-1])


def make(model, folder, *, kind=(ChunkKTOTrainer, ChunkKTOConfig), parts=None, **settings):
    return dpo.make(model, folder, kind=kind, parts={"train_dataset": judged(), **(parts or {})}, **settings)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (
            judged,
            {"optim": "adamw_torch", "learning_rate": 1e-3, "activation_checkpointing": True, "undesirable_weight": 2},
        ),
        (pairs, {"gradient_accumulation_steps": 2, "max_length": 30, "pad_to_multiple_of": 8}),
        (judged, {"loss_type": "apo_zero_unpaired", "train_sampling_strategy": "random"}),
    ],
)
def test_one_chunk_gives_stock_ktos_weights_and_logs(rows, settings, tmp_path):
    start, settings = tiny_model("llama_tied"), {"optim": "sgd", "learning_rate": 0.1, **settings}
    parts = {"train_dataset": rows(), "ref_model": copy.deepcopy(start)}
    stock = make(copy.deepcopy(start), tmp_path, kind=STOCK, parts=parts, **settings)
    stock.train()
    ours = make(copy.deepcopy(start), tmp_path, parts={"train_dataset": rows()}, chunk_num=1, **settings)
    ours.train()
    wanted, before = weights_of(stock.model), weights_of(start)
    moved = max((wanted[name] - before[name]).abs().max() for name in wanted)
    assert moved > 1e-4
    torch.testing.assert_close(weights_of(ours.model), wanted, rtol=0, atol=moved * 5e-3)
    for mine, theirs in zip(ours.state.log_history[:4], stock.state.log_history, strict=False):
        assert {key: mine[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert "loss_type" in settings or any(entry.get("kl") for entry in ours.state.log_history)


def test_rows_of_another_layout_train_as_trls_own_do(tmp_path):
    own = make(tiny_model(), tmp_path)
    other = make(tiny_model(), tmp_path, parts={"train_dataset": judged().rename_column("label", "kto_tag")})
    columns = other.train_dataset.column_names
    assert "KL_completion_ids" in columns
    assert other.train_dataset.to_list() == own.train_dataset.select_columns(columns).to_list()


@pytest.mark.parametrize("adapter", [None, CURLoRAConfig(r=4, task_type="CAUSAL_LM")])
def test_no_second_model_is_built_and_the_loss_falls_from_a_half(adapter, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "model"))
    model.lm_head.weight.data.mul_(9)
    monkeypatch.setattr(PreTrainedModel, "__init__", lambda *_, **__: pytest.fail("a second model"))
    parts = {"peft_config": adapter, "eval_dataset": judged(3, start=50)}
    trainer = make(model, tmp_path / "run", parts=parts, **{} if adapter else {"chunk_num": 2})
    trainer.train()
    assert trainer.ref_model is None and losses(trainer)[0] == pytest.approx(0.5, abs=1e-5)
    assert trainer.evaluate()["eval_loss"] < 0.4999


@pytest.mark.parametrize("start", ["the checkpoint", "a stream", "an adapter"])
def test_a_resumed_run_equals_an_unbroken_one(start, tmp_path):
    def build(model, folder):
        parts = {"eval_dataset": judged(2, start=50), "peft_config": lora() if start == "an adapter" else None}
        parts["train_dataset"] = judged(3).to_iterable_dataset() if start == "a stream" else judged(3)
        settings = dict(chunk_num=2, chunk_update_interval=2, max_steps=8, save_strategy="steps", save_steps=5)
        return make(model, tmp_path / folder, parts=parts, **settings)

    (whole := build(tiny_model(), "whole")).train()
    checkpoint = str(tmp_path / "whole" / "checkpoint-5")
    model = AutoModelForCausalLM.from_pretrained(checkpoint) if start == "the checkpoint" else tiny_model()
    (resumed := build(model, "resumed")).train(resume_from_checkpoint=checkpoint)
    assert_same_bits(weights_of(resumed.model), weights_of(whole.model))
    assert resumed.evaluate()["eval_loss"] == whole.evaluate()["eval_loss"]


@pytest.mark.parametrize("chunk_tuning", [True, False])
def test_on_pairs_the_reward_figures_are_dpos(chunk_tuning, tmp_path):
    model, reference, rows = tiny_model(), tiny_model(seed=1), pairs(5, start=7)
    margins, parts = plain_margins(model, reference, rows), {"ref_model": reference, "eval_dataset": rows}
    metrics = make(model, tmp_path, parts=parts, per_device_eval_batch_size=4, chunk_tuning=chunk_tuning).evaluate()
    assert metrics["eval_reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert metrics["eval_reward_accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sync_ref_model": True}, "live second copy"),
        ({"loss_type": "sigmoid"}, "kto or apo_zero_unpaired"),
        ({"beta": 0}, "beta is 0"),
        ({"desirable_weight": -1}, "above 0"),
        ({"per_device_train_batch_size": 1}, "2 or more"),
        ({"train_sampling_strategy": "random"}, "shuffled once"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_pass(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ChunkKTOConfig(str(tmp_path), use_cpu=True, **settings)

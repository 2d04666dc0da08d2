"""The mixin in TRL's trainers that we have no recipe for."""

from dataclasses import dataclass

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback

from chunk_trl import ChunkArguments, ChunkUpdateMixin
from tests.chunk_runs import QUIET, weights_of
from tests.tiny import save_tiny, tiny_tokenizer

WORDS = ["ab", "cd", "ef", "gh"] * 4
PROMPTS = [{"prompt": word} for word in WORDS]
SAMPLING = dict(num_generations=8, per_device_train_batch_size=64, max_completion_length=2)
JOBS = {
    "GRPO": (PROMPTS, SAMPLING, "reward"),
    "RLOO": (PROMPTS, SAMPLING, "reward"),
    "KTO": (
        [{"prompt": w, "completion": ["no", "yes"][n % 2], "label": bool(n % 2)} for n, w in enumerate(WORDS)],
        {"per_device_train_batch_size": 4},
        "rewards/margins",
    ),
    "Reward": ([{"chosen": f"{word} yes", "rejected": f"{word} no"} for word in WORDS], {}, "margin"),
}


def low_ids(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


def build(name, base, folder, *, mixed=True, reward=low_ids, **settings):
    trainer, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    if mixed:
        trainer = type("Mixed", (ChunkUpdateMixin, trainer), {})
        config = dataclass(type("MixedConfig", (ChunkArguments, config), {}))
    rows, own, _ = JOBS[name]
    settings = {key: value for key, value in (QUIET | own | settings).items() if value is not None}
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1) if name == "Reward" else base
    parts = {"reward_funcs": reward} if rows is PROMPTS else {}
    args = config(str(folder), logging_steps=1, **settings)
    return trainer(model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tiny_tokenizer(), **parts)


@pytest.mark.parametrize("name", JOBS)
def test_one_chunk_equals_the_stock_trainer(base, tmp_path, name):
    results = []
    for settings in ({"chunk_num": 1}, {"mixed": False}):
        trainer = build(name, base, tmp_path, max_steps=5, adam_epsilon=1e-4, learning_rate=1e-3, **settings)
        start = weights_of(trainer.model)
        trainer.train()
        results.append(weights_of(trainer.model))
    torch.testing.assert_close(*results, atol=5e-6, rtol=0)
    assert max((results[0][key] - value).abs().max() for key, value in start.items()) > 1e-3


@pytest.mark.parametrize(("name", "rank"), [("GRPO", "full"), ("RLOO", "auto"), ("KTO", "full"), ("Reward", "auto")])
def test_several_chunks_improve_the_objective(base, tmp_path, name, rank):
    trainer = build(name, base, tmp_path, chunk_num=3, chunk_assist_rank=rank, max_steps=48, learning_rate=2e-2)
    trainer.train()
    scores = [entry[JOBS[name][2]] for entry in trainer.state.log_history[:-1]]
    assert sum(scores[-6:]) / 6 > sum(scores[:6]) / 6 + 0.1


@pytest.mark.parametrize("rank", [4, "full"])
def test_a_synced_reference_gets_the_current_weights_and_no_slots(base, tmp_path, rank):
    class Compare(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            torch.testing.assert_close(dict(model.named_parameters()), model.state_dict(), atol=0, rtol=0)

    syncing = dict(beta=0.1, sync_ref_model=True, ref_model_sync_steps=3, ref_model_mixup_alpha=1.0)
    trainer = build("GRPO", base, tmp_path, chunk_num=3, chunk_assist_rank=rank, max_steps=3, **syncing)
    trainer.add_callback(Compare())
    start = weights_of(trainer.model)
    trainer.train()
    torch.testing.assert_close(weights_of(trainer.ref_model), weights_of(trainer.model), atol=0, rtol=0)
    assert not torch.equal(start["lm_head.weight"], trainer.ref_model.lm_head.weight)


def test_rewards_that_are_all_alike_get_a_warning_and_do_not_stop_the_run(base, tmp_path):
    trainer = build("GRPO", base, tmp_path, reward=lambda prompts, **_: [0.0] * len(prompts), chunk_num=2, max_steps=5)
    with pytest.warns(UserWarning, match="No weight has changed.*same reward"):
        assert trainer.train().global_step == 5


@pytest.mark.parametrize(("name", "rate"), [("GRPO", 1e-6), ("RLOO", 1e-6), ("KTO", 1e-6), ("Reward", 1e-4)])
def test_a_trainer_that_we_do_not_know_keeps_its_own_rate(base, tmp_path, name, rate):
    assert build(name, base, tmp_path, chunk_num=2, learning_rate=None).args.learning_rate == rate

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from chunk_trl import ChunkSFTTrainer
from chunk_trl.planner.objective import PRETRAIN
from chunk_trl.trainers.rates import Work, default_learning_rate
from tests.chunk_runs import TOKENIZER, make_rows, make_trainer
from tests.tiny import tiny_model


def as_if_trained(scale):
    model = tiny_model(initializer_range=scale)
    torch.nn.init.uniform_(model.model.norm.weight)
    return model


@pytest.mark.parametrize(("scale", "rate"), [(0.02, 1e-5), (0.2, 1e-4)])
def test_the_default_rate_follows_the_weights_scale(scale, rate):
    assert default_learning_rate(as_if_trained(scale)) == pytest.approx(rate, rel=0.05)


def test_untrained_models_adapters_and_plain_chunks_get_higher_rates():
    assert default_learning_rate(tiny_model()) == pytest.approx(0.02 * 0.75 / 16**0.5, rel=0.05)
    assert default_learning_rate(get_peft_model(as_if_trained(0.02), LoraConfig())) == 2e-4
    assert default_learning_rate(as_if_trained(0.02), Work(chunk_num=4)) == pytest.approx(2e-5, rel=0.05)


def test_a_given_rate_is_used_as_given_and_a_derived_one_is_not_handed_on(tmp_path):
    trainer = make_trainer(tiny_model(), tmp_path, learning_rate=3e-4, chunk_num=2, max_steps=2, logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["learning_rate"] == 3e-4
    args = make_trainer(as_if_trained(0.02), tmp_path, learning_rate=None, per_device_train_batch_size=32).args
    assert args.learning_rate == pytest.approx(1e-5, rel=0.05)
    ChunkSFTTrainer(as_if_trained(0.2), args, train_dataset=Dataset.from_list(make_rows()), processing_class=TOKENIZER)
    assert args.learning_rate == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize(("rows_per_step", "rate"), [(5, 5e-5), (20, 1e-4), (80, 1e-4)])
def test_steps_with_few_supervised_tokens_get_a_lower_rate(tmp_path, rows_per_step, rate):
    rows = [{"input_ids": [5] * 40, "labels": [-100] * 30 + [5] * 10}] * 8
    batch = dict(per_device_train_batch_size=rows_per_step // 5, gradient_accumulation_steps=5)
    trainer = make_trainer(as_if_trained(0.2), tmp_path, rows=rows, learning_rate=None, **batch)
    assert trainer.args.learning_rate == pytest.approx(rate, rel=0.05)


def share(width, **work):
    """The default rate over the weights' size, at 500 tokens a step."""
    model = as_if_trained(0.1)
    model.config.hidden_size = width
    return default_learning_rate(model, Work(**{"chunk_num": 24, "supervised_tokens": 500} | work)) / 0.1


@pytest.mark.parametrize(("steps", "wanted"), [(4, 5e-4), (40, 1e-3), (400, 2e-3), (40_000, 2e-3)])
def test_the_rate_grows_with_the_runs_tokens_under_the_full_rank_assist(steps, wanted):
    assert share(800, assist="full", steps=steps) == pytest.approx(wanted, rel=0.07)


def test_a_long_run_gets_no_higher_rate_on_a_wide_model_or_with_resting_weights():
    assert share(4096, assist="full", steps=40_000) == pytest.approx(5e-4, rel=0.07)
    assert share(800, assist=16, steps=40_000) == pytest.approx(5e-4, rel=0.07)


def test_dense_training_needs_a_longer_run_for_a_higher_rate_and_raw_text_needs_none():
    assert share(800, chunk_num=1, steps=24) == pytest.approx(5e-4, rel=0.07)
    assert share(800, chunk_num=1, steps=400) == pytest.approx(2e-3, rel=0.07)
    assert share(800, assist="full", objective=PRETRAIN) == pytest.approx(2e-3, rel=0.07)

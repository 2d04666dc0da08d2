import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from chunk_trl import ChunkSFTTrainer
from chunk_trl.trainers.data_sample import DataSample
from chunk_trl.trainers.rates import Work, default_learning_rate
from tests.chunk_runs import TOKENIZER, make_rows, make_trainer
from tests.tiny import tiny_model

RESTING = {"learning_rate": None, "chunk_num": 2, "chunk_assist_rank": 4}


def as_if_trained(scale, **config):
    model = tiny_model(initializer_range=scale, **config)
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
    args = make_trainer(as_if_trained(0.02), tmp_path, **RESTING, per_device_train_batch_size=32).args
    assert args.learning_rate == pytest.approx(1e-5, rel=0.05)
    ChunkSFTTrainer(as_if_trained(0.2), args, train_dataset=Dataset.from_list(make_rows()), processing_class=TOKENIZER)
    assert args.learning_rate == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize(("rows_per_step", "rate"), [(5, 5e-5), (20, 1e-4), (80, 1e-4)])
def test_steps_with_few_supervised_tokens_get_a_lower_rate(tmp_path, rows_per_step, rate):
    rows = [{"input_ids": [5] * 40, "labels": [-100] * 30 + [5] * 10}] * 8
    batch = dict(per_device_train_batch_size=rows_per_step // 5, gradient_accumulation_steps=5)
    trainer = make_trainer(as_if_trained(0.2), tmp_path, rows=rows, **RESTING, **batch)
    assert trainer.args.learning_rate == pytest.approx(rate, rel=0.05)


def share(width, layers, surprise, **work):
    """The default rate over the weights' size, at 500 tokens a step."""
    model = as_if_trained(0.1)
    model.config.hidden_size, model.config.num_hidden_layers = width, layers
    work = {"chunk_num": 24, "assist": "full", "supervised_tokens": 500, "surprise": surprise} | work
    return default_learning_rate(model, Work(**work)) / 0.1


@pytest.mark.parametrize("method", [{}, {"chunk_num": 1, "assist": 0}])
@pytest.mark.parametrize(
    ("width", "layers", "surprise", "wanted"),
    [(484, 16, 3.0, 5e-3), (484, 16, 0.5, 1.25e-3), (121, 1, 0.5, 5e-3), (484, 16, None, 5e-4), (4096, 32, 0.3, 5e-4)],
)
def test_the_rate_grows_with_what_is_left_to_learn_and_falls_with_size(method, width, layers, surprise, wanted):
    assert share(width, layers, lambda: surprise, **method) == pytest.approx(wanted, rel=0.07)


@pytest.mark.parametrize(("tokens", "wanted"), [(2592, 7.5e-3), (8192, 1e-2), (10**6, 1e-2)])
def test_a_large_step_on_new_text_gets_up_to_twice_the_rate(tokens, wanted):
    assert share(484, 16, lambda: 1.0, supervised_tokens=tokens) == pytest.approx(wanted, rel=0.07)


def test_resting_weights_keep_the_low_rate_and_run_no_model():
    assert share(900, 25, lambda: 1 / 0, assist=16) == pytest.approx(5e-4, rel=0.07)


@pytest.mark.parametrize("streamed", [False, True])
def test_surprise_is_the_models_loss_over_the_entropy_of_the_supervised_tokens(tmp_path, streamed):
    ids = torch.tensor([[9, 9, 9, 3, 4, 3, 5], [9, 9, 9, 3, 3, 4, 5]])
    labels = ids.masked_fill(ids == 9, -100)
    model = as_if_trained(0.2, attention_dropout=0.5)
    wanted = model.eval()(input_ids=ids, labels=labels).loss.item() / (1.5 * math.log(2))
    rows = Dataset.from_dict({"input_ids": ids.tolist(), "labels": labels.tolist()})
    trainer = make_trainer(model.train(), tmp_path)
    trainer.train_dataset = rows.to_iterable_dataset() if streamed else rows
    assert DataSample(trainer).surprise() == pytest.approx(wanted, rel=1e-5)
    assert all(module.training for module in model.modules())


def test_a_trainer_gives_text_that_its_model_knows_a_lower_rate_than_new_text(tmp_path):
    known, new = (Dataset.from_dict({"input_ids": [list(range(start, start + 20))] * 8}) for start in (3, 30))
    model = as_if_trained(0.1)
    make_trainer(model, tmp_path, rows=known, learning_rate=2e-2, max_steps=60, chunk_num=1).train()
    settings = {"learning_rate": None, "chunk_num": 2, "chunk_assist_rank": "full"}
    rates = [make_trainer(model, tmp_path, rows=rows, **settings).args.learning_rate for rows in (known, new)]
    assert rates[1] > 10 * rates[0]

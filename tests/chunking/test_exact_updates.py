import copy
from functools import partial

import pytest
import torch
from trl import SFTConfig, SFTTrainer

from tests.chunk_runs import AfterStep, make_rows, make_trainer, reference_steps, weights_of
from tests.tiny import FAMILIES, tiny_model

SGD = dict(optim="sgd", learning_rate=0.5, max_grad_norm=0)


def assert_follows_reference(model, folder, make_optimizer, decays=lambda name: True, atol=2e-6, **settings):
    start, steps = copy.deepcopy(model), AfterStep()
    trainer = make_trainer(model, folder, parts={"callbacks": [steps]}, **settings)
    trainer.train()
    before = weights_of(start)
    turns = {name: torch.zeros(weight.shape, dtype=torch.int) for name, weight in start.named_parameters()}
    for after, (wanted, masks) in zip(steps.seen, reference_steps(start, trainer, make_optimizer, decays), strict=True):
        torch.testing.assert_close(after, wanted, atol=atol, rtol=1e-5)
        for name in turns:
            active = masks.get(name, torch.zeros_like(turns[name], dtype=torch.bool))
            assert not (after[name] != before[name])[~active].any()
            turns[name] += active
        assert any((after[name] != before[name]).any() for name in masks)
        before = after
    return turns, trainer


@pytest.mark.parametrize(("strategy", "checkpointing"), [("row", True), ("column", False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_update_equals_autograd_and_a_cycle_reaches_every_weight(tmp_path, family, strategy, checkpointing):
    turns, trainer = assert_follows_reference(
        tiny_model(family, max_position_embeddings=32),
        tmp_path,
        torch.optim.SGD,
        chunk_num=7,
        max_steps=7,
        chunk_strategy=strategy,
        activation_checkpointing=checkpointing,
        router_aux_loss_coef=0.0,
        **SGD,
    )
    assert all((count == 1).all() for count in turns.values())
    assert trainer.chunk_coverage == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_one_chunk_equals_the_stock_trainer(tmp_path, family):
    # A large epsilon, because Adam blows the rounding noise in a gradient that is truly zero up to a whole step.
    settings = dict(max_steps=4, weight_decay=0.1, warmup_steps=1, gradient_accumulation_steps=2, adam_epsilon=1e-4)
    ours, stock = tiny_model(family), tiny_model(family)
    make_trainer(ours, tmp_path, chunk_num=1, **settings).train()
    make_trainer(stock, tmp_path, kind=(SFTTrainer, SFTConfig), **settings).train()
    torch.testing.assert_close(weights_of(ours), weights_of(stock), atol=3e-6, rtol=1e-5)


@pytest.mark.parametrize("state", ["reset", "cpu"])
def test_adam_with_decay_clipping_and_accumulation_is_one_stock_optimizer_per_chunk(tmp_path, state):
    assert_follows_reference(
        tiny_model("qwen2", tie_word_embeddings=True),
        tmp_path,
        partial(torch.optim.AdamW, eps=1e-4),
        decays=lambda name: "norm" not in name and "bias" not in name,
        chunk_num=3,
        chunk_update_interval=2,
        chunk_state=state,
        max_steps=14,
        weight_decay=0.3,
        max_grad_norm=0.05,
        adam_epsilon=1e-4,
        gradient_accumulation_steps=2,
    )


@pytest.mark.parametrize("state", ["reset", "cpu"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.RMSprop, {"eps": 1e-2}), (torch.optim.Adagrad, {"eps": 1e-2})],
)
def test_other_optimizers_state_belongs_to_the_chunk(tmp_path, kind, options, state):
    model = tiny_model()
    start = copy.deepcopy(model)
    parts = {"optimizer_cls_and_kwargs": (kind, {"lr": 1e-2, **options})}
    trainer = make_trainer(model, tmp_path, parts=parts, chunk_num=3, chunk_state=state, max_steps=7)
    trainer.train()
    *_, (wanted, _) = reference_steps(start, trainer, partial(kind, **options))
    torch.testing.assert_close(weights_of(model), wanted, atol=2e-6, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*left untrained")
@pytest.mark.parametrize("strategy", ["row", "column"])
def test_chunks_shorter_than_a_line_are_exact(tmp_path, strategy):
    settings = dict(chunk_num=1300, chunk_update_interval=1, chunk_order="descending", max_steps=5)
    assert_follows_reference(tiny_model(), tmp_path, torch.optim.SGD, chunk_strategy=strategy, **settings, **SGD)


def test_a_weight_read_without_calling_its_layer_still_trains(tmp_path):
    class Direct(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
            self.convolution = torch.nn.Conv1d(16, 16, 1)

        def forward(self, x):
            x = self.called(x).relu_() + x @ self.called.weight + x @ self.read.weight.T + self.read.bias
            return self.convolution(x.transpose(1, 2)).transpose(1, 2)

    model = tiny_model()
    model.model.layers[1].mlp = Direct()
    assert_follows_reference(model, tmp_path, torch.optim.SGD, chunk_num=9, max_steps=9, **SGD)


def test_one_batch_of_eight_equals_four_of_two_with_very_unequal_answers(tmp_path):
    rows = make_rows(32)
    for row in rows[2:8] + rows[9:15]:
        row["labels"][:-1] = [-100] * (len(row["labels"]) - 1)
    results = []
    for batch in (8, 2):
        model = tiny_model()
        sizes = dict(per_device_train_batch_size=batch, gradient_accumulation_steps=8 // batch)
        make_trainer(model, tmp_path, rows=rows, chunk_num=2, max_steps=4, **sizes, **SGD).train()
        results.append(weights_of(model))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)

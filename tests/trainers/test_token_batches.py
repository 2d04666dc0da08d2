import itertools
import random

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer
from chunk_trl.chunking.partition import matrix_shape
from chunk_trl.trainers.token_batches import PASS_COST, cheapest_groups
from tests.chunk_runs import QUIET, TOKENIZER, assert_same_bits, make_rows, make_trainer, plain_loss, weights_of
from tests.tiny import FAMILIES, tiny_model

FULL = dict(chunk_assist_rank="full", chunk_num=3, max_steps=3, learning_rate=1e-3, logging_steps=1)


class At(TrainerCallback):
    def __init__(self, event, action):
        setattr(self, event, lambda *_, **__: action())


def shapes_of_passes(trainer):
    shapes = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    trainer.add_callback(At("on_train_begin", shapes.clear))
    return shapes


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def in_batches(rows, accumulation):
    return dict(per_device_train_batch_size=rows, gradient_accumulation_steps=accumulation)


def test_the_groups_are_the_cheapest_of_all_that_fit():
    draw = random.Random(0)
    for _ in range(100):
        sizes = sorted((draw.randint(1, 900) for _ in range(draw.randint(1, 7))), reverse=True)
        most = draw.randint(100, 3000)

        def cost(groups, sizes=sizes, most=most):
            tokens = [(len(sizes[group]), len(sizes[group]) * sizes[group][0]) for group in groups]
            fits = all(rows == 1 or each <= most for rows, each in tokens)
            return sum(PASS_COST + each for _, each in tokens) if fits else torch.inf

        cuts = (each for count in range(len(sizes)) for each in itertools.combinations(range(1, len(sizes)), count))
        every = ([slice(*ends) for ends in itertools.pairwise((0, *each, len(sizes)))] for each in cuts)
        found = cheapest_groups(sizes, most)
        assert [size for group in found for size in sizes[group]] == sizes
        assert cost(found) == min(map(cost, every))


def test_a_step_is_the_same_however_its_rows_are_split_into_micro_batches(tmp_path):
    models = [tiny_model() for _ in range(3)]
    for model, shape in zip(models, [(8, 1), (2, 4), (1, 8)], strict=True):
        make_trainer(model, tmp_path, **FULL | in_batches(*shape)).train()
    assert_same_bits(weights_of(models[1]), weights_of(models[0]))
    assert_same_bits(weights_of(models[2]), weights_of(models[0]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", ["auto", 40])
def test_joined_or_split_the_loss_and_the_gradient_are_those_of_the_rows_alone(tmp_path, family, tokens):
    model, rows = tiny_model(family), make_rows(8)
    (loss := plain_loss(plain := tiny_model(family), rows)).backward()
    settings = dict(
        chunk_batch_tokens=tokens, router_aux_loss_coef=0.0, max_steps=1, max_grad_norm=0, learning_rate=1e-8
    )
    trainer = make_trainer(model, tmp_path, rows=rows, **FULL | in_batches(4, 2) | settings)
    shapes, gradients = shapes_of_passes(trainer), {}
    keep = lambda: gradients.update({p.piece: p.gradient.clone() for p in trainer._engine._chunk_slices})  # noqa: E731
    trainer.add_callback(At("on_pre_optimizer_step", keep))
    trainer.train()

    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-4)
    for piece, found in gradients.items():
        wanted = plain.get_parameter(piece.name).grad
        torch.testing.assert_close(found, wanted.view(matrix_shape(wanted.shape))[piece.index], atol=1e-6, rtol=1e-4)
    assert gradients
    assert len(shapes) == 1 if tokens == "auto" else max(shape.numel() for shape in shapes) <= tokens


def test_short_rows_share_a_row_so_that_little_is_padding(tmp_path):
    rows = [{"input_ids": list(range(3, 3 + length))} for length in (64, 30, 30, 20, 20, 8, 8)]
    trainer = make_trainer(tiny_model(), tmp_path, rows=rows, **FULL | in_batches(1, 7) | dict(max_steps=1))
    shapes = shapes_of_passes(trainer)
    trainer.train()
    assert shapes == [(3, 64)]


@pytest.mark.parametrize("tokens", ["auto", 50])
def test_pairs_keep_their_weights_in_the_loss_when_the_last_micro_batch_is_short(tmp_path, tokens):
    answers = make_rows(14)
    pairs = [
        {"prompt_ids": [5, 6, 7], "chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]}
        for chosen, rejected in zip(answers[::2], answers[1::2], strict=True)
    ]

    def run(tokens):
        settings = QUIET | FULL | in_batches(3, 3) | dict(chunk_batch_tokens=tokens, learning_rate=1e-8)
        args, data = ChunkDPOConfig(str(tmp_path), **settings), Dataset.from_list(pairs)
        trainer = ChunkDPOTrainer(
            tiny_model(), tiny_model(seed=1), args, train_dataset=data, processing_class=TOKENIZER
        )
        trainer.train()
        return logged(trainer, "loss") + logged(trainer, "grad_norm")

    assert run(tokens) == pytest.approx(run(0), rel=1e-4)

import copy
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import Trainer, TrainerCallback
from trl import SFTTrainer

from chunk_trl import ChunkSFTConfig, ChunkUpdateMixin
from chunk_trl.chunking import rounding
from chunk_trl.chunking.assist import full_rank
from chunk_trl.chunking.assist.whitening import TRACKED_SIZE, Whiteners
from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.partition import matrix_shape
from tests.chunk_runs import AfterStep, assert_same_bits, chunk_masks, make_rows, make_trainer, plain_loss, weights_of
from tests.tiny import FAMILIES, tiny_model

FULL = dict(chunk_assist_rank="full", chunk_num=5, max_steps=7, learning_rate=1e-3, adam_epsilon=1e-4)
WIDE = dict(hidden_size=48, intermediate_size=64, num_hidden_layers=2)  # wider than the probes are many


class StatedStep:
    """The step as docs/chunks.md states it, in float64, with whole projection matrices."""

    def __init__(self, whitener):
        self.bases = [side.basis.double() for side in (whitener.inputs, whitener.outputs)]  # a random start
        self.means, self.seen = defaultdict(float), 0

    def __call__(self, g, probes, passes):
        """The direction, and the gradient's share of a usual step's square."""
        self.seen, self.passes, g, v = self.seen + 1, passes, g.double(), self.bases[0]
        measure = torch.cat([v, probes.double() @ (torch.eye(g.shape[1]) - v.T @ v)]).T
        square = (g @ measure).square().sum()
        clipped = min(square, 4 * self.means["gradient"]) if self.seen > 1 else square
        share = clipped / self._mean("gradient", clipped * passes, 0.2)
        g = g * (share / square).sqrt()
        rows = self._mean("rows", (g @ measure).square().sum(1), 0.02)
        g = g / (rows / rows.mean() + 1e-3).sqrt()[:, None]
        summary = g @ measure
        if count := len(v):
            factors = self._follow(0, g.T @ g, summary[:, :count].square().sum(0), summary[:, count:].square().sum())
            g, summary[:, :count] = g - g @ v.T @ torch.diag(1 - factors) @ v, summary[:, :count] * factors
            along = ((u := self.bases[1]) @ summary).square().sum(1)
            factors = self._follow(1, summary @ summary.T, along, summary.square().sum() - along.sum())
            shrink = torch.eye(len(g)) - u.T @ torch.diag(1 - factors) @ u
            g, summary = shrink @ g, shrink @ summary
        square = summary.square().sum()
        moving = (rows / (rows + 1e-3 * rows.mean())).sum() * g.shape[1]
        return g * (moving / max(square, self._mean("step", square * passes, 0.2))).sqrt(), share

    def end_pass(self):
        for side in [0, 0, 1, 1]:
            rows = self.bases[side] / self.bases[side].norm(dim=1, keepdim=True)
            self.bases[side] = torch.linalg.cholesky(rows @ rows.T + 1e-4 * torch.eye(len(rows))).inverse() @ rows

    def _weight(self, memory):
        return max(1 / self.seen, memory / self.passes)

    def _mean(self, name, value, memory):
        self.means[name] = self.means[name] + self._weight(memory) * (value - self.means[name])
        return self.means[name]

    def _follow(self, side, gram, along, rest):
        basis = self.bases[side]
        usual, others = self._mean((side, 0), along, 0.1), self._mean((side, 1), rest.clamp(min=0), 0.1)
        self.bases[side] = basis + self._weight(0.1) * (basis @ gram - along[:, None] * basis) / usual[:, None]
        wanted = TRACKED_SIZE * others / (basis.shape[1] - len(basis))
        return (wanted / torch.maximum(usual, along / self.passes)).clamp(max=1).sqrt()


class Reference(TrainerCallback):
    """Takes each step with plain autograd, from the weights that the engine starts it with, and compares."""

    def __init__(self, model):
        self.plain, self.states, self.stepped = copy.deepcopy(model), {}, set()

    def on_step_begin(self, args, state, control, model, **_):
        plain, plan, step = self.plain, self.trainer.chunk_plan, state.global_step
        plain.load_state_dict(model.state_dict())
        named, order = dict(plain.named_parameters()), forward_order(plain)
        masks = chunk_masks(plain, plan.chunk_num, plan.strategy)[plan.chunk_at(step)]
        height = (plan.chunk_at(step) + 0.5) / plan.chunk_num
        uncrossed = min(plan.chunk_at(step) / plan.chunk_num, {0.5: 1, 2 / 3: height**2, 1: 0}[plan.chunk_depth])
        ends = torch.tensor([named[name].numel() for name in order]).cumsum(0)
        reached = order[min(order.index(next(iter(masks))), int((ends <= uncrossed * ends[-1]).sum())) :]
        output = next(name for name in order if named[name] is plain.get_output_embeddings().weight)
        rate, passes = args.learning_rate * (1 - step / plan.steps), args.gradient_accumulation_steps
        rows = make_rows()[2 * passes * step : 2 * passes * (step + 1)]
        active = {name: named[name].data[mask].requires_grad_() for name, mask in masks.items()}
        for part in active.values():
            part.grad = torch.zeros_like(part)
        count = lambda rows: sum(len(row["labels"]) - 3 for row in rows)  # noqa: E731
        batches, square = [rows] if plan.batch_tokens else [rows[at : at + 2] for at in range(0, len(rows), 2)], 0
        for number, batch in enumerate(batches):
            self.draw, self.passes, self.shares = step * len(batches) + number, len(batches), []
            plain.zero_grad()
            embedding = plain.get_input_embeddings()
            cut = embedding.weight is named[output] and output not in reached
            with embedding.register_forward_hook(lambda _, __, out, cut=cut: out.detach() if cut else out):
                (plain_loss(plain, batch) * count(batch) / count(rows)).backward()
            for name, part in active.items():
                part.grad += named[name].grad[masks[name]]
            for name in {*reached, output}:
                gain = full_rank.HEAD_GAIN if name == output else 1
                self._step(name, named[name], gain * rate, rate * self._decay(args, name) / self.passes)
            for stated in self.states.values():
                stated.end_pass()
            square += sum(self.shares) / len(self.shares)
        torch.nn.utils.clip_grad_norm_(active.values(), args.max_grad_norm)
        groups = [{"params": [part], "weight_decay": self._decay(args, name)} for name, part in active.items()]
        torch.optim.AdamW(groups, lr=rate * min(1, float(square) ** 0.5), eps=args.adam_epsilon).step()
        for name, part in active.items():
            named[name].data[masks[name]] = part.data

    def _decay(self, args, name):
        return args.weight_decay * (name in Trainer.get_decay_parameter_names(None, self.plain))

    def _step(self, name, weight, rate, decay):
        self.stepped.add(name)
        turned = type(self.plain.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D" and weight.ndim == 2
        assist = self.trainer._engine.full_assist
        for number, block in enumerate(assist._blocks[name]):
            rows = slice(block.rows.start, block.rows.stop)
            values, gradient = (each.view(matrix_shape(weight.shape))[rows] for each in (weight.data, weight.grad))
            values, gradient = (values.T, gradient.T) if turned else (values, gradient)
            stated = self.states.setdefault((name, number), StatedStep(block.whitener))
            probes = assist.whiteners.probes(gradient.shape[1], self.draw)
            direction, share = stated(gradient, probes, self.passes) if gradient.any() else (0, 0)
            values.mul_(1 - decay).sub_(rate * direction)
            self.shares.append(share)

    def on_step_end(self, args, state, control, model, **_):
        # A key's bias has no gradient in theory, and the step blows its rounding noise up, as Adam would.
        noisy = ("k_proj.bias", "c_attn.bias", "query_key_value.bias")
        found, wanted = ({n: w for n, w in weights_of(m).items() if not n.endswith(noisy)} for m in (model, self.plain))
        torch.testing.assert_close(found, wanted, atol=4e-5, rtol=0)  # a hundredth of the head's step


def assert_follows_reference(model, folder, **settings):
    reference = Reference(model)
    settings = {**FULL, "router_aux_loss_coef": 0.0, **settings}
    reference.trainer = make_trainer(model, folder, parts={"callbacks": [reference]}, **settings)
    reference.trainer.train()
    assert len(reference.stepped) >= len(list(model.parameters())) - 2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_equals_plain_autograd_and_the_stated_formula(tmp_path, family):
    assert_follows_reference(tiny_model(family, max_position_embeddings=32), tmp_path, activation_checkpointing=True)


@pytest.mark.parametrize("family", ["llama_tied", "gemma2", "gpt2"])
def test_so_it_does_in_blocks_with_recomputed_logits_accumulation_and_decay(tmp_path, monkeypatch, family):
    monkeypatch.setattr(full_rank, "BLOCK", 1400)
    monkeypatch.setattr(head, "CPU_TILING", replace(head.CPU_TILING, kept=0))
    settings = dict(gradient_accumulation_steps=2, chunk_batch_tokens=0, weight_decay=0.5, chunk_strategy="column")
    assert_follows_reference(tiny_model(family, max_position_embeddings=32), tmp_path, **settings)


@pytest.mark.parametrize("depth", [0.5, 1])
def test_so_it_does_at_other_depths_with_probes_and_joined_micro_batches(tmp_path, depth):
    assert_follows_reference(tiny_model(**WIDE), tmp_path, chunk_depth=depth, gradient_accumulation_steps=3)


@pytest.mark.parametrize("rows_at_once", [1, 4])
def test_rows_that_are_learned_move_the_weights_far_less_than_new_ones(tmp_path, rows_at_once):
    model, (known, new) = tiny_model(**WIDE), (make_rows(4, seed) for seed in (1, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    while (loss := plain_loss(model, known)) > 0.01:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    steps, rows = AfterStep(), [*make_rows(20, seed=3), *known, *new]
    shape = dict(per_device_train_batch_size=rows_at_once, gradient_accumulation_steps=4 // rows_at_once)
    settings = (
        FULL | shape | dict(chunk_batch_tokens=0, chunk_depth=1, learning_rate=1e-5, lr_scheduler_type="constant")
    )
    make_trainer(model, tmp_path, rows=rows, parts={"callbacks": [steps]}, **settings | dict(adam_epsilon=1e-8)).train()
    by_known, by_new = (
        sum((after[name] - before[name]).square().sum() for name in after).sqrt()
        for before, after in (steps.seen[4:6], steps.seen[5:7])
    )
    assert by_known < by_new / 20


def test_only_one_gradient_is_alive_at_a_time_and_backward_stops_at_the_chunk(tmp_path, monkeypatch):
    model, alive, deepest = tiny_model("llama_tied"), [], []
    weights, add = list(model.parameters()), full_rank.add_update
    monkeypatch.setattr(
        full_rank, "add_update", lambda *args: alive.append(sum(w.grad is not None for w in weights)) or add(*args)
    )
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: deepest.append(inputs[0].requires_grad))
    make_trainer(model, tmp_path, **FULL | dict(chunk_order="descending", chunk_depth=0.5, max_steps=5)).train()
    assert alive and not any(alive)
    assert deepest[-5:] == [False, False, True, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spoil", [lambda loss: loss + math.inf, lambda loss: loss * math.nan])
def test_a_step_whose_loss_is_not_finite_leaves_the_weights_and_the_state_as_they_were(tmp_path, spoil, dtype):
    class Spoiled(SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return spoil(loss) if self.state.global_step == 2 else loss

    class Mixed(ChunkUpdateMixin, Spoiled):
        pass

    model, steps = tiny_model("llama_tied").to(dtype), AfterStep()
    trainer = make_trainer(model, tmp_path, parts={"callbacks": [steps]}, kind=(Mixed, ChunkSFTConfig), **FULL)
    trainer.train()
    assert_same_bits(steps.seen[2], steps.seen[1])
    moved = [name for name, value in steps.seen[-1].items() if not torch.equal(value, steps.seen[2][name])]
    assert len(moved) > 20 and all(value.isfinite().all() for value in steps.seen[-1].values())


@pytest.mark.parametrize(("dtype", "state"), [(torch.float32, "reset"), (torch.bfloat16, "cpu")])
def test_a_resume_is_bit_exact(tmp_path, dtype, state):
    settings = FULL | dict(chunk_update_interval=2, max_steps=12, chunk_state=state, gradient_accumulation_steps=2)
    unbroken, resumed = (tiny_model("llama_tied").to(dtype) for _ in range(2))
    make_trainer(unbroken, tmp_path / "a", save_strategy="steps", save_steps=7, **settings).train()
    make_trainer(resumed, tmp_path / "b", **settings).train(str(tmp_path / "a" / "checkpoint-7"))
    assert_same_bits(weights_of(resumed), weights_of(unbroken))


def directions(gradients, loss_scales=None, passes=1):
    whiteners, found = Whiteners([gradients[0].shape], torch.device("cpu"), 0), []
    for draw, (gradient, scale) in enumerate(zip(gradients, loss_scales or [1] * len(gradients), strict=True)):
        gradient, probes = gradient * scale, whiteners.probes(gradient.shape[1], draw)
        found.append((whiteners.each[0].whiten(gradient, probes, passes, scale)[0] * gradient).nan_to_num())
        whiteners.orthonormalize()
    return torch.stack(found)


def test_the_step_does_not_depend_on_the_loss_scale():
    gradients = torch.randn(3, 24, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(directions(gradients, [2.0**16, 2.0**-20, 8]), directions(gradients))


@pytest.mark.parametrize("passes", [1, 8])
def test_a_spike_moves_no_further_than_a_usual_step_and_the_next_steps_keep_their_size(passes):
    gradients = torch.randn(40 * passes, 64, 96, generator=torch.Generator().manual_seed(0))
    gradients[-2 * passes] *= 1e6
    sizes = directions(gradients, passes=passes).square().mean((1, 2)).sqrt()
    assert sizes[-3 * passes : -2 * passes].square().sum().item() == pytest.approx(1, abs=0.2)
    assert sizes.max() < 1.1
    assert sizes[-passes:].square().sum() > 0.5


def test_the_rows_in_use_move_as_far_in_a_large_vocabulary_as_in_a_small_one():
    gradients = torch.randn(10, 64, 48, generator=torch.Generator().manual_seed(0))
    sizes = directions(torch.nn.functional.pad(gradients, (0, 0, 0, 6400)))[-1].square().mean(1).sqrt()
    assert sizes[:64].mean().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("value", [0, math.inf, math.nan])
def test_a_gradient_that_is_empty_or_not_finite_leaves_the_later_steps_as_they_were(value):
    gradients = list(torch.randn(6, 24, 16, generator=torch.Generator().manual_seed(0)))
    found = directions([*gradients[:3], torch.full((24, 16), float(value)), *gradients[3:]])
    assert not found[3].any()
    torch.testing.assert_close(found[4:], directions(gradients)[3:], atol=1e-3, rtol=0)


def test_rounding_to_bf16_picks_a_neighbour_and_keeps_a_small_update_on_average():
    weights, generator = torch.ones(2000, 500, dtype=torch.bfloat16), torch.Generator().manual_seed(0)
    noise = torch.randint(2**16, (2500,), generator=generator, dtype=torch.int32)
    rounding.add_rounded(weights, torch.ones(2000, 500), torch.full((2000, 1), 2**-7 / 10), 1.0, noise)
    assert weights.unique().tolist() == [1, 1 + 2**-7]
    assert weights.double().mean() - 1 == pytest.approx(2**-7 / 10, rel=0.01)


def test_it_learns_faster_than_the_low_rank_assist_in_either_precision(tmp_path):
    def final_loss(rank, dtype):
        model, rows = tiny_model().to(dtype), make_rows(2)
        make_trainer(model, tmp_path, rows=rows, **FULL | dict(chunk_assist_rank=rank, max_steps=15)).train()
        return plain_loss(model.float(), rows).item()

    full = partial(final_loss, "full")
    assert full(torch.bfloat16) == pytest.approx(full(torch.float32), abs=0.03)
    assert full(torch.float32) < final_loss(4, torch.float32) - 0.1

import copy
import math
from functools import partial

import pytest
import torch
from transformers import Trainer, TrainerCallback
from trl import SFTTrainer

from chunk_trl import ChunkSFTConfig, ChunkUpdateMixin
from chunk_trl.chunking.assist import factored, full_rank
from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.partition import matrix_shape
from tests.chunk_runs import AfterStep, assert_same_bits, chunk_masks, make_rows, make_trainer, plain_loss, weights_of
from tests.tiny import FAMILIES, tiny_model

FULL = dict(chunk_assist_rank="full", chunk_num=5, max_steps=7, learning_rate=1e-3, adam_epsilon=1e-4)


def reference_update(gradient, state):
    """The step as docs/chunks.md states it, in float64, on whole matrices."""
    g = gradient.double() / gradient.double().norm()
    state["columns"] = 0.99 * state.get("columns", 0) + 0.01 * g.square().sum(0)
    g = g / (state["columns"] + 1e-30).sqrt()
    state["rows"] = 0.99 * state.get("rows", 0) + 0.01 * g.square().sum(1) / g.square().sum()
    g = g / (state["rows"][:, None] + 1e-30).sqrt()
    g = g / g.norm()
    if count := len(state["sketch"]):
        rows = state["sketch"] / state["sketch"].norm(dim=1, keepdim=True)
        basis = torch.linalg.cholesky(rows @ rows.T + 1e-4 * torch.eye(count)).inverse() @ rows
        state["sketch"] = 0.8 * state["sketch"] + 0.2 * basis @ g.T @ g
        shares = (g @ basis.T).square().sum(0)
        rest = (1 - shares.sum()).clamp(min=1e-4)
        left = (rest / (g.shape[1] - count) / shares).clamp(max=1)
        g = (g - g @ basis.T @ torch.diag(1 - left.sqrt()) @ basis) / (rest + shares @ left).sqrt()
    return g * g.numel() ** 0.5


class Reference(TrainerCallback):
    """Takes each step with plain autograd, from the weights that the engine starts it with, and compares."""

    def __init__(self, model):
        self.plain, self.states, self.stepped = copy.deepcopy(model), {}, set()

    def on_step_begin(self, args, state, control, model, **_):
        plain, plan, step = self.plain, self.trainer.chunk_plan, state.global_step
        plain.load_state_dict(model.state_dict())
        named, order = dict(plain.named_parameters()), forward_order(plain)
        masks = chunk_masks(plain, plan.chunk_num, plan.strategy)[plan.chunk_at(step)]
        reached = order[order.index(next(iter(masks))) :]
        output = next(name for name in order if named[name] is plain.get_output_embeddings().weight)
        rate, passes = args.learning_rate * (1 - step / plan.steps), args.gradient_accumulation_steps
        rows = make_rows()[2 * passes * step : 2 * passes * (step + 1)]
        active = {name: named[name].data[mask].requires_grad_() for name, mask in masks.items()}
        for part in active.values():
            part.grad = torch.zeros_like(part)
        count = lambda rows: sum(len(row["labels"]) - 3 for row in rows)  # noqa: E731
        for batch in (rows[first : first + 2] for first in range(0, len(rows), 2)):
            plain.zero_grad()
            embedding = plain.get_input_embeddings()
            cut = embedding.weight is named[output] and output not in reached
            with embedding.register_forward_hook(lambda _, __, out, cut=cut: out.detach() if cut else out):
                (plain_loss(plain, batch) * count(batch) / count(rows)).backward()
            for name, part in active.items():
                part.grad += named[name].grad[masks[name]]
            for name in {*reached, output} - {name for name, mask in masks.items() if mask.all()}:
                gain = full_rank.HEAD_GAIN if name == output else 1
                self._step(name, named[name], gain * rate / math.sqrt(passes), rate * self._decay(args, name) / passes)
        torch.nn.utils.clip_grad_norm_(active.values(), args.max_grad_norm)
        groups = [{"params": [part], "weight_decay": self._decay(args, name)} for name, part in active.items()]
        torch.optim.AdamW(groups, lr=rate, eps=args.adam_epsilon).step()
        for name, part in active.items():
            named[name].data[masks[name]] = part.data

    def _decay(self, args, name):
        return args.weight_decay * (name in Trainer.get_decay_parameter_names(None, self.plain))

    def _step(self, name, weight, rate, decay):
        self.stepped.add(name)
        turned = type(self.plain.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D" and weight.ndim == 2
        for number, block in enumerate(self.trainer._engine.full_assist._blocks[name]):
            rows = slice(block.rows.start, block.rows.stop)
            values, gradient = (each.view(matrix_shape(weight.shape))[rows] for each in (weight.data, weight.grad))
            values, gradient = (values.T, gradient.T) if turned else (values, gradient)
            state = self.states.setdefault((name, number), {"sketch": block.state.sketch.double()})  # a random start
            values.mul_(1 - decay)
            if gradient.any():
                values.sub_(rate * reference_update(gradient, state))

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
    monkeypatch.setattr(full_rank, "BLOCK", 1000)
    monkeypatch.setattr(head, "KEPT_LOGITS", 0)
    settings = dict(gradient_accumulation_steps=2, weight_decay=0.5, chunk_strategy="column")
    assert_follows_reference(tiny_model(family, max_position_embeddings=32), tmp_path, **settings)


def test_only_one_gradient_is_alive_at_a_time_and_backward_stops_at_the_chunk(tmp_path, monkeypatch):
    model, alive, deepest = tiny_model("llama_tied"), [], []
    weights, take_step = list(model.parameters()), full_rank.take_step
    monkeypatch.setattr(
        full_rank, "take_step", lambda *args: alive.append(sum(w.grad is not None for w in weights)) or take_step(*args)
    )
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: deepest.append(inputs[0].requires_grad))
    make_trainer(model, tmp_path, **FULL | dict(chunk_order="descending", max_steps=5)).train()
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


def test_the_step_does_not_depend_on_the_loss_scale():
    torch.manual_seed(0)
    gradients, results = torch.randn(3, 24, 16), []
    for scale in (2.0**-20, 2.0**16):
        weights, states = torch.zeros(24, 16), factored.FactoredStates([(24, 16)], torch.device("cpu"), 0)
        for gradient in gradients:
            factored.take_step(weights, gradient * scale, states.each[0], 0.1, 0.0, torch.Generator())
            states.refresh_bases()
        results.append(weights)
    torch.testing.assert_close(*results)


def test_rounding_to_bf16_picks_a_neighbour_and_keeps_a_small_update_on_average():
    weights, generator = torch.ones(2000, 500, dtype=torch.bfloat16), torch.Generator().manual_seed(0)
    noise = torch.randint(2**16, (2500,), generator=generator, dtype=torch.int32)
    factored.add_rounded(weights, torch.ones(2000, 500), torch.full((2000, 1), 2**-7 / 10), 1.0, noise)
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

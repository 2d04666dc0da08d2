import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import TrainerCallback

from tests.chunk_runs import AfterStep, assert_same_bits, chunk_masks, make_trainer, weights_of
from tests.tiny import tiny_model


class DuringSteps(TrainerCallback):
    """Runs each step's forward and backward pass inside a fresh context from `make`."""

    def __init__(self, make):
        self.make, self.contexts = make, []

    def on_step_begin(self, *_, **__):
        self.contexts.append(self.make())
        self.contexts[-1].__enter__()

    def on_pre_optimizer_step(self, *_, **__):
        self.contexts[-1].__exit__(None, None, None)


class NewShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.shapes.add(tuple(sorted(result.shape)))
        return result


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_layers_below_the_chunk_run_once_and_save_nothing(tmp_path, checkpointing, rank):
    model, events = tiny_model(num_hidden_layers=6), []
    lowest = [
        min((int(name.split(".")[2]) if "layers" in name else -1 if "embed" in name else 6) for name in masks)
        for masks in chunk_masks(model, 8)
    ]
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, number=number: events.append(("enter", number)))
        layer.input_layernorm.register_forward_pre_hook(lambda *_, number=number: events.append(("run", number)))

    def saving():
        events.clear()
        return torch.autograd.graph.saved_tensors_hooks(lambda value: events.append("save") or value, lambda v: v)

    steps = AfterStep(lambda _: list(events))
    settings = dict(chunk_num=8, max_steps=8, chunk_order="ascending", chunk_assist_rank=rank)
    parts = {"callbacks": [DuringSteps(saving), steps]}
    make_trainer(model, tmp_path, parts=parts, activation_checkpointing=checkpointing, **settings).train()
    assert {-1, 6} < set(lowest)
    for bottom, seen in zip(lowest, steps.seen, strict=True):
        runs = [seen.count(("run", number)) for number in range(6)]
        assert runs == [2 if checkpointing and number >= bottom else 1 for number in range(6)]
        if bottom > 0:
            assert seen.index("save") > seen.index(("enter", min(bottom, 5)))


@pytest.mark.parametrize("family", ["llama", "llama_tied", "gemma2", "gpt2", "opt"])
def test_no_step_builds_a_tensor_of_the_embeddings_size(tmp_path, family):
    watch = DuringSteps(NewShapes)
    model = tiny_model(family, max_position_embeddings=32)
    make_trainer(model, tmp_path, parts={"callbacks": [watch]}, chunk_num=6, max_steps=6).train()
    assert len(watch.contexts) == 6
    assert all((16, 259) not in step.shapes for step in watch.contexts)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sliver_of_a_linear_layer_costs_a_sliver_of_its_gradient(tmp_path, family):
    model = tiny_model(family).requires_grad_(False)
    weight = [weight for name, weight in model.named_parameters() if "mlp" in name and weight.ndim == 2][-1]
    weight.requires_grad_()
    watch = DuringSteps(NewShapes)
    make_trainer(model, tmp_path, parts={"callbacks": [watch]}, chunk_num=8, max_steps=8, max_length=5).train()
    assert all(tuple(sorted(weight.shape)) not in step.shapes for step in watch.contexts)


def test_higher_chunks_cost_fewer_operations(tmp_path):
    watch = DuringSteps(lambda: FlopCounterMode(display=False))
    settings = dict(chunk_num=4, max_steps=4, chunk_order="ascending", max_length=6)
    make_trainer(tiny_model(num_hidden_layers=24), tmp_path, parts={"callbacks": [watch]}, **settings).train()
    flops = [step.get_total_flops() for step in watch.contexts]
    assert flops == sorted(flops, reverse=True)
    assert flops[-1] < 0.7 * flops[0]


@pytest.mark.parametrize("how", ["arguments", "model"])
def test_reentrant_checkpointing_gives_the_same_weights_and_is_left_as_it_was(tmp_path, how):
    plain, model, reentrant = tiny_model(), tiny_model(), {"use_reentrant": True}
    make_trainer(plain, tmp_path, chunk_num=5, max_steps=5).train()
    settings = dict(activation_checkpointing=True, activation_checkpointing_kwargs=reentrant)
    if how == "model":
        model.activation_checkpointing_enable(reentrant)
        settings = {}
    make_trainer(model, tmp_path, chunk_num=5, max_steps=5, **settings).train()
    assert_same_bits(weights_of(model), weights_of(plain))
    assert all(layer.gradient_checkpointing for layer in model.model.layers)
    assert model.model.layers[0]._gradient_checkpointing_func.keywords == reentrant

"""Runs a few of a model's like layers, and lets the others stand in for them, as they hold and compute the same.

A layer runs if it is the first of its stack, if no layer like it has been measured in this pass, or if it is the last
of its kind: the fullest moment lies at one end of a run of like layers. Any other layer hands its input on, holds as
many bytes as its measured twin until backward has passed it, and has its twin's work counted once more.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.chunking.gradients.sites import SITES
from chunk_trl.planner.simulation.fake_tensors import FakeTensors, describe
from chunk_trl.planner.simulation.work import Work

_FEWEST_LAYERS = 4


@dataclass
class _Twin:
    """A layer that ran. It is measured from its own start to the next layer's, when its input has been let go."""

    kind: Hashable
    held: int
    work: Work
    copies: int = 1


class RepeatedLayers:
    """`gradient_part`, if given, is charged with a gradient for each trainable weight of a layer that does not run."""

    def __init__(self, model: nn.Module, memory: FakeTensors, gradient_part: str | None) -> None:
        self.memory, self.gradient_part = memory, gradient_part
        self.ballast: list[Tensor] = []
        for layers in _stacks(model):
            _Stack(layers, self)

    def end_forward(self) -> None:
        """Let go of what the layers held that backward does not need."""
        self.ballast.clear()


class _Stack:
    def __init__(self, layers: nn.ModuleList, owner: RepeatedLayers) -> None:
        self.layers, self.owner, self.memory = list(layers), owner, owner.memory
        self.weights = [list(layer.parameters()) for layer in layers]
        self.builds = [_build(layer) for layer in layers]
        self.roles: list[Hashable] = []
        self.twins: dict[Hashable, _Twin] = {}
        self.running: _Twin | None = None
        self.previous = len(layers)
        for number, layer in enumerate(layers):
            layer.forward = partial(self._forward, number, layer.forward)

    def _forward(self, number: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        memory = self.memory
        if number != self.previous + 1:  # a new pass
            self.roles, self.twins, self.running = list(map(self._role, range(len(self.layers)))), {}, None
        self.previous, running, self.running = number, self.running, None
        if running:
            running.held, running.work = max(0, memory.live - running.held), memory.work - running.work
            self.twins[running.kind] = running
        hidden = args[0] if args else None
        if not isinstance(hidden, Tensor):
            return forward(*args, **kwargs)
        given = describe([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)], [])
        kind = self.roles[number], hidden.requires_grad, given
        if (twin := self.twins.get(kind)) and self.roles[number] in self.roles[number + 1 :]:
            return self._stand_in(number, twin, hidden)
        twin = _Twin(kind, memory.live, memory.work.copy())
        output = forward(*args, **kwargs)
        if isinstance(output, Tensor) and output.shape == hidden.shape:
            if number and output.dtype == hidden.dtype:  # the first layer's input outlives it
                self.running = twin
            if output.requires_grad:
                output.register_hook(lambda _: setattr(memory, "times", twin.copies))
        return output

    def _stand_in(self, number: int, twin: _Twin, hidden: Tensor) -> Tensor:
        twin.copies += 1
        self.memory.work.update(twin.work)
        self.owner.ballast.append(ballast := torch.empty(twin.held, dtype=torch.uint8))
        return _Holding.apply(hidden, ballast, partial(self._pass_backward, number))

    def _pass_backward(self, number: int) -> None:
        self.memory.times = 0  # the twin's backward pass is counted for this layer too
        if part := self.owner.gradient_part:
            with self.memory.charging(part):
                for weight in self.weights[number]:
                    if weight.requires_grad and weight.grad is None:
                        weight.grad = torch.empty_like(weight)

    def _role(self, number: int) -> Hashable:
        """What the layer is, and what this step asks of it."""
        sites = [SITES.get(weight) for weight in self.weights[number]]
        return (
            self.builds[number],
            getattr(self.layers[number], "gradient_checkpointing", False),
            tuple(weight.requires_grad for weight in self.weights[number]),
            tuple(site and (bool(site.step), *(part.piece.shape for part in site.slices)) for site in sites),
        )


class _Holding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, ballast: Tensor, on_backward: Any) -> Tensor:
        ctx.save_for_backward(ballast)
        ctx.on_backward = on_backward
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.on_backward()
        return gradient, None, None


def _build(layer: nn.Module) -> Hashable:
    """Its classes, shapes and switches. Numbers are left out, since each layer knows its own."""
    switches = (
        (type(module), *(value for value in vars(module).values() if isinstance(value, bool | str)))
        for module in layer.modules()
    )
    return hash((*switches, *((weight.shape, weight.dtype) for weight in layer.parameters())))


def _stacks(model: nn.Module) -> list[nn.ModuleList]:
    """A layer that is listed twice, or a list of experts inside a layer, is no stack."""
    if isinstance(model, nn.ModuleList):
        return [model] if len(set(model)) == len(model) >= _FEWEST_LAYERS else []
    return [stack for child in model.children() for stack in _stacks(child)]

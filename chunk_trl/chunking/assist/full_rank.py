"""The full-rank assist: every weight that the backward pass crosses takes a step as soon as its gradient is there.

The gradient is then freed, so no more than one is alive at a time. The head is crossed at every step. Its gradient and
an embedding's are computed in blocks of rows. Several processes all compute the same step from their mean gradient, and
each keeps the part of the result that it holds.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.chunking.assist.reduction import Reduction
from chunk_trl.chunking.assist.whitening import Whitener, Whiteners
from chunk_trl.chunking.gradients.head import ALIGNED
from chunk_trl.chunking.gradients.routing import GradientRouter
from chunk_trl.chunking.gradients.sites import Site
from chunk_trl.chunking.partition import matrix_shape
from chunk_trl.chunking.rounding import add_update
from chunk_trl.models.split_weights import changing_rows, gathered

BLOCK = 2**26  # a larger weight is stepped as several matrices of whole rows
SLOW_IN_BF16 = ("cpu",)
HEAD_GAIN = 3.0  # the head's steps, in learning rates


@dataclass(frozen=True)
class Step:
    """What one optimizer step asks of the assist. Each of its `passes` through the model moves the weights."""

    number: int
    rate: float
    weight_decay: float
    passes: int
    loss_scale: float
    generator: torch.Generator


@dataclass(frozen=True)
class _Block:
    rows: range
    whitener: Whitener


def row_blocks(shape: Collection[int]) -> list[range]:
    rows, columns = matrix_shape(tuple(shape))
    count = math.ceil(rows * columns / BLOCK)
    height = ALIGNED * math.ceil(rows / count / ALIGNED)
    return [range(first, min(first + height, rows)) for first in range(0, rows, height)]


class FullRankAssist:
    """`shapes` has the weights that take turns in the chunks, in forward order."""

    def __init__(
        self, model: nn.Module, shapes: Mapping[str, torch.Size], decayed: Collection[str], router: GradientRouter
    ) -> None:
        self._shapes = {name: shape for name, shape in shapes.items() if shape.numel()}
        self._names, self._decayed, self._router = list(self._shapes), decayed, router
        by_id = {id(router.weights[name]): name for name in self._names}
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        self._head = by_id.get(id(getattr(head, "weight", None)))
        # Conv1D stores its weight as (in, out), and the step takes the columns for the inputs.
        self._turned = {by_id.get(id(layer.weight)) for layer in model.modules() if isinstance(layer, Conv1D)}
        self._crossed: list[int] = []
        self._shares: list[Tensor] = []
        self._size: Tensor | float = 0.0

    def start(self, device: torch.device, processes: int, seed: int) -> None:
        places = [(name, rows) for name, shape in self._shapes.items() for rows in row_blocks(shape)]
        sizes = [(len(rows), matrix_shape(self._shapes[name])[1]) for name, rows in places]
        shapes = [size[::-1] if name in self._turned else size for (name, _), size in zip(places, sizes, strict=True)]
        self.whiteners = Whiteners(shapes, device, seed)
        self._blocks: dict[str, list[_Block]] = {name: [] for name in self._names}
        for (name, rows), whitener in zip(places, self.whiteners.each, strict=True):
            self._blocks[name].append(_Block(rows, whitener))
        self._device, self._reduction = device, Reduction(processes)

    def reach(self, lowest: str) -> None:
        """Take on the weights from `lowest` up, and the head."""
        first = self._names.index(lowest)
        self._crossed = [turn for turn, name in enumerate(self._names) if turn >= first or name == self._head]
        for turn in self._crossed:
            self._router.add_step(self._names[turn], partial(self._serve, turn))

    def begin_step(self, step: Step) -> None:
        self._step, self._draw, self._size = step, step.number * step.passes, 0.0

    def gradient_size(self) -> float:
        """The size of this step's gradients so far, where a usual step's is 1. It waits for the device."""
        return float(self._size) ** 0.5

    def end_backward(self) -> Tensor | float:
        """Step the weights that are still waiting. Returns 0, or NaN if any gradient of this pass was not finite."""
        for turn in reversed(self._crossed):
            if self._router.sites[self._names[turn]].terms:
                self._serve(turn)
        self._serve(-1)
        self.whiteners.orthonormalize()
        self._draw += 1
        shares, self._shares = self._shares, []
        share = torch.stack(shares).mean() if shares else 0.0
        self._size += share
        return share * 0

    def _serve(self, turn: int) -> None:
        """Step this weight, after any higher ones that only other processes have a gradient for."""
        while (agreed := self._reduction.highest(turn)) >= 0:
            self._move(self._names[agreed])
            if agreed == turn:
                return

    @torch.no_grad()
    def _move(self, name: str) -> None:
        weight, site, step = self._router.weights[name], self._router.sites[name], self._step
        whole = None if site.whole is None else site.whole.reshape(matrix_shape(self._shapes[name])).to(weight.dtype)
        site.whole = None
        rate = step.rate * (HEAD_GAIN if name == self._head else 1)
        keep = 1 - step.rate * step.weight_decay * (name in self._decayed) / step.passes
        with torch.autocast(self._device.type, enabled=False):
            for block, values in self._open_blocks(name):
                known = None if whole is None else whole[block.rows.start : block.rows.stop]
                gradient = _add_up(site, block.rows, values, known)
                _fill_slices(site, block.rows, gradient)
                gradient = self._reduction.average(gradient)
                if gradient.dtype == torch.float16 or gradient.device.type in SLOW_IN_BF16:
                    gradient = gradient.float()
                if name in self._turned:
                    values, gradient = values.T, gradient.T
                probes = self.whiteners.probes(gradient.shape[1], self._draw)
                scales, share = block.whitener.whiten(gradient, probes, step.passes, step.loss_scale)
                add_update(values, gradient, scales.mul_(-rate), keep, step.generator)
                self._shares.append(share)
        site.terms.clear()

    def _open_blocks(self, name: str) -> Iterator[tuple[_Block, Tensor]]:
        """Each block with its rows of the weight, to be changed in place."""
        weight, columns = self._router.weights[name], matrix_shape(self._shapes[name])[1]
        with gathered(weight):
            for block in self._blocks[name]:
                with changing_rows(weight, block.rows, columns) as values:
                    yield block, values


def _add_up(site: Site, rows: range, values: Tensor, known: Tensor | None) -> Tensor:
    """The same type in every process, whichever uses of the weight it has had."""
    total = known
    for term in site.terms:
        total = term(rows).to(values.dtype) if total is None else total.add_(term(rows))
    return torch.zeros_like(values) if total is None else total


def _fill_slices(site: Site, rows: range, gradient: Tensor) -> None:
    """The assist moves an active slice too, but the optimizer's result is then written over it."""
    for part in site.slices:
        own = part.piece.rows
        first, last = max(own.start, rows.start), min(own.stop, rows.stop)
        if first < last:
            found = gradient[first - rows.start : last - rows.start, part.piece.index[1]]
            part.gradient[first - own.start : last - own.start].add_(found)

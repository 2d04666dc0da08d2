"""The full-rank assist: every weight that the backward pass crosses takes a step as soon as its gradient is there.

The gradient is then freed, so no more than one is alive at a time. The head is crossed at every step. Its gradient and
an embedding's are computed in blocks of rows at the end of the pass, when the activations are gone.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.chunking.assist.factored import FactoredState, FactoredStates, take_step
from chunk_trl.chunking.assist.reduction import Reduction
from chunk_trl.chunking.gradients.routing import GradientRouter
from chunk_trl.chunking.gradients.sites import Site
from chunk_trl.chunking.partition import Chunk, matrix_shape
from chunk_trl.chunking.streaming.tensor import fetched

BLOCK = 2**26  # a larger weight is stepped as several matrices of whole rows
HEAD_GAIN = 4.0  # the head's steps, in learning rates


@dataclass(frozen=True)
class _Block:
    rows: range
    state: FactoredState


def row_blocks(shape: Collection[int]) -> list[range]:
    rows, columns = matrix_shape(tuple(shape))
    count = min(rows, math.ceil(rows * columns / BLOCK))
    return [range(rows * number // count, rows * (number + 1) // count) for number in range(count)]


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
        self._sizes: list[Tensor] = []

    def start(self, processes: int, seed: int) -> None:
        places = [(name, rows) for name, shape in self._shapes.items() for rows in row_blocks(shape)]
        sizes = [(len(rows), matrix_shape(self._shapes[name])[1]) for name, rows in places]
        shapes = [size[::-1] if name in self._turned else size for (name, _), size in zip(places, sizes, strict=True)]
        self.states = FactoredStates(shapes, self._router.weights[self._names[0]].device, seed)
        self._blocks: dict[str, list[_Block]] = {name: [] for name in self._names}
        for (name, rows), state in zip(places, self.states.each, strict=True):
            self._blocks[name].append(_Block(rows, state))
        self._reduction = Reduction(processes)

    def reach(self, chunk: Chunk) -> None:
        """Take on the weights from this chunk up, and the head. Those that lie in it whole are the optimizer's."""
        whole = {piece.name for piece in chunk if piece.size == self._shapes[piece.name].numel()}
        lowest = self._names.index(chunk[0].name)
        crossed = (turn for turn, name in enumerate(self._names) if turn >= lowest or name == self._head)
        self._crossed = [turn for turn in crossed if self._names[turn] not in whole]
        for turn in self._crossed:
            self._router.add_step(self._names[turn], partial(self._serve, turn))

    def begin_step(self, rate: float, weight_decay: float, passes: int, generator: torch.Generator) -> None:
        """Each of a step's `passes` moves the weights. Their noise is independent, and so adds up as a square root."""
        self._rate, self._decay = rate / math.sqrt(passes), rate * weight_decay / passes
        self._generator = generator

    def end_backward(self) -> Tensor | float:
        """Step the weights that are still waiting. Returns 0, or NaN if any gradient of this pass was not finite."""
        waiting = [turn for turn in self._crossed if self._is_waiting(self._names[turn])]
        while waiting:
            if self._is_waiting(self._names[turn := waiting.pop()]):
                self._serve(turn)
        self._serve(-1)
        self.states.refresh_bases()
        sizes, self._sizes = self._sizes, []
        return torch.stack(sizes).sum() * 0 if sizes else 0.0

    def _is_waiting(self, name: str) -> bool:
        return bool(self._router.sites[name].terms) or self._router.weights[name].grad is not None

    def _serve(self, turn: int) -> None:
        """Step this weight, after any higher ones that only other processes have a gradient for."""
        while (agreed := self._reduction.highest(turn)) >= 0:
            self._step(self._names[agreed])
            if agreed == turn:
                return

    @torch.no_grad()
    def _step(self, name: str) -> None:
        weight, site = self._router.weights[name], self._router.sites[name]
        matrix = weight.data.view(matrix_shape(weight.shape))
        whole = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        weight.grad = None
        rate = self._rate * (HEAD_GAIN if name == self._head else 1)
        decay = self._decay * (name in self._decayed)
        with torch.autocast(weight.device.type, enabled=False):
            for block in self._blocks[name]:
                rows = slice(block.rows.start, block.rows.stop)
                values = matrix[rows]
                gradient = _add_up(site, block.rows, values, None if whole is None else whole[rows])
                _fill_slices(site, block.rows, gradient)
                gradient = self._reduction.average(gradient)
                if name in self._turned:
                    values, gradient = values.T, gradient.T
                with fetched(values, write=True) as present:
                    self._sizes.append(take_step(present, gradient, block.state, rate, decay, self._generator))
        site.terms.clear()


def _add_up(site: Site, rows: range, values: Tensor, known: Tensor | None) -> Tensor:
    """The same type in every process, whichever uses of the weight it has had."""
    if known is not None and not site.terms:
        return known
    total = torch.zeros_like(values, dtype=torch.float32) if known is None else known.float()
    for term in site.terms:
        term(rows, total)
    return total.to(values.dtype)


def _fill_slices(site: Site, rows: range, gradient: Tensor) -> None:
    """The assist moves an active slice too, but the optimizer's result is then written over it."""
    for part in site.slices:
        own = part.piece.rows
        first, last = max(own.start, rows.start), min(own.stop, rows.stop)
        if first < last:
            found = gradient[first - rows.start : last - rows.start, part.piece.index[1]]
            part.gradient[first - own.start : last - own.start].add_(found)

"""The full-rank assist's step for one matrix: no momentum, a factored second moment, and no wait for the device.

The gradient is divided by a running size of each column, and then of each row. What remains is still dominated by a
few input directions, along which a step without momentum would swing to and fro. So those directions are tracked, and
each is shrunk to the size of the others. The result is scaled to a root mean square of 1, times the rate.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from chunk_trl.chunking.rounding import round_stochastically
from chunk_trl.chunking.triton_support import triton_runs

MOMENT_DECAY, SKETCH_DECAY = 0.99, 0.8
DIRECTIONS = 16
TINY = 1e-30
TILE = 2**20  # bounds the temporaries


@dataclass(frozen=True)
class FactoredState:
    columns: Tensor  # running mean squares
    rows: Tensor
    sketch: Tensor  # (directions, columns): the running product of the basis with GᵀG
    basis: Tensor  # the sketch with orthonormal rows


def directions(shape: tuple[int, int]) -> int:
    return min(DIRECTIONS, min(shape) // 4)


class FactoredStates:
    """The states of many matrices. Sketches of one shape lie in one tensor, so that one call renews their bases."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device, seed: int) -> None:
        kinds = [(directions(shape), shape[1]) for shape in shapes]
        generator = torch.Generator().manual_seed(seed)
        starts = {kind: torch.randn(count, *kind, generator=generator) for kind, count in Counter(kinds).items()}
        self._sketches = {kind: start.mul_(1e-6).to(device) for kind, start in starts.items()}
        self._bases = {kind: torch.empty_like(sketches) for kind, sketches in self._sketches.items()}
        self._moments = torch.zeros(sum(map(sum, shapes)), device=device)
        moments = iter(self._moments.split([size for shape in shapes for size in shape[::-1]]))
        pairs = {kind: zip(self._sketches[kind], self._bases[kind], strict=True) for kind in starts}
        self.each = [FactoredState(next(moments), next(moments), *next(pairs[kind])) for kind in kinds]
        self.refresh_bases()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a resume needs."""
        sketches = {f"sketches.{count}x{width}": each for (count, width), each in self._sketches.items() if count}
        return {"moments": self._moments, **sketches}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(saved[name])
        self.refresh_bases()

    def refresh_bases(self) -> None:
        for kind, sketches in self._sketches.items():
            if kind[0]:
                with torch.autocast(sketches.device.type, enabled=False):
                    rows = torch.nn.functional.normalize(sketches, dim=-1, eps=TINY)
                    gram = rows @ rows.mT
                    gram.diagonal(dim1=1, dim2=2).add_(1e-4)  # factorizable even if two rows have come to coincide
                    triangle = torch.linalg.cholesky_ex(gram).L
                    self._bases[kind].copy_(torch.linalg.solve_triangular(triangle, rows, upper=False))


def take_step(
    weights: Tensor, gradient: Tensor, state: FactoredState, rate: float, decay: float, generator: torch.Generator
) -> Tensor:
    """Move `weights`, and use up `gradient`, whose overall size has no effect.

    A gradient that is zero or not finite changes nothing but by weight decay. Returns a number that is finite if it is.
    """
    if gradient.dtype == torch.float16 or gradient.device.type == "cpu":
        gradient = gradient.float()
    squares = _column_squares(gradient)
    total = squares.sum()
    columns = state.columns.lerp(squares.div_(total), 1 - MOMENT_DECAY)
    gradient.mul_((columns * total).add_(TINY).rsqrt_().to(gradient.dtype))
    squares = vector_norm(gradient, dim=1, dtype=torch.float32).square_()
    rows = state.rows.lerp(squares / squares.sum(), 1 - MOMENT_DECAY)
    inverse = (rows + TINY).reciprocal_()
    energy = squares.dot(inverse)
    usable = energy > 0  # and so not NaN
    if count := len(state.basis):
        basis = state.basis.to(gradient.dtype)
        along = basis @ gradient.T
        weighted = along * (inverse / energy)
        sketch = state.sketch.lerp((weighted.to(gradient.dtype) @ gradient).float(), 1 - SKETCH_DECAY)
        torch.where(usable, sketch, state.sketch, out=state.sketch)
        shares = torch.linalg.vecdot(weighted, along.float())
        rest = (1 - shares.sum()).clamp_(min=1e-4)
        left = (rest / (len(columns) - count) / shares).clamp_(max=1)
        gradient.addmm_(along.mul_(left.sqrt().sub_(1)[:, None]).T, basis)
        energy = energy * (rest + shares.dot(left))
    torch.where(usable, columns, state.columns, out=state.columns)
    torch.where(usable, rows, state.rows, out=state.rows)
    row_scales = inverse.div_(energy).sqrt_().mul_(-rate * gradient.numel() ** 0.5)
    _add(weights, gradient, row_scales[:, None], 1 - decay, generator)
    return total


def _column_squares(gradient: Tensor) -> Tensor:
    if gradient.device.type != "cpu":
        return vector_norm(gradient, dim=0, dtype=torch.float32).square_()
    first, *others = (tile.square().sum(0) for (tile,) in tiles(gradient))  # several times as fast
    return sum(others, first)


def _add(weights: Tensor, update: Tensor, row_scales: Tensor, keep: float, generator: torch.Generator) -> None:
    """`weights = keep · weights + row_scales · update`, in which whatever is not finite counts as 0."""
    if weights.dtype == torch.bfloat16:
        noise = torch.randint(
            2**16, (sum(weights.shape),), generator=generator, device=weights.device, dtype=torch.int32
        )
        if triton_runs(weights.device):
            from chunk_trl.chunking.assist import kernels

            kernels.add_rounded(weights, update, row_scales, keep, noise)
        else:
            add_rounded(weights, update, row_scales, keep, noise)
        return
    update = update.mul_(row_scales).nan_to_num_(0.0, 0.0, 0.0)
    if weights.dtype == torch.float16:
        round_stochastically(weights, update.add_(weights, alpha=keep), generator)
    else:
        (weights if keep == 1 else weights.mul_(keep)).add_(update)


def add_rounded(weights: Tensor, update: Tensor, row_scales: Tensor, keep: float, noise: Tensor) -> None:
    """`_add` for bf16, rounded stochastically: 16 random bits are added to the fp32 pattern, and its low 16 cut off.

    `noise` has such bits for each row and each column. Their exclusive or is uniform, and independent for any two
    weights, which is all that keeps the errors from adding up.
    """
    by_row, by_column = noise[: len(weights), None], noise[len(weights) :]
    for values, change, scales, bits in tiles(weights, update, row_scales, by_row):
        exact = (change * scales).nan_to_num_(0.0, 0.0, 0.0).add_(values, alpha=keep)
        exact.view(torch.int32).add_(bits ^ by_column).bitwise_and_(-(2**16))
        values.copy_(exact)


def tiles(matrix: Tensor, *beside: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each. Only the last tile may be shorter."""
    rows = max(1, TILE * (1 if matrix.device.type == "cpu" else 16) // matrix.shape[1])
    return zip(*(each.split(rows) for each in (matrix, *beside)), strict=True)

"""Stochastic rounding, which keeps on average an update too small for a 16-bit weight to show."""

from collections.abc import Iterator

import torch
from torch import Tensor

from chunk_trl.chunking.streaming.tensor import fetched
from chunk_trl.chunking.triton_support import triton_runs

TILE = 2**20  # bounds the temporaries


def add_update(weights: Tensor, update: Tensor, row_scales: Tensor, keep: float, generator: torch.Generator) -> None:
    """`weights = keep · weights + row_scales · update`, rounded stochastically into 16 bits. It uses up `update`.

    Whatever is not finite in the update counts as 0.
    """
    with fetched(weights, write=True) as weights:
        if weights.dtype == torch.bfloat16:
            noise = torch.randint(
                2**16, (sum(weights.shape),), generator=generator, device=weights.device, dtype=torch.int32
            )
            if triton_runs(weights.device):
                from chunk_trl.chunking import kernels

                kernels.add_rounded(weights, update, row_scales, keep, noise)
            else:
                add_rounded(weights, update, row_scales, keep, noise)
        elif weights.dtype == torch.float16:
            exact = update.mul_(row_scales).nan_to_num_(0.0, 0.0, 0.0).add_(weights, alpha=keep)
            _round_to_neighbour(weights, exact, generator)
        else:
            (weights if keep == 1 else weights.mul_(keep)).addcmul_(update.nan_to_num_(0.0, 0.0, 0.0), row_scales)


def round_stochastically(target: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """Fill the matrix `target` with one of the two neighbours of each fp32 value, the nearer one more often."""
    ones = exact.new_ones(len(exact), 1)
    for into, values, scales in tiles(target, exact, ones):
        add_update(into, values - into.copy_(values), scales, 1.0, generator)


def add_rounded(weights: Tensor, update: Tensor, row_scales: Tensor, keep: float, noise: Tensor) -> None:
    """`add_update` for bf16: 16 random bits are added to the fp32 pattern, and its low 16 cut off.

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


def _round_to_neighbour(target: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """For fp16, whose small values have fewer bits than its large ones."""
    for into, values in tiles(target, exact):
        nearest = values.to(target.dtype)
        error = values - nearest
        other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign_(error))
        chance = error.div_(other.float() - nearest)
        draws = torch.rand(values.shape, generator=generator, device=values.device)
        into.copy_(torch.where(draws < chance, other, nearest))

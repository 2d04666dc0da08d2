"""Stochastic rounding, which keeps on average an update too small for a 16-bit weight to show."""

import torch
from torch import Tensor

BLOCK = 2**22  # bounds the temporaries


def round_stochastically(target: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """Fill the matrix `target` with one of the two neighbours of each fp32 value, the nearer one more often."""
    rows = max(1, BLOCK // exact.shape[1])
    for into, values in zip(target.split(rows), exact.split(rows), strict=True):
        nearest = values.to(target.dtype)
        error = values - nearest
        other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign_(error))
        chance = error.div_(other.float() - nearest)
        draws = torch.rand(values.shape, generator=generator, device=values.device)
        into.copy_(torch.where(draws < chance, other, nearest))

"""An update and its stochastic rounding as one Triton kernel. Import it only where Triton is installed.

bf16 is read and written as the upper half of an fp32 pattern, since Triton 3.2 cannot convert it below capability 8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 16, 256


@triton.jit
def _add_rounded(  # type: ignore[no-untyped-def]
    weights, update, row_scales, keep, noise, height, width, weight_row, weight_column, update_row, update_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < height) & (column < width)
    place = weights + row * weight_row + column * weight_column
    change = tl.load(update + row * update_row + column * update_column, inside)
    if change.dtype == tl.bfloat16:
        change = (change.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    change = change.to(tl.float32) * tl.load(row_scales + row, row < height)
    before = (tl.load(place, inside).to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    exact = before * keep + tl.where(tl.abs(change) < 1e30, change, 0.0)
    draws = tl.load(noise + row, row < height) ^ tl.load(noise + height + column, column < width)
    upper = ((exact.to(tl.int32, bitcast=True) + draws) >> 16).to(tl.int16)
    tl.store(place, upper.to(tl.bfloat16, bitcast=True), inside)


def add_rounded(weights: Tensor, update: Tensor, row_scales: Tensor, keep: float, noise: Tensor) -> None:
    """What `rounding.add_rounded` does, in one pass over the memory."""
    height, width = weights.shape
    grid = triton.cdiv(height, _ROWS), triton.cdiv(width, _COLUMNS)
    sizes = height, width, *weights.stride(), *update.stride()
    _add_rounded[grid](weights, update, row_scales, keep, noise, *sizes, _ROWS, _COLUMNS)


def probe(device: torch.device) -> None:
    one = torch.ones(1, 1, dtype=torch.bfloat16, device=device)
    add_rounded(one, one.clone(), one.float(), 1.0, torch.zeros(2, dtype=torch.int32, device=device))

"""The cast of merged fp32 weights to the output dtype, and the account of what it costs the update."""

import math
from dataclasses import dataclass

import torch

from chunk_trl.errors import InputError


def squared_norm(values: torch.Tensor) -> float:
    flat = values.reshape(-1)
    return torch.dot(flat, flat).item()


def cast(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    stored = values.to(dtype)
    if dtype == torch.float16 and values.dtype != dtype and stored.isinf().any() and not values.isinf().any():
        raise InputError(f"{name} has values too large for float16; merge with --dtype bfloat16 or --dtype float32.")
    return stored


@dataclass
class Rounding:
    """Sums of squares over the weights that the adapter changes."""

    update: float = 0.0
    error: float = 0.0

    def count_error(self, exact: torch.Tensor, stored: torch.Tensor) -> None:
        if stored.dtype != exact.dtype:
            self.error += squared_norm(stored.float().sub_(exact))

    @property
    def lost(self) -> float:
        """The rounding error's norm over the update's: 0 if it is stored exactly, 1 if nothing of it can be told."""
        return min(1.0, math.sqrt(self.error / self.update)) if self.update > 0 else 0.0

"""A few numbers for each weight, and the configs, by which the check sees what the probes do not reach.

Both sides of the comparison use this file, so, like `probe`, it imports nothing from chunk_trl.
"""

import json
import math
from typing import Any

import torch
from torch import nn

from .probe import is_ordinary

_BLOCK = 2**19
_BLANK = 2**-25  # what float16 rounds to zero
_ROUNDING = 2**-7  # of a tensor's norm: twice what bfloat16 can do to it, and seven deviations of a projection's error


def _directions(length: int) -> torch.Tensor:
    """[length, 2] values that look random, and are the same in every version of torch."""
    phases = torch.arange(1, length + 1, dtype=torch.float64).square()[:, None]
    return (phases * torch.tensor([math.sqrt(2), math.sqrt(3)], dtype=torch.float64)).cos().float()


def is_plain(weight: torch.Tensor) -> bool:
    """Whether its values are at hand as floats: not quantized, sharded or offloaded."""
    floats = weight.is_floating_point() and weight.dtype.itemsize > 1
    return is_ordinary(weight) and floats and weight.numel() > 0 and not weight.is_meta


@torch.no_grad()
def summarize(weight: torch.Tensor, blank: float = _BLANK) -> list[float]:
    """The number of rows no larger than `blank`, the norm, and two projections, which tell rows that changed places."""
    rows = weight.detach().reshape(-1, weight.shape[-1] if weight.ndim else 1)
    left, right = (_directions(length).to(rows.device) for length in rows.shape)
    step = max(1, _BLOCK // rows.shape[1])
    totals = torch.zeros(4, device=rows.device)
    for block, signs in zip(rows.split(step), left.split(step), strict=True):
        block = block.float()
        norms = torch.linalg.vector_norm(block, dim=1)
        totals[0] += (norms <= blank * math.sqrt(rows.shape[1])).sum()
        totals[1] += norms.square().sum()
        totals[2:] += (block @ right * signs).sum(0)
    zeros, squares, *projections = totals.tolist()
    return [int(zeros), *(float(f"{value:.6g}") for value in (math.sqrt(squares), *projections))]


def differences(model: nn.Module, recorded: dict[str, list[float]]) -> dict[str, str]:
    """The weights of `model` that differ from their summaries, and how."""
    found = {}
    for name, weight in model.named_parameters():
        if name in recorded and is_plain(weight) and (how := _difference(summarize(weight, 0.0), recorded[name])):
            found[name] = how
    return found


def _difference(found: list[float], recorded: list[float]) -> str | None:
    """How a weight differs by more than a change of dtype explains. `recorded` may be the count of zero rows alone."""
    if found[0] > recorded[0]:
        more = int(found[0] - recorded[0])
        return f"has {more} zeroed row{'s' * (more > 1)}"
    if len(recorded) == 1:
        return None
    allowed = _ROUNDING * recorded[1] + 1e-5  # float16 holds small values less exactly
    return (
        "has other values" if any(abs(a - b) > allowed for a, b in zip(found[1:], recorded[1:], strict=True)) else None
    )


def configs(model: Any) -> dict[str, Any]:
    """The model's config, defaults included, and what its generation config sets."""
    generation = model.generation_config.to_json_string() if model.can_generate() else "{}"
    return {"model": json.loads(model.config.to_json_string(use_diff=False)), "generation": json.loads(generation)}

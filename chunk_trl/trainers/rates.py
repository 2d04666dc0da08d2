"""The learning rate for a run that names none. docs/quality.md gives the reasons and the evidence."""

import math
from collections.abc import Iterable
from statistics import median

from torch import Tensor, nn

ADAPTER_RATE = 2e-4
SHARE_OF_SCALE = 5e-4
UNTRAINED_SHARE_TIMES_ROOT_WIDTH = 0.75
SAMPLE = 2**16


def default_learning_rate(model: nn.Module, unassisted_chunks: int = 1) -> float:
    """Adam moves each weight by about the rate, so the rate is a share of the weights' size."""
    if configs := getattr(model, "peft_config", None):
        return getattr(next(iter(configs.values())), "default_learning_rate", ADAPTER_RATE)
    weights = [weight.data for weight in model.parameters() if weight.is_floating_point() and weight.numel()]
    matrices = [weight for weight in weights if weight.ndim > 1] or weights
    scale = median([size for size in map(_root_mean_square, matrices) if 0 < size < math.inf] or [0.02])
    share = SHARE_OF_SCALE
    if _is_untrained(weights):
        share = UNTRAINED_SHARE_TIMES_ROOT_WIDTH / math.sqrt(median(min(matrix.shape or (1,)) for matrix in matrices))
    # Without the assist a weight gets one step in `unassisted_chunks`, and independent steps add up as a square root.
    boost = math.sqrt(min(unassisted_chunks, 8))
    return float(f"{scale * share * boost:.2g}")


def _root_mean_square(weight: Tensor) -> float:
    flat = weight.reshape(-1)
    stride = len(flat) // SAMPLE | 1  # odd, so that it does not stay in the same few columns
    return flat[::stride].float().square().mean().sqrt().item()


def _is_untrained(weights: Iterable[Tensor]) -> bool:
    """Norms and biases start as constants, and no trained model has them all still so."""
    vectors = [weight for weight in weights if weight.ndim == 1]
    return bool(vectors) and all(bool((vector == vector[0]).all()) for vector in vectors)

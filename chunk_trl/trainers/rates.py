"""The learning rate for a run that names none. docs/quality.md gives the reasons and the evidence."""

import math
from collections.abc import Iterable
from statistics import median

from torch import Tensor, nn

from chunk_trl.models.split_weights import full_shape, local_part
from chunk_trl.models.weight_scale import root_mean_square

ADAPTER_RATE = 2e-4
SHARE_OF_SCALE = 5e-4
UNTRAINED_SHARE_TIMES_ROOT_WIDTH = 0.75
FULL_RATE_TOKENS = 200


def default_learning_rate(model: nn.Module, chunk_num: int = 1, *, assisted: bool = False) -> float:
    """Adam moves each weight by about the rate, so the rate is a share of the weights' size."""
    if configs := getattr(model, "peft_config", None):
        return getattr(next(iter(configs.values())), "default_learning_rate", ADAPTER_RATE)
    weights = [weight for weight in model.parameters() if weight.is_floating_point() and local_part(weight).numel()]
    matrices = [weight for weight in weights if len(full_shape(weight)) > 1] or weights
    sizes = (root_mean_square(local_part(matrix)) for matrix in matrices)
    scale = median([size for size in sizes if 0 < size < math.inf] or [0.02])
    share, untrained = SHARE_OF_SCALE, _is_untrained(weights)
    if untrained:
        width = median(min(full_shape(matrix) or (1,)) for matrix in matrices)
        share = UNTRAINED_SHARE_TIMES_ROOT_WIDTH / math.sqrt(width)
    # A weight gets one step in `chunk_num`, and independent steps add up as a square root. The assist makes up for
    # that in a fine-tune, but its steps are far too small to do so from scratch.
    boost = math.sqrt(min(chunk_num, 8)) if untrained or not assisted else 1
    return float(f"{scale * share * boost:.2g}")


def small_batch_factor(supervised_tokens_per_step: float) -> float:
    """Adam's steps are as long on a few tokens as on many, but their noise grows with the root of the shortfall."""
    return math.sqrt(min(1.0, max(1.0, supervised_tokens_per_step) / FULL_RATE_TOKENS))


def _is_untrained(weights: Iterable[Tensor]) -> bool:
    """Norms and biases start as constants, and no trained model has them all still so."""
    vectors = [local_part(weight) for weight in weights if len(full_shape(weight)) == 1]
    return bool(vectors) and all(bool((vector == vector[0]).all()) for vector in vectors)

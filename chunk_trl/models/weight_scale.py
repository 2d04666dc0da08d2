"""The typical size of a tensor's weights, which learning rates are a share of."""

from torch import Tensor

SAMPLE = 2**16


def root_mean_square(weight: Tensor) -> float:
    flat = weight.reshape(-1)
    stride = len(flat) // SAMPLE | 1  # odd, so that it does not stay in the same few columns
    return flat[::stride].float().square().mean().sqrt().item()

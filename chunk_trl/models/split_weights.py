"""Reads and writes a weight in the same way, whether it is whole or split over processes by ZeRO-3 or FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

SAMPLE = 2**16


def is_partitioned(weight: Tensor) -> bool:
    """ZeRO-3 leaves such a weight empty outside its own module's passes."""
    return hasattr(weight, "ds_id")


def full_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)


def local_part(tensor: Tensor) -> Tensor:
    """The values that this process holds, without a copy. Those of a streamed weight are on the host."""
    if hasattr(tensor, "on_host"):
        return tensor.on_host()
    values = getattr(tensor, "ds_tensor", tensor).data
    return values.to_local() if isinstance(values, DTensor) else values


def fill_local_part(tensor: DTensor, values: Tensor) -> None:
    """Every process has the same `values`, so nothing is sent."""
    split = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
    local_part(tensor).copy_(split.to_local())


@contextmanager
def whole(weight: Tensor, *, write: bool = False) -> Iterator[Tensor]:
    """All of a weight's values. For a split weight, every process must make the same call and the same change."""
    if isinstance(weight, DTensor):
        values = weight.data.to(weight.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        yield values
        if write:
            fill_local_part(weight, values)
    elif is_partitioned(weight):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0 if write else None):
            yield weight.data
    else:
        yield weight.data


def root_mean_square(weight: Tensor) -> float:
    flat = weight.reshape(-1)
    stride = len(flat) // SAMPLE | 1  # odd, so that it does not stay in the same few columns
    return flat[::stride].float().square().mean().sqrt().item()

"""Reads and writes a weight in the same way, whether it is whole or split over processes by ZeRO-3 or FSDP2."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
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


def gathered(weight: Tensor) -> AbstractContextManager[object]:
    """Gathers a weight that ZeRO-3 has emptied, and leaves alone one that it is still using."""
    return whole(weight) if is_partitioned(weight) and not weight.numel() else nullcontext()


@contextmanager
def layer_by_layer(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Lets a model run without gradients before its sharding engine is up: from the host, or from ZeRO-3's parts.

    The device holds the layer that is running, and all that is in no layer.
    """
    layers = [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
    loans: list[ExitStack] = []

    def lend(tensors: Iterable[Tensor]) -> None:
        loans.append(loan := ExitStack())
        for tensor in tensors:
            loan.enter_context(gathered(tensor))
            loan.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.to(device)

    with ExitStack() as hooks:
        for layer in dict.fromkeys(layers):
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: lend(layer.parameters())))
            hooks.enter_context(layer.register_forward_hook(lambda *_: loans.pop().close(), always_call=True))
        lend([*(weight for weight in model.parameters() if id(weight) not in in_layers), *model.buffers()])
        with loans[0]:
            yield


@contextmanager
def changing_rows(weight: Any, rows: range, columns: int) -> Iterator[Tensor]:
    """Rows of a weight seen as a matrix, to which every process makes the same change, value by value. Nothing is sent.

    Under FSDP2 the values of other processes are arbitrary. Under ZeRO-3 the weight must be `gathered`.
    """
    if isinstance(weight, DTensor):
        values = torch.empty(len(rows), columns, dtype=weight.dtype, device=weight.device_mesh.device_type)
        own, same = _overlap(weight, values, rows.start * columns)
        same.copy_(own)
        yield values
        own.copy_(same)
    else:
        yield (values := weight.data.view(-1, columns)[rows.start : rows.stop])
        if is_partitioned(weight):
            own, same = _overlap(weight, values, rows.start * columns)
            own.copy_(same)
            weight.ds_secondary_tensor = None  # ZeRO++ makes its second copy anew


def _overlap(weight: Any, values: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """What this process holds of `values`, which begin at `start` in the flat weight: in its shard, and in them."""
    shard = local_part(weight).view(-1)
    if isinstance(weight, DTensor):  # cut along its first axis, over the mesh's last
        mesh = weight.device_mesh
        offset = mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(weight) / mesh.shape[-1]) * weight.shape[1:].numel()
    else:
        offset = distributed.get_rank(weight.ds_process_group) * len(shard)
    first = max(start, offset)
    last = max(first, min(start + values.numel(), offset + len(shard)))
    return shard[first - offset : last - offset], values.view(-1)[first - start : last - start]

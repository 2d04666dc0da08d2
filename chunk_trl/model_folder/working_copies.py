"""Weights that live in files of their own, so that they can change while the model's files are only ever read.

The check's fresh process uses this file, hence the relative imports.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import RunError
from . import mapped_pages

_BLOCK = 2**24
_COPIERS = (Tensor.contiguous, Tensor.clone, Tensor.reshape, torch.cat, torch.stack)
SPILLED_BYTES = 2**20
_ALIGNMENT = 64  # a CPU's matrix products can round differently at another alignment


def working_copy(values: Tensor, folder: Path, limit: mapped_pages.PageLimit) -> Tensor:
    """A copy in a file that has no name, so that its space is free again however the process ends."""
    if values.is_cpu and mapped_pages.is_shared(values):
        return values
    lead = _lead(values) if values.is_cpu else 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # Written, not mapped and filled: a full disk is then an error, where a page fault would be a crash.
            file.write(bytes(lead))
            for block in values.reshape(-1).view(torch.uint8).split(_BLOCK):
                file.write(block.cpu().numpy().data)
                limit.keep()
            file.flush()
            storage: Any = torch.UntypedStorage.from_file(f"/dev/fd/{file.fileno()}", True, lead + values.nbytes)
    except OSError as error:
        raise RunError(
            f"Streaming keeps a working copy of weights in {folder}, and could not write it "
            f"({error.strerror}). Free as much space there as the model takes, or name another output_dir."
        ) from error
    whole = torch.empty(0, dtype=torch.uint8).set_(storage)
    mapped_pages.add_shared(whole.untyped_storage())  # in torch 2.6, `storage` itself dies with this call
    return whole[lead:].view(values.dtype).view(values.shape)


def _lead(values: Tensor) -> int:
    """The bytes that give a copy the same alignment. In an old file, a tensor may start at any byte."""
    return values.data_ptr() % _ALIGNMENT // values.itemsize * values.itemsize


def in_memory(values: Tensor) -> Tensor:
    """A copy that no file is behind."""
    lead = _lead(values)
    memory = torch.empty(lead + values.nbytes, dtype=torch.uint8)
    return memory[lead:].view(values.dtype).view(values.shape).copy_(values)


def leave_files(model: nn.Module) -> None:
    """Read into memory whatever of `model` is still mapped from the files that it was loaded from.

    A mapped weight changes when its file is written over, and kills the process if the file gets shorter.
    """
    files = mapped_pages.private_files()
    copies: dict[tuple[Any, ...], Tensor] = {}  # so that two tensors on the same memory stay so
    for tensor in {tensor for own in (*model.parameters(), *model.buffers()) for tensor in _with_attached(own)}:
        values = tensor.data
        if type(values) is not Tensor or not values.is_cpu or not values.numel() or mapped_pages.is_shared(values):
            continue
        # Only Linux lists a process's mappings. Elsewhere, any memory that torch does not own may be one.
        if mapped_pages.is_in(files, values) if sys.platform == "linux" else not values.untyped_storage().resizable():
            place = (values.data_ptr(), values.dtype, values.shape, values.stride())
            tensor.data = copies[place] = copies[place] if place in copies else in_memory(values)
            mapped_pages.page_out(values)  # or the model is resident twice until the last tensor has left its file


def _with_attached(tensor: Tensor) -> Iterator[Tensor]:
    """bitsandbytes keeps a weight's scales in its attributes."""
    state = getattr(tensor, "quant_state", None)
    for owner in (tensor, state, getattr(state, "state2", None)):
        yield from (value for value in getattr(owner, "__dict__", {}).values() if isinstance(value, Tensor))
    yield tensor


@contextmanager
def loading_to_disk(folder: Path) -> Iterator[mapped_pages.PageLimit]:
    """Build or load a model on the CPU inside this, and it is never whole in memory. Attach the limit to keep it so.

    transformers maps a tensor that it can use as it is stored. One that it casts, fuses or draws at random goes to a
    working copy as soon as its module gets it.
    """
    limit = mapped_pages.PageLimit()

    def spill(_: Any, __: str, weight: nn.Parameter | None) -> None:
        matrix = type(weight) is nn.Parameter and weight.ndim > 1 and weight.numel() and weight.is_cpu
        if weight is not None and matrix and not mapped_pages.is_in(mapped_pages.private_files(), weight):
            weight.data = working_copy(weight.data, folder, limit)

    one_by_one = patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # its threads would read every tensor ahead
    with one_by_one, nn.modules.module.register_module_parameter_registration_hook(spill):
        yield limit


class CopiesToDisk(TorchFunctionMode):
    """Save a model inside this. transformers gives fused experts their published shapes by copying them all at once."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    @cached_property
    def _limit(self) -> mapped_pages.PageLimit:
        return mapped_pages.PageLimit()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _COPIERS or type(result) is not Tensor or result.nbytes < SPILLED_BYTES or not result.is_cpu:
            return result
        is_view = isinstance(args[0], Tensor) and args[0].data_ptr() == result.data_ptr()
        return result if is_view or result.requires_grad else working_copy(result, self._folder, self._limit)

"""Pinned host memory of the exact size. torch's own allocator rounds each request up to a power of two.

A host may refuse: WSL pins about 1 GB. Then all that was pinned here becomes ordinary memory, which leaves that little
to the data loader. Copies to and from it are as right as before, and hold up the thread that asks for them.
"""

import mmap
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

SMALL = 2**20  # bytes up to which the rounding does not matter
refused = False
_pinned: set[int] = set()


def pinned_bytes(size: int) -> Tensor | None:
    """Pinned for as long as this very tensor lives, or None. Pinning is slow, so keep it and use it again."""
    if refused:
        return None
    pages = mmap.mmap(-1, size)
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)):
        _give_up()
        return None
    _pinned.add(memory.data_ptr())
    weakref.finalize(memory, _unpin, memory.data_ptr(), pages).atexit = False
    return memory


def cached_like(tensor: Tensor) -> Tensor:
    """Empty host memory from torch's allocator, which is quick to ask again. Pinned unless the host refuses."""
    if not refused:
        try:
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        except RuntimeError:
            _give_up()
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def _unpin(address: int, _pages: mmap.mmap | None = None) -> None:
    if address in _pinned:
        _pinned.remove(address)
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)


def _give_up() -> None:
    global refused
    refused = True
    with suppress(RuntimeError):  # CUDA keeps the error for the next kernel's launch to raise
        torch.ones(1, device="cuda")
    for address in list(_pinned):
        _unpin(address)
    warnings.warn("The host will not pin more memory, so copies to and from the GPU are slower.", stacklevel=3)


class PinnedPool:
    """Lends pinned tensors, and takes one back when it is dropped. `arrival` is that of `Transfers`."""

    def __init__(self, arrival: Callable[[], Callable[[], None]]) -> None:
        self._arrival = arrival
        self._free: defaultdict[int, deque[tuple[Tensor, Callable[[], None]]]] = defaultdict(deque)

    def empty_like(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= SMALL:
            return cached_like(tensor)
        memory: Tensor | None
        try:
            memory, wait = self._free[tensor.nbytes].popleft()
            wait()  # a copy may still be reading it
        except IndexError:
            memory = pinned_bytes(tensor.nbytes)
        if memory is None:
            return cached_like(tensor)
        lent = memory.view(tensor.dtype).view(tensor.shape)
        weakref.finalize(lent, self._take_back, memory).atexit = False
        return lent

    def clear(self) -> None:
        self._free.clear()

    def _take_back(self, memory: Tensor) -> None:
        self._free[memory.nbytes].append((memory, self._arrival()))

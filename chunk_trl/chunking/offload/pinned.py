"""Pinned host memory of the exact size. torch's own allocator rounds each request up to a power of two."""

import mmap
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import torch
from torch import Tensor

SMALL = 2**20  # bytes up to which the rounding does not matter


def pinned_bytes(size: int) -> Tensor:
    """Pinned for as long as this very tensor lives. Pinning is slow, so keep it and use it again."""
    pages, cuda = mmap.mmap(-1, size), torch.cuda.cudart()
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    torch.cuda.check_error(cuda.cudaHostRegister(memory.data_ptr(), size, 0))
    weakref.finalize(memory, _unpin, memory.data_ptr(), pages).atexit = False
    return memory


def _unpin(address: int, _pages: mmap.mmap) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


class PinnedPool:
    """Lends pinned tensors, and takes one back when it is dropped. `arrival` is that of `Transfers`."""

    def __init__(self, arrival: Callable[[], Callable[[], None]]) -> None:
        self._arrival = arrival
        self._free: defaultdict[int, deque[tuple[Tensor, Callable[[], None]]]] = defaultdict(deque)

    def empty_like(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes <= SMALL:
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        try:
            memory, wait = self._free[tensor.nbytes].popleft()
            wait()  # a copy may still be reading it
        except IndexError:
            memory = pinned_bytes(tensor.nbytes)
        lent = memory.view(tensor.dtype).view(tensor.shape)
        weakref.finalize(lent, self._take_back, memory).atexit = False
        return lent

    def clear(self) -> None:
        self._free.clear()

    def _take_back(self, memory: Tensor) -> None:
        self._free[memory.nbytes].append((memory, self._arrival()))

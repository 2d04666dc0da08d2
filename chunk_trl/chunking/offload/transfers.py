"""Copies between the device and the host at a switch. Only CUDA can do them while the next step computes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from chunk_trl.chunking.offload.pinned import PinnedPool
from chunk_trl.chunking.offload.settings import OffloadSettings


class Transfers:
    def __init__(self, device: torch.device, settings: OffloadSettings) -> None:
        self.device, self.settings = device, settings
        self._cuda = device.type == "cuda"
        self._pinned = self._cuda and settings.pin_memory
        beside = self._pinned and settings.enable_prefetch and settings.async_offload
        self._side = torch.cuda.Stream(device) if beside else None
        self.pool = PinnedPool(self.arrival)

    def to_host(self, tensor: Tensor) -> Tensor:
        host = self.pool.empty_like(tensor) if self._pinned else torch.empty(tensor.shape, dtype=tensor.dtype)
        return host.copy_(tensor, non_blocking=self._pinned)

    def stage(self, tensor: Tensor) -> Tensor:
        """A copy in host memory that the device can fetch without the host's help."""
        return self.pool.empty_like(tensor).copy_(tensor) if self._pinned else tensor.clone()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For copies of optimizer state, which nothing needs before the update. `join` waits for them."""
        if self._side is None:
            yield
            return
        self._side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._side):
            yield

    def join(self) -> None:
        if self._side is not None:
            torch.cuda.current_stream(self.device).wait_stream(self._side)

    def arrival(self) -> Callable[[], None]:
        """A function that returns, in any thread, once the copies begun so far have reached the host."""
        if not self._cuda:
            return lambda: None
        with self.aside():
            return torch.cuda.current_stream(self.device).record_event().synchronize

    def after_switch(self, chunk: int) -> None:
        if self._cuda and self.settings.cuda_sync:
            torch.cuda.synchronize(self.device)
        if self._cuda and self.settings.empty_cache:
            torch.cuda.empty_cache()
        if self.settings.debug_gpu_usage:
            usage = "no GPU in use"
            if self._cuda:
                now, peak = torch.cuda.memory_allocated(self.device), torch.cuda.max_memory_allocated(self.device)
                usage = f"{now / 2**30:.2f} GiB of GPU memory allocated, {peak / 2**30:.2f} GiB at the peak"
            print(f"chunk {chunk} is active: {usage}", file=sys.stderr)

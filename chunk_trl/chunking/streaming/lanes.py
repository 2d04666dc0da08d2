"""Copies that run beside the computation: on a CUDA stream of their own, in a thread of their own, or both."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


class Ticket:
    """Stands for some copies. Its future gives their CUDA event, or None if they are done by then."""

    def __init__(self, future: Future[Any], device: torch.device) -> None:
        self._future, self._device = future, device

    def join(self) -> None:
        """What is queued on the current stream from now on comes after the copies."""
        if event := self._future.result():
            torch.cuda.current_stream(self._device).wait_event(event)

    def finish(self) -> None:
        """Return once the copies are done."""
        if event := self._future.result():
            event.synchronize()


class Lane:
    """One direction. A copy to or from memory that is not `pinned` holds up its thread, so it gets another."""

    def __init__(self, device: torch.device, *, pinned: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._worker = None if pinned else ThreadPoolExecutor(1, thread_name_prefix="chunk-weights")

    def copy(self, pairs: list[tuple[Tensor, Tensor]], after: Iterable[Ticket | None] = ()) -> Ticket:
        """Each pair is (target, source). They wait for `after`, and for all that has been asked of the device.

        The device's tensors must outlive a `join` of the ticket, or the allocator would hand their memory on too soon.
        """
        asked = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        work = pairs, [ticket for ticket in after if ticket], asked, torch.is_inference_mode_enabled()
        if self._worker:
            return Ticket(self._worker.submit(self._run, *work), self._device)
        done: Future[Any] = Future()
        done.set_result(self._run(*work))
        return Ticket(done, self._device)

    def _run(self, pairs: list[tuple[Tensor, Tensor]], after: list[Ticket], asked: Any, inference: bool) -> Any:
        with torch.inference_mode(inference), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if self._stream:
                self._stream.wait_event(asked)
            for ticket in after:
                ticket.join()
            while pairs:
                target, source = pairs.pop()
                target.copy_(source, non_blocking=self._worker is None)
            return self._stream.record_event() if self._stream else None


class Waits:
    """Adds up the time for which the computation stands still. On CUDA that takes no wait of its own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._open: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def timed(self) -> Iterator[None]:
        if self._device.type != "cuda":
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        stream = torch.cuda.current_stream(self._device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._open.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))
        self._collect()

    @property
    def seconds(self) -> float:
        if self._open:
            self._open[-1][1].synchronize()
            self._collect()
        return self._seconds

    def _collect(self) -> None:
        while self._open and self._open[0][1].query():
            start, end = self._open.popleft()
            self._seconds += start.elapsed_time(end) / 1000

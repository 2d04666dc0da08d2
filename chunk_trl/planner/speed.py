"""How long a device takes for one call of an operation: from short measurements, or from stated rates."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Protocol

import torch

from chunk_trl.models.widening import Fp32Products
from chunk_trl.planner.simulation.work import Call

_SECONDS_A_PROBE = 0.04
# The most rows and columns of a probe's product, and the bytes that its element-wise call moves: too many for a cache.
_LARGEST = {"cpu": (512, 1024, 2**26), "other": (4096, 4096, 2**28)}
_PYTHON_AROUND_A_CALL = 3  # a model's call beside the probe's bare one; fitted to real steps on a CPU


class Speed(Protocol):
    @property
    def basis(self) -> str:
        """For the reader: where the figures come from."""

    def launch_seconds(self) -> float:
        """What the host spends on any one call."""

    def kernel_seconds(self, call: Call) -> float: ...

    def link_rate(self) -> float:
        """Bytes a second between pinned host memory and the device."""


class StatedCard:
    """About what an RTX 4090 reaches: four fifths of its data sheet."""

    basis = "on a card of 130 TFLOP/s in 16 bits and 800 GB/s"

    def launch_seconds(self) -> float:
        return 10e-6

    def kernel_seconds(self, call: Call) -> float:
        return max(call.flops / (65e12 if call.dtype == torch.float32 else 130e12), call.moved / 800e9)

    def link_rate(self) -> float:
        return 24e9  # PCIe 4.0 x16


@dataclass(frozen=True)
class MeasuredDevice:
    """Products are timed at about the job's shape, `tokens` by `width`, since small ones run at a lower rate."""

    device: torch.device
    tokens: int
    width: int
    widens: bool = False  # every call passes through `Fp32Products`

    @property
    def basis(self) -> str:
        if self.device.type != "cpu":
            return "from a short test of this GPU"
        threads = torch.get_num_threads()
        return f"from a short test of this CPU, on {threads} thread{'s' * (threads > 1)}"

    def launch_seconds(self) -> float:
        return (_PYTHON_AROUND_A_CALL - 1) * _launch(self.device, False) + _launch(self.device, self.widens)

    def kernel_seconds(self, call: Call) -> float:
        rows, columns, moved = _LARGEST["cpu" if self.device.type == "cpu" else "other"]
        seconds = call.moved * _per_byte(self.device, moved)
        if call.dtype:
            seconds += call.flops * _per_flop(self.device, call.dtype, min(self.tokens, rows), min(self.width, columns))
        return seconds + (call.draws and call.draws * _per_draw(self.device))

    def link_rate(self) -> float:
        source = torch.ones(2**26, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        target = torch.empty_like(source, device=self.device)
        return source.nbytes / _usual_seconds(lambda: target.copy_(source, non_blocking=True), self.device)


@cache
def _launch(device: torch.device, widens: bool) -> float:
    start = torch.ones(2, 2, device=device, requires_grad=True)

    @torch.enable_grad()
    def hundred_calls() -> None:
        value = start
        for _ in range(25):
            value = (value * 2).view(2, 2)
        value.sum().backward()

    with Fp32Products() if widens else nullcontext():
        return _usual_seconds(hundred_calls, device) / 100


@cache
def _per_flop(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> float:
    inputs, weight = (_noise(device, rows, width).to(dtype) for rows in (tokens, 2 * width))

    def forward_and_backward() -> object:
        outputs = inputs @ weight.T
        return outputs @ weight, outputs.T @ inputs

    return _usual_seconds(forward_and_backward, device) / (6 * tokens * weight.numel())


@cache
def _per_byte(device: torch.device, moved: int) -> float:
    left, right = (torch.ones(moved // 12, device=device) for _ in range(2))
    return _usual_seconds(lambda: left * right, device) / moved


@cache
def _per_draw(device: torch.device) -> float:
    count = 2**18 if device.type == "cpu" else 2**24
    return _usual_seconds(lambda: _noise(device, count), device) / count


def _noise(device: torch.device, *shape: int) -> torch.Tensor:
    """With a generator of its own, which leaves the run's random numbers alone."""
    return torch.rand(shape, device=device, generator=torch.Generator(device))


def _usual_seconds(action: Callable[[], object], device: torch.device) -> float:
    """The median of a few tries after one to warm up. Time that the CPU gave to other programs is left out."""
    tries: list[float] = []
    repeats = 1 if device.type == "cpu" else 8  # to hide the wait for a card
    while len(tries) < 3 or (sum(tries[1:]) < _SECONDS_A_PROBE and len(tries) < 50):
        began, used = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            action()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        wall, busy = time.perf_counter() - began, time.process_time() - used
        tries.append(min(wall, busy) if device.type == "cpu" and busy else wall)
    return median(tries[1:]) / repeats

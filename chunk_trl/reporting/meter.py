"""Measure a run: time in steps, time waiting for data, tokens, and peak memory."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class Meter(TrainerCallback):
    """Trainer fetches a step's batches just before `on_step_begin`, so the time since the last event is the wait.

    Evaluating, logging and saving count as neither waiting nor stepping.
    """

    def __init__(self) -> None:
        self.waiting = self.stepping = 0.0
        self.tokens = 0
        self._mark = perf_counter()
        self._tokens_before = 0
        self._skipping = False

    @property
    def seconds(self) -> float:
        return self.waiting + self.stepping

    def enclose(self, callbacks: list[TrainerCallback]) -> None:
        """Stand at both ends of a trainer's callbacks, so that their work, a switch of chunks too, is the step's."""
        callbacks[:] = [_BatchArrival(self.end_wait), *callbacks, self]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._tokens_before = state.num_input_tokens_seen
        self._skipping = state.global_step > 0  # a resumed run's first fetch winds through the rows already seen

    def end_wait(self) -> None:
        lap = self._lap()
        self.waiting += 0.0 if self._skipping else lap
        self._skipping = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.stepping += self._lap()
        self.tokens = state.num_input_tokens_seen - self._tokens_before

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._lap()

    on_log = on_evaluate = on_save = on_epoch_begin

    def _lap(self) -> float:
        before, self._mark = self._mark, perf_counter()
        return self._mark - before


class _BatchArrival(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


def reset_peak_memory() -> None:
    """So that a run is not charged with what its process held before it."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):  # Only Linux has this.
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(device: torch.device) -> int:
    """The most that tensors took on a GPU; elsewhere, the most that the whole process held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's ru_maxrss starts at the parent's peak, so it would count the launcher too.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

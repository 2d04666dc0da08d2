"""Holds SIGTERM and Ctrl-C back until the run can save."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist


class StopSignals:
    """Inside the block a signal is only noted. A second Ctrl-C gets through at once. Blocks can be nested."""

    def __init__(self) -> None:
        self._noted = self._depth = 0
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            self._noted, self._process = 0, os.getpid()
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            if self._noted and kind is None:
                self.stop()
            self._restore()

    def arrived(self, device: torch.device, processes: int) -> bool:
        """Whether any process has had a signal. All must ask at the same point, and get the same answer."""
        if processes > 1 and dist.is_initialized():
            noted = torch.tensor(self._noted, device=device)
            dist.all_reduce(noted, dist.ReduceOp.MAX)
            if not (agreed := int(noted)):
                return False
            self._noted = agreed
        return bool(self._noted)

    def stop(self) -> NoReturn:
        """Do what the signal would have done: call the program's own handler, and end."""
        handler = self._handlers.get(self._noted)
        self._restore()
        if callable(handler):
            handler(self._noted, None)
        raise KeyboardInterrupt if self._noted == signal.SIGINT else SystemExit(128 + self._noted)

    def _note(self, number: int, _: Any) -> None:
        if os.getpid() != self._process:  # a forked data loader must outlive the step too
            return
        # A launcher passes on the Ctrl-C that its processes have had from the terminal already.
        if number == self._noted == signal.SIGINT and "LOCAL_RANK" not in os.environ:
            raise KeyboardInterrupt
        if not self._noted:
            again = " Press Ctrl-C again to stop without saving." * (number == signal.SIGINT)
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(
                    2,
                    f"\n{signal.Signals(number).name}: saving as soon as possible, then stopping.{again}\n".encode(),
                )
        self._noted = int(number)

    def _restore(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

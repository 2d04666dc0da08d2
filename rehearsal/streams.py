"""`torch.cuda`'s streams and events, over the clocks of native/order.h."""

import threading
from itertools import zip_longest
from typing import Any

import torch

card = torch.ops.rehearsal
_HOST, _DEFAULT = 0, 1
_thread = threading.local()


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.clock: list[int] = []
        self.seconds, self._timed = 0.0, enable_timing

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self.clock, self.seconds = card.clock_of(stream.number), stream.seconds

    def query(self) -> bool:
        """The slowest card there could be: nothing is over until the host has waited for it."""
        return all(tick <= seen for tick, seen in zip_longest(self.clock, card.clock_of(_HOST), fillvalue=0))

    def synchronize(self) -> None:
        card.wait_for(_HOST, self.clock)

    def elapsed_time(self, end: "Event") -> float:
        if not (self._timed and end._timed and end.query()):
            raise RuntimeError("Both events must be timed, and completed, before calculating elapsed time.")
        return 1000 * (end.seconds - self.seconds)


class Stream:
    """Its time passes only in `sleep`, and while it waits for another stream."""

    def __init__(self, device: Any = None, *, number: int | None = None) -> None:
        self.number, self.device, self.seconds = number or card.new_stream(), torch.device("cuda", 0), 0.0
        self._outer: list[Stream] = []
        _streams.append(self.number)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        card.wait_for(self.number, event.clock)
        self.seconds = max(self.seconds, event.seconds)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> None:
        self._outer.append(current_stream())
        _switch_to(self)

    def __exit__(self, *_: Any) -> None:
        _switch_to(self._outer.pop())


_streams: list[int] = []
DEFAULT = Stream(number=_DEFAULT)


def _switch_to(stream: Stream) -> None:
    _thread.stream = stream
    card.switch_stream(stream.number)


def current_stream(device: Any = None) -> Stream:
    return getattr(_thread, "stream", DEFAULT)


def synchronize(device: Any = None) -> None:
    for number in _streams:
        card.wait_for(_HOST, card.clock_of(number))


def sleep(cycles: int) -> None:
    current_stream().seconds += cycles / 2e9


def take_races() -> list[str]:
    """Those found since the last call."""
    return card.take_races()

"""The few units that are on the device: the one in use, the one that is likely next, and one on its way back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .lanes import Lane, Ticket, Waits


@dataclass(eq=False)
class Home:
    """One weight's values on the host, and its copy on the device while it has one."""

    window: "Window"
    unit: int
    table: bool
    values: Tensor
    pin: Tensor | None = None  # what keeps `values` pinned
    copy: Tensor | None = None
    changed: bool = False
    arrival: Ticket | None = None  # until the computation has waited for it
    read: Ticket | None = None  # the latest copies from and to `values`
    written: Ticket | None = None


@dataclass
class Traffic:
    fetched_bytes: int = 0
    written_bytes: int = 0
    most_bytes: int = 0  # on the device at one time


@dataclass
class _Leaving:
    ticket: Ticket | None = None
    copies: list[Tensor] = field(default_factory=list)


class Window:
    """Units are numbered in forward order. Any other order of use is right too, only not fetched ahead."""

    def __init__(self, device: torch.device, *, pinned: bool, prefetch: bool) -> None:
        self.device, self.waits, self.traffic = device, Waits(device), Traffic()
        self.units: list[list[Home]] = []
        self._in, self._out = Lane(device, pinned=pinned), Lane(device, pinned=pinned)
        self._prefetch = prefetch
        self._current: int | None = None
        self._present: set[int] = set()
        self._leaving = _Leaving()

    @contextmanager
    def using(self, home: Home, view: Tensor, *, write: bool) -> Iterator[Tensor]:
        """A view of `home.values`, on the device. Several may be open at once, of any units."""
        start = int(view.storage_offset() * view.itemsize - home.values.storage_offset() * home.values.itemsize)
        reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        span = slice(start, start + (reach + 1 if view.numel() else 0) * view.itemsize)
        alone = home.table and home.copy is None and span.stop - start < home.values.nbytes
        whole = None if alone else self._fetch_whole(home)
        copy = self._fetch_span(home, span) if whole is None else _bytes(whole)[span]
        yield copy.view(view.dtype).as_strided(view.shape, view.stride())
        if write and whole is not None and home.copy is whole:
            home.changed = True
        elif write:  # some rows of a table, or a weight whose place another unit has taken meanwhile
            self._put_span(home, span, copy)

    def on_host(self, home: Home) -> None:
        """Make `home.values` current, and free to be read or written until the weight's next use."""
        if home.unit in self._present:
            self._evict(home.unit)
        for ticket in filter(None, (home.read, home.written)):
            ticket.finish()
        home.read = home.written = None

    def _fetch_whole(self, home: Home) -> Tensor:
        if home.unit != self._current:
            self._move_to(home.unit)
        if home.arrival:
            with self.waits.timed():
                home.arrival.join()
            home.arrival = None
        assert home.copy is not None
        return home.copy

    def _move_to(self, unit: int) -> None:
        descending = unit + 1 in (self._current, len(self.units)) and unit > 0
        ahead = unit - 1 if descending else unit + 1
        # An embedding is only looked up, so of the tables only the last unit, a head, is worth fetching ahead.
        worth = ahead < len(self.units) and (ahead + 1 == len(self.units) or not self.units[ahead][0].table)
        wanted = [unit, ahead] if self._prefetch and worth else [unit]
        self._see_off()
        for other in self._present - set(wanted):
            self._evict(other)
        for each in wanted:
            if each not in self._present:
                self._begin_fetch(each)
        self._current = unit
        held = [*(home.values for each in self._present for home in self.units[each]), *self._leaving.copies]
        self.traffic.most_bytes = max(self.traffic.most_bytes, sum(tensor.nbytes for tensor in held))

    def _begin_fetch(self, unit: int) -> None:
        # First all the memory, so that a caller who catches a lack of it can go on with a smaller batch.
        with torch.inference_mode(False):  # it may still be here when training goes on
            copies = [torch.empty_like(home.values, device=self.device) for home in self.units[unit]]
        self._present.add(unit)
        for home, copy in zip(self.units[unit], copies, strict=True):
            home.copy = copy
            home.arrival = home.read = self._in.copy([(copy, home.values)], [home.written])
            self.traffic.fetched_bytes += home.values.nbytes

    def _evict(self, unit: int) -> None:
        homes = self.units[unit]
        if changed := [home for home in homes if home.changed]:
            self._send_back(changed, [(home.values, home.copy) for home in changed if home.copy is not None])
        for home in homes:
            if home.arrival:
                with self.waits.timed():
                    home.arrival.join()
            home.copy, home.changed, home.arrival = None, False, None
        self._present.remove(unit)
        if self._current == unit:
            self._current = None

    def _see_off(self) -> None:
        """Free the copies that are on their way back."""
        if self._leaving.ticket:
            with self.waits.timed():
                self._leaving.ticket.join()
        self._leaving = _Leaving()

    def _send_back(self, homes: list[Home], pairs: list[tuple[Tensor, Tensor]]) -> None:
        self._see_off()
        copies = [copy for _, copy in pairs]
        self._leaving = _Leaving(self._out.copy(pairs), copies)
        self.traffic.written_bytes += sum(copy.nbytes for copy in copies)
        for home in homes:
            home.written = self._leaving.ticket

    def _fetch_span(self, home: Home, span: slice) -> Tensor:
        source = _bytes(home.values)[span]
        copy = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        home.read = self._in.copy([(copy, source)], [home.written])
        with self.waits.timed():
            home.read.join()
        self.traffic.fetched_bytes += copy.nbytes
        return copy

    def _put_span(self, home: Home, span: slice, copy: Tensor) -> None:
        if home.unit in self._present:
            self._evict(home.unit)
        self._send_back([home], [(_bytes(home.values)[span], copy)])


def _bytes(values: Tensor) -> Tensor:
    return values.view(-1).view(torch.uint8)

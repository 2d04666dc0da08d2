"""Keeps few pages of mapped weights in this process, so that a model of any size runs in the same resident memory.

The kernel would take such pages back by itself, but only once the machine is short of memory. Nothing here changes a
value, and outside Linux it does nothing. The check's fresh process uses this file, so it imports none of chunk_trl.
"""

import ctypes
import mmap
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

WINDOW_BYTES = 2**28  # pages are given back between modules once there are so many
# And at any moment once there are so many: those of working copies, which costs little, and all.
MOST_SHARED_BYTES, MOST_BYTES = 3 * WINDOW_BYTES // 2, 3 * WINDOW_BYTES
LARGE_BYTES = 2**31  # of weights: a smaller model is not worth the page faults, unless the user says so
_POLL_SECONDS = 0.01
_WILLNEED, _DONTNEED, _PAGEOUT = 3, 4, 21
_READ_AHEAD = 2**20  # the kernel cuts a longer request short
_LINUX = sys.platform == "linux"
# safetensors maps a whole file, private and writable. A library's writable segment starts further into its file.
_PRIVATE_FILE = r"^([0-9a-f]+)-([0-9a-f]+) rw-p 0+ \S+ [1-9]"

_madvise = ctypes.CDLL(None).madvise if _LINUX else None
_shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_lock = threading.Lock()  # a set cannot grow while another thread walks it


def add_shared(storage: torch.UntypedStorage) -> None:
    """Make known a shared mapping of a file."""
    with _lock:
        _shared.add(storage)


def is_shared(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _shared


def private_files() -> list[range]:
    """The addresses at which weight files are mapped as transformers loads them."""
    found = re.findall(_PRIVATE_FILE, _proc("maps"), re.MULTILINE) if _LINUX else []
    return [range(int(start, 16), int(stop, 16)) for start, stop in found]


def is_in(files: list[range], tensor: Tensor) -> bool:
    return tensor.is_cpu and any(tensor.data_ptr() in addresses for addresses in files)


def read_ahead(tensor: Tensor) -> None:
    for start in range(0, tensor.nbytes, _READ_AHEAD):
        _advise(tensor.data_ptr() + start, min(_READ_AHEAD, tensor.nbytes - start), _WILLNEED)


def page_out(tensor: Tensor) -> None:
    """Give back the pages of a mapped tensor that will not be read again."""
    _advise(tensor.data_ptr(), tensor.nbytes, _PAGEOUT)


class PageLimit:
    """In force for as long as this object lives."""

    def __init__(self) -> None:
        self._floor, self._read_only = 0, False
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        if _LINUX:
            self._release(in_step=False)
            threading.Thread(target=_watch, args=[weakref.ref(self)], name="mapped-pages", daemon=True).start()

    def attach(self, model: nn.Module, *, read_only: bool = False) -> None:
        """The model keeps this object alive. `read_only` promises that its weights will not be written to."""
        self._weights.update(weight.untyped_storage() for weight in model.parameters() if type(weight) is nn.Parameter)
        for module in model.modules():
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda *_: self.keep())
        self._read_only = read_only

    def keep(self) -> None:
        """Call it from the thread that uses the weights."""
        if _LINUX and self._beyond(WINDOW_BYTES):
            self._release(in_step=True)

    def _beyond(self, size: int) -> bool:
        return _resident() > self._floor + size

    def _release(self, *, in_step: bool) -> None:
        _release_shared()
        # Dropping a private mapping's pages leaves them in the file cache, but would undo what was written to them.
        # Paging them out loses nothing, whatever another thread does meanwhile, but they must then be read again.
        # So only a mapping is dropped that this thread holds, by a weight in it, and that has not been written to.
        held = list(self._weights) if in_step or self._read_only else []
        unwritten = set(_unwritten()) if held else set()
        for pages in private_files():
            ours = pages.start in unwritten and any(storage.data_ptr() in pages for storage in held)
            _advise(pages.start, len(pages), _DONTNEED if ours else _PAGEOUT)
        self._floor = _resident()


def _release_shared() -> None:
    with _lock:
        storages = list(_shared)  # held, so that none of these addresses comes to mean something else
    for storage in storages:
        _advise(storage.data_ptr(), storage.nbytes(), _DONTNEED)


def _watch(reference: "weakref.ref[PageLimit]") -> None:
    while limit := reference():
        if limit._beyond(MOST_SHARED_BYTES):
            _release_shared()
        if limit._beyond(MOST_BYTES):
            limit._release(in_step=False)
        del limit
        time.sleep(_POLL_SECONDS)


def _unwritten() -> Iterator[int]:
    entry = _PRIVATE_FILE + r"(?s:.*?)^Anonymous: +(\d+)(?s:.*?)^Swap: +(\d+)"
    for start, _, copied, swapped in re.findall(entry, _proc("smaps"), re.MULTILINE):
        if copied == swapped == "0":
            yield int(start, 16)


def _resident() -> int:
    """Bytes of files."""
    return int(_proc("statm").split()[2]) * mmap.PAGESIZE


def _proc(name: str) -> str:
    return Path("/proc/self", name).read_text("latin-1")


def _advise(address: int, size: int, advice: int) -> None:
    if _madvise:
        lead = address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address - lead), ctypes.c_size_t(size + lead), advice)

"""Where a resting chunk's state waits for its next visit: nowhere, in host memory, or on disk."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from chunk_trl.chunking.offload.transfers import Transfers
from chunk_trl.model_folder.checksums import note_written

Resting = dict[str, Tensor]


class Store:
    """`cpu`, and the interface of all stores."""

    keeps = True

    def __init__(self, transfers: Transfers, folder: Path) -> None:
        self.transfers, self.folder = transfers, folder
        self._chunks: dict[int, Resting] = {}

    def make_room(self) -> None:
        """Return once another chunk may be copied to the host."""

    def put(self, chunk: int, resting: Resting) -> None:
        self._chunks[chunk] = resting

    def prefetch(self, chunk: int) -> None:
        """This chunk is the next to be taken."""

    def take(self, chunk: int) -> Resting:
        return self._chunks.pop(chunk)

    def save(self, chunk: int, file: Path) -> None:
        self.transfers.arrival()()
        save_file(self._chunks[chunk], file)

    def load(self, chunk: int, file: Path) -> None:
        self._chunks[chunk] = self._read(file)

    def close(self) -> None:
        self._chunks.clear()

    def _read(self, file: Path) -> Resting:
        # `load_file` only maps the file.
        return {key: self.transfers.stage(value) for key, value in load_file(file).items()}


class ResetStore(Store):
    """`reset`: nothing is put in, so every visit starts with a fresh optimizer."""

    keeps = False


class DiskStore(Store):
    """`disk`: one thread writes and reads in turn, so RAM holds the chunk going out and the one coming in, no more.

    A file is never changed, only unlinked and written anew. That lets checkpoints hold hard links instead of copies.
    """

    def __init__(self, transfers: Transfers, folder: Path) -> None:
        super().__init__(transfers, folder)
        shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
        folder.mkdir(parents=True)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="chunk-store")
        self._writing: Future[None] | None = None
        self._reading: dict[int, Future[Resting]] = {}

    def make_room(self) -> None:
        if self._writing:
            self._writing.result()

    def put(self, chunk: int, resting: Resting) -> None:
        arguments = (self._file(chunk), resting, self.transfers.arrival())
        self._writing = self._worker.submit(_write, *arguments)
        if not self.transfers.settings.async_offload:
            self.make_room()

    def prefetch(self, chunk: int) -> None:
        if chunk not in self._reading:
            self._reading[chunk] = self._worker.submit(self._read, self._file(chunk))

    def take(self, chunk: int) -> Resting:
        self.prefetch(chunk)
        resting = self._reading.pop(chunk).result()
        self._file(chunk).unlink()
        return resting

    def save(self, chunk: int, file: Path) -> None:
        self.make_room()
        _link(self._file(chunk), file)

    def load(self, chunk: int, file: Path) -> None:
        with safe_open(file, "pt"):  # refuses a cut-off file now, rather than at the chunk's next visit
            _link(file, self._file(chunk))

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._reading.clear()
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()

    def _file(self, chunk: int) -> Path:
        return self.folder / f"{chunk}.safetensors"


def _write(file: Path, resting: Resting, wait: Callable[[], None]) -> None:
    wait()
    save_file(resting, file)
    resting.clear()
    note_written(file)  # or each checkpoint would read the whole store


def _link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


STORES: dict[str, type[Store]] = {"reset": ResetStore, "cpu": Store, "disk": DiskStore}

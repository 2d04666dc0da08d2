"""Folders that appear whole or not at all, and folders that never outlive their use or their process."""

import atexit
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from chunk_trl.errors import InputError, RunError

_MARK = ".chunk-trl-partial"


@contextmanager
def _hidden(parent: Path) -> Iterator[Path]:
    owner = f"{_MARK}-{socket.gethostname()}-"
    for old in parent.glob(f"{owner}*"):
        # A killed merge leaves up to a whole model here.
        pid = old.name.removeprefix(owner).partition("-")[0]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{owner}{os.getpid()}-", dir=parent) as folder:
        yield Path(folder)


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
    """A temporary folder on `folder`'s disk if that can be written to: the system's may be too small for a model."""
    parent = folder.resolve().parent
    with _hidden(parent if os.access(parent, os.W_OK) else Path(tempfile.gettempdir())) as scratch:
        yield scratch


def refuse_taken(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder; choose another, or remove it first.")


@contextmanager
def whole_or_absent(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `target` in one rename if the block ends without an error."""
    target = target.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(target.parent, os.W_OK):
            raise PermissionError(f"{target.parent} is read-only")
    except OSError as error:
        raise InputError(f"{target} cannot be created ({error}); choose another output folder.") from error
    try:
        with _hidden(target.parent) as scratch:
            (folder := scratch / "model").mkdir()
            yield folder
            folder.replace(target)
    except OSError as error:
        raise RunError(f"Writing {target} failed ({error}), and nothing was left behind.") from error


def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="chunk-trl-data-")
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)

"""Folders in TMPDIR that last as long as the process."""

import atexit
import os
import shutil
import tempfile


def scratch_folder() -> str:
    folder = tempfile.mkdtemp(prefix="chunk-trl-data-")
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)

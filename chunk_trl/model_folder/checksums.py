"""Checksums of files, by XXH3: it catches damage, not forgery, and runs several times as fast as a disk."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import xxhash

_BLOCK = 2**18  # stays in the processor's cache between the read and the hash
_READ_WHOLE = 4 * 2**30
_SAMPLED_ONE_IN = 64
_WORTH_REMEMBERING = 2**26  # hashing this takes longer than a tick of the file system's clock
_as_written: dict[Path, tuple[tuple[int, ...], str]] = {}


def checksum(path: Path, one_block_in: int = 1) -> str:
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
            if one_block_in > 1:
                file.seek(_BLOCK * (one_block_in - 1), os.SEEK_CUR)
    return digest.hexdigest()


def note_written(path: Path) -> None:
    """Take the checksum of a new file that will never change, while it is still in memory, for `checksum_to_store`."""
    _as_written.pop(path, None)  # the newest note comes last and wins: a freed inode may be used again at once
    _as_written[path] = _identity(path.stat()), checksum(path)


def checksum_to_store(path: Path) -> str:
    """A hard link to a file that `note_written` has seen is not read again."""
    status = path.stat()
    noted = dict(_as_written.copy().values()) if status.st_nlink > 1 else {}
    return noted.get(_identity(status)) or checksum(path)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def recent_checksum(path: Path) -> str:
    """For a file that one process asks about several times: a large one is read again only if it was written to."""
    status = path.stat()
    if status.st_size < _WORTH_REMEMBERING:
        return checksum(path)
    return _remembered(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _remembered(path: Path, *_: int) -> str:
    return checksum(path)


def joint_checksum(files: Sequence[Path]) -> str:
    """Of the files' contents in their order, whatever their names. Beyond 4 GiB in all, of their sizes and a sample."""
    sizes = [file.stat().st_size for file in files]
    one_in = 1 if sum(sizes) <= _READ_WHOLE else _SAMPLED_ONE_IN
    return xxhash.xxh3_64_hexdigest(repr([sizes, [checksum(file, one_in) for file in files]]).encode())

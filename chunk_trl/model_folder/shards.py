"""Safetensors checkpoints, read and written a block of rows at a time.

The library reads and validates the headers. It cannot stream the values: its `pread` back end reads a whole tensor for
any slice, its mapped one holds every page it touched until the file is closed, and its writer needs a whole shard's
tensors at once. The format is a JSON header followed by raw bytes, with no gaps.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files

SHARD_BYTES = 5 * 10**9
BLOCK_ELEMENTS = 2**19

_TORCH_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F8_{code.upper()}": f"float8_{code}" for code in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"},
}
_DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

Declared = tuple[str, tuple[int, ...]]
"""The header's type and shape of a tensor that is handled as plain bytes, such as one of 4 or 6 bits a value."""


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    declared: Declared | None = None

    def blocks(self) -> Iterator[torch.Tensor]:
        return (self.read(first * width, end * width) for first, end, width in row_blocks(self.shape))

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor."""
        total = math.prod(self.shape)
        count = min(total if stop is None else stop, total) - start
        raw = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(raw.numpy().data) != len(raw):
                raise InputError(f"{self.path} was cut short while it was being read.")
        return raw.view(self.dtype)


@dataclass(frozen=True)
class Planned:
    """A tensor to be written. `blocks` yields its elements in order."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[torch.Tensor]]
    declared: Declared | None = None

    @classmethod
    def copy_of(cls, name: str, source: Stored) -> "Planned":
        """The same bits, whatever their type."""
        return cls(name, source.dtype, source.shape, source.blocks, source.declared)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def row_blocks(shape: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """(first row, end row, row width) of blocks small enough to stay in the processor's cache."""
    rows, width = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    step = max(1, BLOCK_ELEMENTS // max(width, 1))
    for first in range(0, rows if width else 0, step):
        yield first, min(first + step, rows), width


def shard_names(index: Path) -> list[str]:
    names = files.read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise InputError(f"{index} does not map weights to files in its own folder; save the model again.")
    return sorted(set(names.values()))


def weight_files(folder: Path) -> list[str]:
    """The safetensors files that transformers would load from `folder`; some of them may be missing."""
    if (folder / files.WEIGHTS).is_file():
        return [files.WEIGHTS]
    return shard_names(folder / files.INDEX) if (folder / files.INDEX).is_file() else []


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            declared = {name: (entry.get_dtype(), tuple(entry.get_shape())) for name, entry in slices.items()}
    except (OSError, SafetensorError) as error:
        reason = "it is cut short" if "incomplete" in str(error) else error
        raise InputError(f"{path} cannot be read ({reason}); download or copy it again.") from error
    sizes = {name: math.prod(shape) * _bits(code) // 8 for name, (code, shape) in declared.items()}
    tensors, offset = {}, path.stat().st_size - sum(sizes.values())
    for name, (code, shape) in declared.items():
        if code in _DTYPES:
            tensors[name] = Stored(path, offset, _DTYPES[code], shape)
        else:
            tensors[name] = Stored(path, offset, torch.uint8, (sizes[name],), (code, shape))
        offset += sizes[name]
    return tensors


def _bits(code: str) -> int:
    """The first number in the name of each of the format's types, but for BOOL."""
    return int(number[0]) if (number := re.search(r"\d+", code)) else 8


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    return {key: stored for name in weight_files(folder) for key, stored in read_header(folder / name).items()}


def checksums(folder: Path) -> dict[str, str]:
    """Of each stored tensor: its dtype, a colon, and a hash of its bytes."""
    sums = {}
    for key, stored in read_checkpoint(folder).items():
        digest = xxhash.xxh3_64()
        for block in stored.blocks():
            digest.update(block.view(torch.uint8).numpy().data)
        sums[key] = f"{_CODES[stored.dtype]}:{digest.hexdigest()}"
    return sums


def commonest_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] += math.prod(tensor.shape)
    return sizes.most_common(1)[0][0]


def _write_shard(path: Path, tensors: list[Planned]) -> None:
    # Widest elements first, so that every tensor is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        span = [end, end := end + tensor.size]
        code, shape = tensor.declared or (_CODES[tensor.dtype], tensor.shape)
        header[tensor.name] = {"dtype": code, "shape": shape, "data_offsets": span}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors:
            for block in tensor.blocks():
                file.write(block.reshape(-1).view(torch.uint8).numpy().data)


def write_checkpoint(folder: Path, tensors: list[Planned]) -> None:
    shards: list[list[Planned]] = [[]]
    filled = 0
    for tensor in tensors:
        if shards[-1] and filled + tensor.size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.size
    if len(shards) == 1:
        _write_shard(folder / files.WEIGHTS, tensors)
        return
    homes = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(folder / name, shard)
        homes.update({tensor.name: name for tensor in shard})
    total = sum(tensor.size for tensor in tensors)
    files.write_json(folder / files.INDEX, {"metadata": {"total_size": total}, "weight_map": homes})

"""Safetensors checkpoints, read and written a block of rows at a time.

The library's own reader maps a file, so every page it touches counts as memory until the file is closed, and its
writer needs a whole shard's tensors at once. The format is a JSON header followed by raw bytes.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files

SHARD_BYTES = 5 * 10**9
BLOCK_ELEMENTS = 2**19

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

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
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > min(size, 10**8):
                raise ValueError("it has no safetensors header")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        if start + max((entry["data_offsets"][1] for entry in header.values()), default=0) > size:
            raise ValueError("it is cut short")
        return {
            name: Stored(path, start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            for name, entry in header.items()
        }
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} cannot be read ({error}); download or copy it again.") from error


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    return {key: stored for name in weight_files(folder) for key, stored in read_header(folder / name).items()}


def commonest_dtype(tensors: Iterable[Stored]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += math.prod(tensor.shape)
    return sizes.most_common(1)[0][0]


def _write_shard(path: Path, tensors: list[Planned]) -> None:
    # Widest elements first, so that every tensor is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        span = [end, end := end + tensor.size]
        header[tensor.name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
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

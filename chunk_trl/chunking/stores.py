"""What becomes of a resting chunk's optimizer state and fp32 master weights."""

from pathlib import Path
from typing import Any, Protocol

import torch

# Slot name -> {"optimizer": its state, "master": its values, where the model's own weights hold fewer bits}.
Resting = dict[str, dict[str, Any]]


class Store(Protocol):
    keeps: bool

    def put(self, chunk: int, resting: Resting) -> None: ...

    def take(self, chunk: int) -> Resting | None: ...

    def save(self, folder: Path) -> list[int]:
        """Write every resting chunk into a checkpoint, and return their numbers."""

    def load(self, folder: Path, chunks: list[int]) -> None: ...


class HostStore:
    """`cpu`: a chunk goes on at each visit exactly where it stopped."""

    keeps = True

    def __init__(self) -> None:
        self._chunks: dict[int, Resting] = {}

    def put(self, chunk: int, resting: Resting) -> None:
        self._chunks[chunk] = resting

    def take(self, chunk: int) -> Resting | None:
        return self._chunks.pop(chunk, None)

    def save(self, folder: Path) -> list[int]:
        for chunk, resting in self._chunks.items():
            torch.save(resting, folder / f"resting-{chunk}.pt")
        return sorted(self._chunks)

    def load(self, folder: Path, chunks: list[int]) -> None:
        self._chunks = {chunk: torch.load(folder / f"resting-{chunk}.pt", weights_only=True) for chunk in chunks}


class ResetStore(HostStore):
    """`reset`: the engine puts nothing in, so every visit starts with a fresh optimizer."""

    keeps = False


STORES: dict[str, type[Store]] = {"reset": ResetStore, "cpu": HostStore}

"""Swaps the chunk slots' state at a switch, and keeps one copy of it across all processes.

A chunk's state is its optimizer state and, over 16-bit weights, its remainder: what the fp32 masters hold beyond the
weights. The first process keeps what all processes share, and broadcasts it. Each keeps its own optimizer shard.
"""

from pathlib import Path

from chunk_trl.chunking.backends import optimizer_state
from chunk_trl.chunking.backends.base import Backend
from chunk_trl.chunking.offload.stores import STORES
from chunk_trl.chunking.offload.transfers import Transfers
from chunk_trl.chunking.slots import DECAYED, UNDECAYED

STORE_FOLDER = "chunk_store"


class StateSwapper:
    def __init__(self, kind: str, backend: Backend, transfers: Transfers, output_dir: Path) -> None:
        self.backend, self.transfers = backend, transfers
        self.keeps = STORES[kind].keeps
        self.held: set[int] = set()
        self._slots = [slot for slot in (DECAYED, UNDECAYED) if slot in backend.slots.sizes]
        self._here = backend.rank == 0 or backend.sharding is not None
        self.store = STORES[kind if self._here else "reset"](transfers, output_dir / STORE_FOLDER / f"{backend.rank}")

    def put(self, chunk: int, *, remainder: bool) -> None:
        """With `remainder`, the masters have had the weights taken off them."""
        self.held.add(chunk)
        if not self._here:
            return
        self.store.make_room()
        resting = {}
        for slot in self._slots:
            if remainder and self.backend.rank == 0:
                resting[f"{slot}.remainder"] = self.transfers.to_host(self.backend.slots.masters[slot])
            with self.transfers.aside():
                for key, value in optimizer_state.tensors(self.backend.state(slot)).items():
                    resting[f"{slot}.{key}"] = self.transfers.to_host(value)
        self.store.put(chunk, resting)

    def take(self, chunk: int, *, remainder: bool) -> None:
        """Give the slots, whose masters hold this chunk's weights, the state that it last had, or a fresh one."""
        if chunk not in self.held:
            with self.transfers.aside():
                for slot in self._slots:
                    optimizer_state.empty(self.backend.state(slot))
            return
        self.held.remove(chunk)
        resting, slots = self.store.take(chunk) if self._here else {}, self.backend.slots
        for slot in self._slots:
            if remainder:
                scratch = slots.gradients[slot]  # unused between steps
                if self.backend.rank == 0:
                    scratch.copy_(resting[f"{slot}.remainder"], non_blocking=True)
                slots.masters[slot].add_(self.backend.broadcast(scratch))
            state = self.backend.state(slot)
            with self.transfers.aside():
                for key, live in optimizer_state.tensors(state).items():
                    value = resting[f"{slot}.{key}"] if self._here else live
                    optimizer_state.restore(
                        state, key, value if self.backend.sharding else self.backend.broadcast(value)
                    )

    def prefetch(self, chunk: int) -> None:
        if self._here and chunk in self.held and self.transfers.settings.enable_prefetch:
            self.store.prefetch(chunk)

    def save(self, folder: Path) -> list[int]:
        for chunk in self.held if self._here else ():
            self.store.save(chunk, self._file(folder, chunk))
        return sorted(self.held)

    def load(self, folder: Path, chunks: list[int]) -> None:
        self.held = set(chunks)
        for chunk in chunks if self._here else ():
            self.store.load(chunk, self._file(folder, chunk))

    def _file(self, folder: Path, chunk: int) -> Path:
        return folder / f"resting-{chunk}-{self.backend.rank}.safetensors"

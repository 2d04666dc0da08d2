"""What checksums cost in a save, for each state store.

    python -m benchmarks.resuming.checksums    # exits 1 if a save waits for them for 5% of its time or more

Checksums are taken in a thread while the files are synced. Two saves differ by more than they cost, so both figures
are shares of one and the same save: how long it waits for that thread, and the thread's CPU time, which is the most
that it could wait with no core to spare. Set TMPDIR to the disk to measure.
"""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from transformers import TrainerCallback

from benchmarks.memory.stores import CHUNKS, MIB, build
from chunk_trl.trainers.checkpoints import files

SAVES = 5


class TimedSaves(TrainerCallback):
    """Saves at every step once the store is full."""

    def __init__(self) -> None:
        self.saves: list[tuple[float, float, float]] = []
        self._checksum, self._sync = files.checksum_to_store, files._sync

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step > CHUNKS
        self._began = self._hashed = self._synced = time.perf_counter()
        self._hashing, self._manifest_is_written = 0.0, False

    def checksum(self, path: Path) -> str:
        began, found = time.thread_time(), self._checksum(path)
        self._hashing += time.thread_time() - began
        self._hashed = time.perf_counter()
        return found

    def sync(self, path: Path) -> None:
        self._sync(path)
        self._manifest_is_written |= path.name == files.MANIFEST
        if not self._manifest_is_written:
            self._synced = time.perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self._began
        self.saves.append((seconds, max(0.0, self._hashed - self._synced) / seconds, self._hashing / seconds))


def main() -> int:
    rows, met = ["| Store | MiB | Save, s | Waiting for checksums | Their CPU time |", "|---|---|---|---|---|"], True
    for state in ("reset", "cpu", "disk"):
        with tempfile.TemporaryDirectory() as folder:
            trainer = build(
                folder, state, 768, 4, max_steps=CHUNKS + SAVES, chunk_update_interval=1, save_total_limit=1
            )
            trainer.add_callback(timed := TimedSaves())
            with patch.multiple(files, checksum_to_store=timed.checksum, _sync=timed.sync):
                trainer.train()
            size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        seconds, waiting, hashing = map(median, zip(*timed.saves, strict=True))
        rows.append(f"| `{state}` | {size // MIB} | {seconds:.2f} | {waiting:.1%} | {hashing:.1%} |")
        met &= waiting < 0.05
    print("\n".join(rows))
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())

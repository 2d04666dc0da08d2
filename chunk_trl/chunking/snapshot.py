"""The engine's part of a checkpoint, in its `chunk_state` folder. docs/formats.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from chunk_trl.chunking.assist.choice import FULL
from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.errors import InputError

FORMAT_VERSION = 3  # 2 has other state for the full-rank assist, and 1 has no such assist
FOLDER = "chunk_state"


@dataclass(frozen=True)
class Snapshot:
    checkpoint: Path
    plan: ChunkPlan
    order: list[str]
    shapes: dict[str, list[int]]
    step: int
    active: int
    resting: list[int]
    steady: list[str]
    assist_scales: list[float]
    sharding: str | None
    format_version: int

    @property
    def has_earlier_assist(self) -> bool:
        """Its full-rank assist is of a release whose running sizes are of no use to this one's."""
        return self.plan.assist_rank == FULL and self.format_version < 3

    @property
    def lacked_full_assist(self) -> bool:
        """It is of a release that gave a sharded run the low-rank assist even when asked for the other."""
        return self.sharding is not None and self.format_version < 3

    def restore(self, engine: ChunkEngine) -> None:
        """Bring a new engine, whose model holds this checkpoint's weights, to where the saved one was."""
        folder = self.checkpoint / FOLDER
        engine.step = self.step
        engine.activate(self.active)
        with _reading(self.checkpoint), safe_open(folder / "slots.safetensors", "pt") as slots:
            engine.swapper.load(folder, self.resting)
            corrections = load_file(folder / "unfold.safetensors")
            for name, master in engine.slots.masters.items():
                master.copy_(slots.get_tensor(name))
            if engine.full_assist and not self.has_earlier_assist:
                saved = load_file(folder / "assist.safetensors")
                for name, tensor in engine.full_assist.whiteners.tensors.items():
                    tensor.copy_(saved[name])
        engine.assist.unfold(self.assist_scales, corrections)


def save_snapshot(engine: ChunkEngine, checkpoint: Path, *, shared_parts: bool) -> None:
    """Every process calls this, since each may hold a shard of the resting state. One writes the `shared_parts`."""
    folder = checkpoint / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    resting = engine.swapper.save(folder)
    if not shared_parts:
        return
    save_file(engine.slots.masters, folder / "slots.safetensors")
    save_file(engine.assist.corrections(), folder / "unfold.safetensors")
    if engine.full_assist:
        save_file(engine.full_assist.whiteners.tensors, folder / "assist.safetensors")
    record = {
        "format_version": FORMAT_VERSION,
        "plan": asdict(engine.plan),
        "order": engine.order,
        "shapes": {name: list(shape) for name, shape in engine.shapes.items()},
        "step": engine.step,
        "active": engine.active,
        "resting": resting,
        "steady": [piece.name for piece in engine.steady],
        "assist_scales": [layer.factors.scale for layer in engine.assist.layers],
        "sharding": engine.backend.sharding,
    }
    (folder / "engine.json").write_text(json.dumps(record))


def read_snapshot(checkpoint: Path) -> Snapshot | None:
    """None if the checkpoint was written without the engine."""
    if not (checkpoint / FOLDER).is_dir():
        return None
    with _reading(checkpoint):
        record = json.loads((checkpoint / FOLDER / "engine.json").read_text())
        version = record["format_version"]
        if version in range(1, FORMAT_VERSION + 1):
            return Snapshot(checkpoint, ChunkPlan(**record.pop("plan")), **record)
    raise InputError(
        f"{checkpoint} has chunk state of format {version}, and this release reads up to {FORMAT_VERSION}; "
        "upgrade chunk-trl to resume it."
    )


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{checkpoint / FOLDER} is damaged or incomplete ({error}); resume from an earlier checkpoint."
        ) from error

"""What a run forgot: how far its model has moved from the base, on a few of the base's samples that never train."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from chunk_trl.errors import RunError
from chunk_trl.planner.replay import PROBE_SAMPLES, ReplayPlan, probe_length
from chunk_trl.trainers.planning import job_of_trainer
from chunk_trl.trainers.replay.samples import Samples
from chunk_trl.trainers.replay.sampling import Author

CHECKPOINT_FILE = "forgetting.safetensors"
_SEED = 1  # odd, as that of no replayed sample is, and the same in all runs, so that their figures compare


def take_probe(trainer: Any, checkpoint: Path | None) -> Samples | None:
    """When training begins. None for a model that starts from scratch or has a task head, and an older checkpoint."""
    args, probe = trainer.args, None
    is_causal = trainer.model.can_generate() and not trainer.model.config.is_encoder_decoder
    if checkpoint and (checkpoint / CHECKPOINT_FILE).is_file():
        probe = Samples.read(checkpoint / CHECKPOINT_FILE)[0]
    elif not checkpoint and is_causal and not getattr(args, "from_scratch", False):
        count = -(-PROBE_SAMPLES // args.world_size)
        job = replace(job_of_trainer(trainer), weights=trainer.chunk_weights)
        try:
            author = Author(trainer, "Writing samples to measure forgetting")
            probe = author.write(ReplayPlan(0, 0, probe_length(job), count, count), _SEED)
        except RunError as error:
            warnings.warn(f"Forgetting is not measured, as {error}", stacklevel=1)
    if probe:
        trainer.checkpoint_files[CHECKPOINT_FILE] = probe.save
    return probe


def measure_forgetting(trainer: Any, probe: Samples) -> dict[str, Any]:
    """For report.json. Every process must call it."""
    return {
        "divergence": Author(trainer).divergence(probe),
        "samples": len(probe),
        "tokens": len(probe.tokens),
        "replay_share": getattr(trainer, "replay_share", 0.0),
    }

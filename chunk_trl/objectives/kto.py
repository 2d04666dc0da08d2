"""Tune a model on answers that are marked as desirable or not."""

from typing import Any

from chunk_trl.data import kto_settings, prepare_kto
from chunk_trl.objectives import Objective
from chunk_trl.trainers.kto import ChunkKTOConfig, ChunkKTOTrainer


def favours_no_desirable_answer(report: dict[str, Any]) -> list[str]:
    """The loss can also fall by moving both kinds of answer alike, if one kind is most of the held-out rows."""
    margin = report.get("metrics", {}).get("reward_margin")
    if margin is not None and margin <= 0:
        return [f"desirable held-out answers gained no more than undesirable ones (reward margin {margin:.3g})"]
    return []


OBJECTIVE = Objective(
    ChunkKTOConfig,
    ChunkKTOTrainer,
    prepare_kto,
    kto_settings,
    objections=favours_no_desirable_answer,
    why_not_scored="would score the model against itself, which always gives 0.5",
    main_flags=("beta B", "desirable_weight W", "undesirable_weight W"),
)

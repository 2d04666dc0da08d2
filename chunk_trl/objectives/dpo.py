"""Tune a model on pairs of a preferred and a rejected answer."""

from chunk_trl.artifacts.objections import prefers_no_chosen_answer
from chunk_trl.data import dpo_settings, prepare_dpo
from chunk_trl.objectives import Objective
from chunk_trl.trainers.dpo import ChunkDPOConfig, ChunkDPOTrainer

OBJECTIVE = Objective(
    ChunkDPOConfig,
    ChunkDPOTrainer,
    prepare_dpo,
    dpo_settings,
    objections=prefers_no_chosen_answer,
    why_not_scored="would score the model against itself, which always gives ln 2",
    main_flags=("beta B", "loss_type NAME..."),
)

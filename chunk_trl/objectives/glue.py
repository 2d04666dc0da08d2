"""Classify or score one or two texts."""

from chunk_trl.objectives import Objective
from chunk_trl.tasks.classification import Classification
from chunk_trl.trainers.plain import ChunkTrainer, ChunkTrainingArguments

OBJECTIVE = Objective(
    ChunkTrainingArguments,
    ChunkTrainer,
    task=Classification,
    main_flags=("task_name NAME", "labels NAME...", "predict_dataset_name DATA"),
)

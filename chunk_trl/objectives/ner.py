"""Tag named entities."""

from chunk_trl.objectives import Objective
from chunk_trl.tasks.tagging import Tagging
from chunk_trl.trainers.plain import ChunkTrainer, ChunkTrainingArguments

OBJECTIVE = Objective(
    ChunkTrainingArguments, ChunkTrainer, task=Tagging, main_flags=("labels NAME...", "predict_dataset_name DATA")
)

"""Answer questions with a span of their context."""

from chunk_trl.objectives import Objective
from chunk_trl.tasks.extraction import Extraction
from chunk_trl.trainers.plain import ChunkQuestionAnsweringTrainer, ChunkTrainingArguments

OBJECTIVE = Objective(
    ChunkTrainingArguments,
    ChunkQuestionAnsweringTrainer,
    task=Extraction,
    main_flags=("doc_stride N", "predict_dataset_name DATA"),
)

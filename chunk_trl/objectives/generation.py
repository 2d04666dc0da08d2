"""Generate a target from a source, such as a summary."""

from chunk_trl.objectives import Objective
from chunk_trl.tasks.generation import Generation
from chunk_trl.trainers.seq2seq import ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments

OBJECTIVE = Objective(
    ChunkSeq2SeqTrainingArguments,
    ChunkSeq2SeqTrainer,
    task=Generation,
    main_flags=("source_prefix TEXT", "max_target_length N", "predict_dataset_name DATA"),
)

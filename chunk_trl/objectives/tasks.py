"""Tune a causal model on a prompted benchmark task."""

from chunk_trl.objectives import Objective
from chunk_trl.tasks.prompted import Prompted
from chunk_trl.trainers.seq2seq import ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments

OBJECTIVE = Objective(
    ChunkSeq2SeqTrainingArguments,
    ChunkSeq2SeqTrainer,
    task=Prompted,
    main_flags=("task_name NAME", "max_target_length N", "predict_dataset_name DATA"),
)

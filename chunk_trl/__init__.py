"""Post-training recipes on TRL. Importing this package registers CURLoRA with PEFT."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# PEFT takes seconds to import, so the `chunk-trl` program registers CURLoRA itself, once it has more to do than help.
if Path(sys.argv[0]).stem != "chunk-trl":
    import_module("chunk_trl.curlora")

# Loaded on first use, so that merging an adapter does not wait for TRL's trainers to import.
_HOMES = {
    "CURLoRAConfig": "chunk_trl.curlora",
    "ChunkArguments": "chunk_trl.trainers.arguments",
    "ChunkUpdateMixin": "chunk_trl.trainers.mixin",
    "ChunkSFTConfig": "chunk_trl.trainers.sft",
    "ChunkSFTTrainer": "chunk_trl.trainers.sft",
    "ChunkDPOConfig": "chunk_trl.trainers.dpo.trainer",
    "ChunkDPOTrainer": "chunk_trl.trainers.dpo.trainer",
    "ChunkKTOConfig": "chunk_trl.trainers.kto",
    "ChunkKTOTrainer": "chunk_trl.trainers.kto",
    "ChunkDistillationConfig": "chunk_trl.objectives.distill",
    "ChunkDistillationTrainer": "chunk_trl.objectives.distill",
    "ChunkGRPOConfig": "chunk_trl.objectives.grpo",
    "ChunkGRPOTrainer": "chunk_trl.objectives.grpo",
    "ChunkPretrainConfig": "chunk_trl.trainers.pretrain",
    "ChunkPretrainTrainer": "chunk_trl.trainers.pretrain",
    "ChunkTrainer": "chunk_trl.trainers.plain",
    "ChunkTrainingArguments": "chunk_trl.trainers.plain",
    "ChunkSeq2SeqTrainer": "chunk_trl.trainers.seq2seq",
    "ChunkSeq2SeqTrainingArguments": "chunk_trl.trainers.seq2seq",
    "ChunkQuestionAnsweringTrainer": "chunk_trl.trainers.plain",
    "run_recipe": "chunk_trl.api.recipe",
    "inspect_data": "chunk_trl.api.inspection",
    "plan_run": "chunk_trl.api.plan",
    "evaluate_model": "chunk_trl.api.evaluation",
    "export_gguf": "chunk_trl.api.export",
    "MergeAndPushCallback": "chunk_trl.launch.gate",
    "check_model": "chunk_trl.artifacts.check.check_model",
    "merge_adapter": "chunk_trl.artifacts.merge.merge_adapter",
    "publish": "chunk_trl.hub.publish",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'chunk_trl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

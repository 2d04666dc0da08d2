"""Users' programs import these. Removing or moving one needs an upgrade step in CHANGELOG.md."""

import pytest

import chunk_trl
from chunk_trl import data
from chunk_trl.errors import InputError, RunError

PUBLIC = {
    chunk_trl: """
        ChunkArguments ChunkUpdateMixin CURLoRAConfig MergeAndPushCallback
        ChunkSFTConfig ChunkSFTTrainer ChunkDPOConfig ChunkDPOTrainer ChunkPretrainConfig ChunkPretrainTrainer
        ChunkKTOConfig ChunkKTOTrainer ChunkGRPOConfig ChunkGRPOTrainer
        ChunkDistillationConfig ChunkDistillationTrainer
        ChunkTrainingArguments ChunkTrainer ChunkSeq2SeqTrainingArguments ChunkSeq2SeqTrainer
        ChunkQuestionAnsweringTrainer
        run_recipe inspect_data plan_run evaluate_model export_gguf check_model merge_adapter publish
    """,
    data: """
        DataArguments Inspection PreparedData
        prepare_sft sft_settings prepare_dpo dpo_settings prepare_pretrain pretrain_settings prepare_kto kto_settings
    """,
}


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names_are_these_and_each_can_be_imported(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module].split())
    assert [getattr(module, name).__name__ for name in module.__all__] == module.__all__


def test_the_errors_are_caught_by_pythons_own_kinds():
    assert issubclass(InputError, ValueError) and issubclass(RunError, RuntimeError)

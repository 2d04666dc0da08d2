from dataclasses import dataclass, replace

import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainingArguments
from trl import KTOConfig, RewardConfig

from chunk_trl import ChunkArguments, ChunkDPOConfig, ChunkPretrainConfig, ChunkSFTConfig
from chunk_trl.planner.objective import DPO, KTO, OTHER, REWARD, SFT, objective_of
from chunk_trl.planner.trace import trace
from chunk_trl.trainers.workload import describe_job
from tests.tiny import tiny_model


def chunked(stock):
    return dataclass(type("Mine", (ChunkArguments, stock), {}))


def job_for(stock, **lengths):
    rows = Dataset.from_list([{name: [5] * length for name, length in lengths.items()}] * 4)
    return describe_job(chunked(stock)(per_device_train_batch_size=4), tiny_model().config, rows, None, 1)


def test_the_most_specific_class_of_the_arguments_names_the_objective():
    kinds = [ChunkSFTConfig, ChunkPretrainConfig, ChunkDPOConfig, *map(chunked, (KTOConfig, RewardConfig))]
    pretrain = replace(SFT, name="pretrain", title="pretraining")
    assert [objective_of(kind()) for kind in kinds] == [SFT, pretrain, DPO, KTO, REWARD]
    assert objective_of(chunked(TrainingArguments)()) == OTHER


@pytest.mark.parametrize(
    "stock, lengths, length, tokens",
    [
        (KTOConfig, dict(prompt_ids=10, completion_ids=7), 17, 4 * 17),
        (RewardConfig, dict(chosen_ids=10, rejected_ids=12), 12, 8 * 12),
        (TrainingArguments, dict(chosen_input_ids=10, rejected_input_ids=12), 12, 8 * 12),
        (TrainingArguments, dict(pixels=3), 1024, 4 * 1024),
    ],
)
def test_the_batch_is_read_from_each_trainers_own_columns(stock, lengths, length, tokens):
    job = job_for(stock, **lengths)
    assert (job.batch.length, job.tokens_per_step) == (length, tokens)


def test_a_reward_model_is_traced_on_both_sides_of_a_pair():
    job = job_for(RewardConfig, chosen_ids=60, rejected_ids=60)
    job = replace(job, build=AutoModelForSequenceClassification.from_config)
    single = replace(job, objective=replace(REWARD, columns=OTHER.columns))
    pair, one = (trace(each, 1, False, on_gpu=True).parts["activations"] for each in (job, single))
    assert pair == pytest.approx(2 * one, rel=0.05)


def test_kto_is_traced_with_its_reference_and_no_whole_logits():
    job = replace(job_for(KTOConfig, prompt_ids=30, completion_ids=30), reference_model=True)
    alone = trace(replace(job, reference_model=False, objective=SFT), 2, False, on_gpu=True)
    peak = trace(job, 2, False, on_gpu=True)
    assert peak.parts["weights"] == 2 * alone.parts["weights"] and peak.total > alone.total + alone.parts["weights"]

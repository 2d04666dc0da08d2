import numpy as np
import pytest

from chunk_trl import ChunkDPOConfig, ChunkSFTConfig
from chunk_trl.trainers.workload import describe_job
from tests.tiny import tiny_model


def test_the_usual_batch_is_the_mean_of_random_padded_batches():
    draw = np.random.default_rng(0)
    lengths = draw.integers(10, 300, 200)
    rows = [{"input_ids": [5] * size, "labels": [-100] * (size - 10) + [5] * 10} for size in lengths]
    usual = describe_job(ChunkSFTConfig(per_device_train_batch_size=4), None, rows, None, 1).usual
    assert usual.length == pytest.approx(draw.choice(lengths, (20_000, 4)).max(1).mean(), rel=0.01)
    assert usual.scored * usual.length == pytest.approx(10, rel=0.15)


def test_a_pair_pays_for_its_prompt_once_and_for_one_reference_pass():
    pairs = [{"prompt_ids": [5] * 80, "chosen_ids": [5] * 10, "rejected_ids": [5] * 10}] * 12
    args = ChunkDPOConfig(per_device_train_batch_size=3, num_train_epochs=5)
    job = describe_job(args, tiny_model().config, pairs, None, 1)
    assert (job.batch.length, 2 * job.usual.length, job.scored_batches) == (90, 100, 4)

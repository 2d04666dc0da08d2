import random
from dataclasses import replace

import pytest

from chunk_trl.planner import replay
from chunk_trl.planner.choice import choose
from chunk_trl.planner.duration import estimate
from chunk_trl.planner.job import GIB, Batch, Job, Machine
from tests.tiny import tiny_model

CONFIG = tiny_model(hidden_size=64).config


def job_of(rows, length, steps, **fields):
    return Job(CONFIG, Batch(rows, length), steps, rows * length, **{"replay_share": "auto"} | fields)


def test_auto_never_plans_more_than_its_share_of_the_time():
    draw, replayed = random.Random(0), 0
    for _ in range(300):
        sizes = draw.choice([1, 2, 8]), draw.randint(16, 4096), int(10 ** draw.uniform(0, 4))
        job = job_of(*sizes, on_gpu=draw.random() < 0.5, weights=draw.choice(["device", "disk"]))
        if job.replay:
            replayed += job.replay.tokens > 0
            assert job.replay.tokens / job.tokens_per_step + replay.sampling_steps(job) / job.steps < 0.21
    assert 50 < replayed < 250


def test_a_short_run_gets_less_unless_replay_is_asked_for():
    assert job_of(4, 128, 1).replay is None
    assert job_of(4, 128, 8).replay.samples == 0
    assert 0 < job_of(4, 128, 32).replay.samples < job_of(4, 128, 1000).replay.samples
    assert job_of(4, 128, 1, replay_share=0.2).replay.tokens == pytest.approx(128)
    assert job_of(4, 128, 1, must_replay=True).replay.samples == replay.FEWEST_SAMPLES


@pytest.mark.parametrize(("rows", "length", "rides"), [(4, 128, True), (1, 2048, False)])
def test_the_plan_counts_the_samples_time_and_the_room_that_they_take(rows, length, rides):
    job = job_of(rows, length, 200, assist_rank="full", chunk_num=4, batch_tokens=None)
    held, free = (choose(each, Machine(64 * GIB, 24 * GIB)) for each in (job, replace(job, replay_share=0)))
    assert held.batch_tokens - free.batch_tokens == rides * job.replay.room
    assert (held.job.replay_pass is None) == rides
    assert held.device_bytes > free.device_bytes
    assert estimate(held).step > estimate(free).step and estimate(held).scoring > estimate(free).scoring

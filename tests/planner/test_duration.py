from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from chunk_trl.planner.choice import choose
from chunk_trl.planner.duration import estimate
from chunk_trl.planner.job import GIB, Batch, Job, Machine
from chunk_trl.planner.simulation.fake_tensors import FakeTensors
from chunk_trl.planner.trace import trace, trace_effort

DEEP = LlamaConfig(vocab_size=256, hidden_size=4096, intermediate_size=16384, num_hidden_layers=8)
JOB = Job(DEEP, Batch(1, 256), 100, 256, dtype=torch.bfloat16, checkpointing=False)
WEIGHTS = 8 * 16 * 4096**2
CARD = Machine(64 * GIB, 80 * GIB)


def forward_passes(job, chunk_num, checkpointing=False):
    step = trace_effort(job, chunk_num, 1, checkpointing, True, False).step
    return sum(share * count * call.flops for share, work in step for call, count in work.items()) / (2 * WEIGHTS * 256)


def test_a_step_is_as_many_forward_passes_as_arithmetic_gives():
    dense = replace(JOB, chunked=False)
    assert forward_passes(dense, 1) == pytest.approx(3, rel=0.02)
    assert forward_passes(replace(dense, accumulation=2), 1) == pytest.approx(6, rel=0.02)
    # Backward crosses 5/8 of the layers on average, and takes the gradients of a quarter of the weights.
    assert forward_passes(JOB, 4) == pytest.approx(1 + 5 / 8 + 1 / 4, rel=0.04)


def test_whitening_each_shape_once_changes_neither_the_work_nor_the_peak(monkeypatch):
    config = LlamaConfig(vocab_size=256, hidden_size=512, intermediate_size=512, num_hidden_layers=2)
    job = replace(JOB, config=config, batch=Batch(1, 4), assist_rank="full", suits_full_assist=True)

    def traced():
        step = trace_effort(job, 64, 1, False, True, False).step
        return trace(job, 64, False, True), [+work for _, work in step]

    once = traced()
    monkeypatch.setattr(FakeTensors, "once_per_shape", lambda memory, method: method)
    assert once == traced()


def test_an_absent_card_gets_the_stated_rate_and_scoring_comes_on_top():
    job = replace(JOB, chunked=False, batch=Batch(16, 512), scored_batches=30)
    found, products = estimate(choose(job, CARD)), 6 * WEIGHTS * 16 * 512 / 140e12
    assert products < found.step < 1.5 * products and "140 TFLOP/s" in found.basis
    assert found.total == pytest.approx(100 * found.step + 10 * found.step, rel=0.02)


def test_timing_this_cpu_draws_no_random_number_of_the_run():
    small = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    before = torch.get_rng_state()
    found = estimate(choose(replace(JOB, config=small, chunk_num=2), Machine(64 * GIB)))
    assert found.total > 0 and "this CPU" in found.basis and torch.equal(torch.get_rng_state(), before)

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig

from chunk_trl.planner.job import Batch, Job
from chunk_trl.planner.simulation import repeats
from chunk_trl.planner.trace import trace, trace_effort
from tests.tiny import tiny_model

LORA = LoraConfig(target_modules="all-linear")


def deep(family, **settings):
    config = tiny_model(family, num_hidden_layers=8, hidden_size=64, sliding_window=16).config
    return Job(config, Batch(2, 32), 100, 64, dtype=torch.bfloat16, **settings)


@pytest.mark.parametrize(
    "family, chunk_num, checkpointing, settings",
    [
        ("llama", 3, True, dict(assist_rank=4)),
        ("llama_tied", 3, True, dict(assist_rank="full")),
        ("gemma2", 1, False, dict(chunked=False)),
        ("mixtral", 2, False, {}),
        ("gpt2", 1, False, dict(adapter=LORA, freeze_layers=("0-2",))),
    ],
)
def test_a_few_layers_hold_and_compute_as_much_as_all(monkeypatch, family, chunk_num, checkpointing, settings):
    def traced():
        step = trace_effort(job, chunk_num, 1, checkpointing, True, False).step
        flops = sum(share * count * call.flops for share, work in step for call, count in work.items())
        return trace(job, chunk_num, checkpointing, True).total, flops

    job, stood_in, stand_in = deep(family, **settings), [], repeats._Stack._stand_in
    monkeypatch.setattr(repeats._Stack, "_stand_in", lambda *args: stood_in.append(args[1]) or stand_in(*args))
    few = traced()
    assert stood_in
    monkeypatch.setattr(repeats, "_FEWEST_LAYERS", 99)
    assert few == pytest.approx(traced(), rel=0.005)


def test_a_model_whose_layers_cannot_be_skipped_is_traced_whole(monkeypatch):
    job = replace(deep("llama"), chunked=False)
    expected = trace(job, 1, False, True).total
    monkeypatch.setattr(repeats._Stack, "_stand_in", lambda *_: {}["another layer's keys"])
    assert trace(job, 1, False, True).total == pytest.approx(expected, rel=0.005)

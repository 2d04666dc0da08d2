from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig

from chunk_trl.errors import InputError
from chunk_trl.planner import needs
from chunk_trl.planner.choice import choose
from chunk_trl.planner.job import GIB, Batch, Job, Machine
from chunk_trl.planner.objective import DPO, SFT

LLAMA_3_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
# Two layers keep a trace short; they are wide, so that the sizes are those of a card.
WIDE = LlamaConfig(vocab_size=1024, hidden_size=8192, intermediate_size=28672, num_hidden_layers=2)
JOB = Job(WIDE, Batch(1, 256), 1000, 256, dtype=torch.bfloat16, autocast=torch.bfloat16)


def card(size, **rest):
    return Machine(32 * GIB, int(size * GIB), **rest)


@pytest.mark.parametrize("objective, length, chunk_num, assist", [(SFT, 2048, None, "full"), (DPO, 1024, 24, 16)])
def test_an_8b_fits_22_gib_and_32_of_host_memory(objective, length, chunk_num, assist):
    job = replace(
        JOB, config=LLAMA_3_8B, objective=objective, batch=Batch(1, length), assist_rank=assist, checkpointing=True
    )
    choice = choose(replace(job, chunk_num=chunk_num), card(24))
    assert (
        choice.fits
        and (16 if assist == "full" else 21) * GIB < choice.device_bytes <= 22 * GIB
        and choice.host_bytes < 32 * GIB
    )
    assert choice.parts["weights"] == pytest.approx(2 * 8_030_261_248, rel=1e-6)


@pytest.mark.parametrize("size", [9, 80])
def test_auto_takes_the_fewest_chunks_that_fit(size):
    choice = choose(JOB, card(size))
    assert choice.fits and (choice.chunk_num == 1) == (size == 80) and choice.state == "reset"
    if choice.chunk_num > 1:
        fewer = replace(JOB, chunk_num=choice.chunk_num - 1, checkpointing=choice.checkpointing)
        assert not choose(fewer, card(size)).fits


def test_checkpointing_is_on_only_when_it_saves_half_the_chunks():
    deep = replace(JOB, config=LlamaConfig(vocab_size=1024, num_hidden_layers=6))
    assert not choose(deep, card(10)).checkpointing
    long = replace(deep, batch=Batch(1, 5000))
    on, off = choose(long, card(10)), choose(replace(long, checkpointing=False), card(10))
    assert on.checkpointing and off.fits_device and off.chunk_num > 2 * on.chunk_num


def test_kept_state_is_charged_to_the_host_or_the_disk_and_lengthens_the_visit():
    job = replace(JOB, chunk_num=8, checkpointing=True)
    reset, cpu, disk = (choose(replace(job, state=state), card(24)) for state in ("reset", "cpu", "disk"))
    state = 12 * reset.sizes.trainable
    assert state <= cpu.host_bytes - reset.host_bytes < 1.2 * state
    assert disk.host_bytes - reset.host_bytes == pytest.approx(state / 4)
    assert disk.disk_bytes - reset.disk_bytes == state
    assert reset.interval < cpu.interval <= disk.interval <= job.steps // 16


def test_a_visit_always_leaves_room_for_a_cycle():
    for steps in (5, 6, 79, 1000, 10**6):
        assert all(5 * needs.visit_length(steps, 5, paying) <= steps for paying in (1, 40, 10**9))


def test_only_engines_that_split_the_weights_need_less_for_them():
    job = replace(JOB, config=LlamaConfig(vocab_size=1024, num_hidden_layers=8), chunk_num=8, checkpointing=True)
    single, ddp, zero2, zero3 = (
        choose(job, card(80, engine=engine, devices=4)).parts for engine in ("single", "ddp", "zero2", "zero3")
    )
    assert single["weights"] == ddp["weights"] == zero2["weights"] == pytest.approx(2 * zero3["weights"], rel=0.02)
    assert ddp["chunk"] == pytest.approx(single["chunk"] * 20 / 16, rel=0.01)


def test_a_chunk_stays_within_what_bitsandbytes_can_count():
    job = replace(JOB, config=LLAMA_3_8B, optimizer="paged_adamw_8bit", checkpointing=False)
    assert choose(job, card(500)).chunk_num == 4
    with pytest.raises(InputError, match="Set chunk_num to 4 or more"):
        choose(replace(job, chunk_num=3), card(500))

from dataclasses import replace

import torch
from transformers import LlamaConfig

from chunk_trl import CURLoRAConfig
from chunk_trl.planner.advice import NF4_BITS, changes_that_fit
from chunk_trl.planner.choice import choose
from chunk_trl.planner.job import GIB, Batch, Job, Machine
from chunk_trl.planner.needs import GPU_RESERVE

WIDE = LlamaConfig(vocab_size=1024, hidden_size=2048, intermediate_size=8192, num_hidden_layers=2)
JOB = Job(WIDE, Batch(1, 128), 1000, 128, dtype=torch.bfloat16, checkpointing=True)


def advice(job, room):
    return [change.flags for change in changes_that_fit(choose(job, Machine(32 * GIB, GPU_RESERVE + room)))]


def peak(job):
    return choose(job, Machine(32 * GIB, 80 * GIB)).device_bytes


def test_what_costs_no_quality_is_listed_first():
    job = replace(JOB, batch=Batch(8, 1024), chunk_num=2, dtype=torch.float32)
    first_flags = [flags.split()[0] for flags in advice(job, peak(job) - 1)]
    assert first_flags == ["--per_device_train_batch_size", "--chunk_weights", "--dtype", "--chunk_num"]


def test_qlora_is_advised_where_it_is_smaller_than_four_bit_curlora():
    curlora = replace(JOB, adapter=CURLoRAConfig(task_type="CAUSAL_LM"))
    room = peak(replace(curlora, bits=NF4_BITS))
    assert advice(JOB, room) == advice(curlora, room) == ["--peft_type lora --load_in_4bit"]
    assert advice(replace(curlora, bits=NF4_BITS), room - 1) == ["--peft_type lora"]

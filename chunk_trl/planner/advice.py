"""Other ways to run a job: the changes that would make it fit, and other methods to compare it with. All traced."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from peft import LoraConfig

from chunk_trl.curlora import CURLoRAConfig
from chunk_trl.planner.choice import MOST_CHUNKS, Choice, choose
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.trace import TraceError

NF4_BITS = 4.5  # with an fp32 scale for each 64 weights
_SHORTEST = 128


@dataclass(frozen=True)
class Alternative:
    method: str
    checkpointing: bool
    device_peak_bytes: int
    fits: bool


def changes_that_fit(choice: Choice) -> list[str]:
    """Flags of which each line is enough on its own."""
    job, machine = choice.job, choice.machine
    if choice.fits_device and choice.fits_host:
        return [f"--max_steps {choice.chunk_num} or more"]
    found = [flags for flags, changed in _single_changes(choice) if _fits(changed, machine)]
    # Then what changes the result: shorter rows or an adapter, on top of every harmless change.
    lean, harmless = job, []
    while step := next(_single_changes(replace(choice, job=lean)), None):
        harmless.append(step[0])
        lean = step[1]
    if not found and len(harmless) > 1 and _fits(lean, machine):
        found.append(" ".join(harmless))
    if found:
        return found
    for group in (_shorter(lean), _adapters(lean)):
        if flags := next((flags for flags, changed in group if _fits(changed, machine)), None):
            unwanted = ("--chunk_assist_rank",) if "--peft_type" in flags else ()
            found.append(" ".join([*(flag for flag in harmless if not flag.startswith(unwanted)), flags]))
    return found


def _single_changes(choice: Choice) -> Iterator[tuple[str, Job]]:
    job = choice.job
    if not job.chunked:
        yield "--chunk_tuning true", replace(job, chunked=True, reference_model=False)
    if job.chunk_num:
        yield "--chunk_num auto", replace(job, chunk_num=None)
    if job.checkpointing is False and choice.sizes.can_checkpoint:
        yield "--activation_checkpointing true", replace(job, checkpointing=True)
    if job.state == "cpu":
        yield "--chunk_state disk", replace(job, state="disk")
    if job.dtype == torch.float32:
        yield "--dtype bfloat16", replace(job, dtype=torch.bfloat16)
    if job.batch.rows > 1:
        flags = f"--per_device_train_batch_size 1 --gradient_accumulation_steps {job.batch.rows * job.accumulation}"
        held_out = job.held_out and replace(job.held_out, rows=1)
        flags += " --per_device_eval_batch_size 1" * (held_out != job.held_out)
        single = replace(job.batch, rows=1)
        yield flags, replace(job, batch=single, held_out=held_out, accumulation=job.batch.rows * job.accumulation)
    elif job.held_out and job.held_out.rows > 1:
        yield "--per_device_eval_batch_size 1", replace(job, held_out=replace(job.held_out, rows=1))
    if job.assist_rank and job.adapter is None:
        yield "--chunk_assist_rank 0", replace(job, assist_rank=0)


def _shorter(job: Job) -> Iterator[tuple[str, Job]]:
    def cut(length: int) -> Job:
        held_out = job.held_out and replace(job.held_out, length=min(length, job.held_out.length))
        return replace(job, batch=replace(job.batch, length=length), held_out=held_out)

    lengths = [2**power for power in range((job.batch.length - 1).bit_length() - 1, 0, -1) if 2**power >= _SHORTEST]
    return ((f"--max_length {length}", cut(length)) for length in lengths)


def _adapters(job: Job) -> Iterator[tuple[str, Job]]:
    flags = ""
    if job.adapter is None:
        flags, job = "--peft_type curlora ", replace(job, adapter=CURLoRAConfig(task_type=job.objective.peft_task))
        yield flags.strip(), job
    if not job.bits:
        yield f"{flags}--load_in_4bit", replace(job, bits=NF4_BITS)


def _fits(job: Job, machine: Machine) -> bool:
    """One trace tells, at the leanest settings that `auto` could take."""
    most = None if job.adapter is not None else min(MOST_CHUNKS, job.steps)
    leanest = replace(job, chunk_num=job.chunk_num or most, checkpointing=job.checkpointing is not False)
    with suppress(TraceError):
        return choose(leanest, machine).fits
    return False


def alternatives(job: Job, machine: Machine) -> list[Alternative]:
    """Each method at its defaults, with the job's batch and precision. One that this model cannot take is left out."""
    job = replace(job, adapter=None, bits=None, reference_model=False, chunked=True, chunk_num=None, state=None)
    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, task_type=job.objective.peft_task)
    curlora = CURLoRAConfig(task_type=job.objective.peft_task)
    methods = {
        "dense": replace(job, chunked=False),
        "lora": replace(job, adapter=lora),
        "qlora": replace(job, adapter=lora, bits=NF4_BITS),
        "curlora": replace(job, adapter=curlora),
        "curlora_4bit": replace(job, adapter=curlora, bits=NF4_BITS),
    }
    found = []
    for name, method in methods.items():
        for checkpointing in (True, False):
            with suppress(TraceError):
                choice = choose(replace(method, checkpointing=checkpointing), machine)
                found.append(Alternative(name, checkpointing, choice.device_bytes, choice.fits))
    return found

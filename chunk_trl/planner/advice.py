"""Other ways to run a job: the changes that would make it fit, and other methods to compare it with. All traced."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from peft import LoraConfig

from chunk_trl.chunking.assist.choice import FULL
from chunk_trl.chunking.streaming.units import CPU, DEVICE, DISK
from chunk_trl.curlora import CURLoRAConfig
from chunk_trl.errors import InputError
from chunk_trl.planner.choice import MOST_CHUNKS, Choice, choose
from chunk_trl.planner.job import Generation, Job, Machine
from chunk_trl.planner.trace import TraceError

NF4_BITS = 4.5  # with an fp32 scale for each 64 weights
_SHORTEST = 128
_FREE = "learns the same"


@dataclass(frozen=True)
class Alternative:
    method: str
    checkpointing: bool
    device_peak_bytes: int
    fits: bool


@dataclass(frozen=True)
class Change:
    flags: str
    cost: str  # in quality
    job: Job


def changes_that_fit(choice: Choice) -> list[Change]:
    """Each is enough on its own. The one that costs least in quality comes first."""
    job, machine, can_checkpoint = choice.job, choice.machine, choice.sizes.can_checkpoint
    if choice.has_room:
        return [Change(f"--max_steps {choice.chunk_num} or more", "a longer run", job)]
    single = (*_cheap_changes(job, can_checkpoint), *_streamed(job, machine))
    if found := [change for change in single if _fits(change.job, machine)]:
        return sorted(found, key=lambda change: not change.cost.startswith(_FREE))
    lean, count = Change("", _FREE, job), 0
    while change := next(_cheap_changes(lean.job, can_checkpoint), None):
        lean, count = _joined(lean, change), count + 1
        if count > 1 and _fits(lean.job, machine):
            return [lean]
    for group in (_adapters(lean.job), _without_assist(lean.job), _shorter(lean.job)):
        if change := next((change for change in group if _fits(change.job, machine)), None):
            found.append(_joined(lean, change))
    return found


def _joined(first: Change, dearer: Change) -> Change:
    earlier = re.sub(rf"{dearer.flags.split()[0]} \d+ ?", "", first.flags)  # a count may be lowered twice
    return Change(f"{earlier.strip()} {dearer.flags}".strip(), dearer.cost, dearer.job)


def _cheap_changes(job: Job, can_checkpoint: bool) -> Iterator[Change]:
    """Those after which the same weights train on the same data, the cheapest first."""
    if job.checkpointing is False and can_checkpoint:
        yield Change("--activation_checkpointing true", _FREE, replace(job, checkpointing=True))
    if job.state == "cpu":
        yield Change("--chunk_state disk", _FREE, replace(job, state="disk"))
    held_out = job.held_out and replace(job.held_out, rows=1)
    one_held_out = " --per_device_eval_batch_size 1" * (held_out != job.held_out)
    if job.pass_rows and job.batch_tokens:
        yield Change("--chunk_batch_tokens auto", _FREE, replace(job, batch_tokens=None))
    if job.batch.rows > job.objective.fewest_rows and not job.pass_rows:
        least = replace(job.in_least_batches(job.rows_per_step), held_out=held_out)
        flags = f"--per_device_train_batch_size {least.batch.rows} --gradient_accumulation_steps {least.accumulation}"
        yield Change(flags + one_held_out, _FREE, least)
    elif one_held_out:
        yield Change(one_held_out.strip(), _FREE, replace(job, held_out=held_out))
    # Dense training has no fp32 master to make bf16 weights safe.
    if job.dtype == torch.float32 and (job.chunked or job.adapter is not None):
        yield Change("--dtype bfloat16", "learns nearly the same", replace(job, dtype=torch.bfloat16))
    if job.chunk_num:
        is_free = job.assist_rank_with(job.chunk_num) == FULL
        cost = _FREE if is_free else "more chunks learn a little less a step"
        yield Change("--chunk_num auto", cost, replace(job, chunk_num=None))
    if job.teachers and not (job.streams_teacher or any(teacher.bits for teacher in job.teachers)):
        yield Change("--stream_teacher true", f"{_FREE}, more slowly", replace(job, streams_teacher=True))
    elif job.teachers and not job.streams_teacher and all(teacher.bits == NF4_BITS for teacher in job.teachers):
        whole = replace(job, teachers=tuple(replace(each, bits=None) for each in job.teachers), streams_teacher=True)
        yield Change("--teacher_load_in_4bit false --stream_teacher true", f"{_FREE}, more slowly", whole)
    if not job.chunked:
        chunked = replace(job, chunked=True, reference_model=False)
        yield Change("--chunk_tuning true", "chunks learn a little less a step", chunked)
    if job.generation and (fewer := job.generation.at_once // 2):
        yield Change(f"--answers_at_once {fewer}", f"{_FREE}, more slowly", job.answering(fewer))


def _streamed(job: Job, machine: Machine) -> Iterator[Change]:
    place = CPU if machine.on_gpu and job.weights == DEVICE else DISK
    if job.weights != place and machine.engine == "single" and job.can_stream:
        yield Change(f"--chunk_weights {place}", f"{_FREE}, more slowly", replace(job, weights=place, kept_bytes=0))


def _adapters(job: Job) -> Iterator[Change]:
    """LoRA first. CURLoRA learns less, so it is advised only where it fits and QLoRA does not."""
    less, rounded = "an adapter learns less of what is new", "an adapter, on weights rounded to 4 bits"
    four_bits = " --load_in_4bit" * (not job.bits)
    quantized = replace(job, bits=job.bits or NF4_BITS, weights=DEVICE)
    if job.adapter is None:
        yield Change("--peft_type lora", less, replace(job, adapter=_lora(job)))
    if job.adapter is None or isinstance(job.adapter, CURLoRAConfig):
        yield Change(f"--peft_type lora{four_bits}", rounded, replace(quantized, adapter=_lora(job)))
    if job.adapter is None:
        yield Change(f"--peft_type curlora{four_bits}", rounded, replace(quantized, adapter=_curlora(job)))
    elif four_bits:
        yield Change(four_bits.strip(), rounded, quantized)


def _without_assist(job: Job) -> Iterator[Change]:
    if job.assist_rank and job.adapter is None:
        yield Change("--chunk_assist_rank 0", "resting weights do not learn", replace(job, assist_rank=0))


def _shorter(job: Job) -> Iterator[Change]:
    if job.generation:
        yield from _shorter_answers(job, job.generation)
        return
    for power in range((job.batch.length - 1).bit_length() - 1, _SHORTEST.bit_length() - 2, -1):
        held_out = job.held_out and replace(job.held_out, length=min(2**power, job.held_out.length))
        cut = replace(job, batch=replace(job.batch, length=2**power), held_out=held_out)
        yield Change(f"--max_length {2**power}", "longer rows are cut", cut)


def _shorter_answers(job: Job, generation: Generation) -> Iterator[Change]:
    for power in range((generation.answer_length - 1).bit_length() - 1, _SHORTEST.bit_length() - 2, -1):
        batch = replace(job.batch, length=generation.prompt_length + 2**power)
        cut = replace(job, batch=batch, generation=replace(generation, answer_length=2**power))
        yield Change(f"--max_completion_length {2**power}", "longer answers are cut", cut)


def _fits(job: Job, machine: Machine) -> bool:
    """One trace tells, at the leanest settings that `auto` could take."""
    needs_cycle = job.assist_rank_with(MOST_CHUNKS) != FULL
    most = None if job.adapter is not None else min(MOST_CHUNKS, job.steps) if needs_cycle else MOST_CHUNKS
    leanest = replace(job, chunk_num=job.chunk_num or most, checkpointing=job.checkpointing is not False)
    with suppress(TraceError, InputError):
        return choose(leanest, machine).fits
    return False


def alternatives(job: Job, machine: Machine) -> list[Alternative]:
    """Each method at its defaults, with the job's batch and precision. One that this model cannot take is left out."""
    job = replace(job, adapter=None, bits=None, reference_model=False, chunked=True, chunk_num=None, state=None)
    job = replace(job, weights=DEVICE, streams_reference=False)
    methods = {
        "dense": replace(job, chunked=False),
        "lora": replace(job, adapter=_lora(job)),
        "qlora": replace(job, adapter=_lora(job), bits=NF4_BITS),
        "curlora": replace(job, adapter=_curlora(job)),
        "curlora_4bit": replace(job, adapter=_curlora(job), bits=NF4_BITS),
    }
    found = []
    for name, method in methods.items():
        sizes = None
        for checkpointing in (True, False):
            with suppress(TraceError, InputError):
                choice = choose(replace(method, checkpointing=checkpointing), machine, sizes)
                sizes = choice.sizes
                found.append(Alternative(name, checkpointing, choice.device_bytes, choice.fits))
    return found


def _lora(job: Job) -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, task_type=job.objective.peft_task)


def _curlora(job: Job) -> CURLoRAConfig:
    return CURLoRAConfig(task_type=job.objective.peft_task)

"""A plan as its reader gets it: an object, JSON, or a table."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from chunk_trl.chunking.assist.choice import FULL, LEAST_DEPTH, LOW_RANK, AssistRank, describe_assist
from chunk_trl.chunking.streaming.units import DEVICE, DISK
from chunk_trl.planner.advice import Alternative, alternatives, changes_that_fit
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.duration import Duration, estimate
from chunk_trl.planner.job import gib
from chunk_trl.planner.needs import GPU_RESERVE
from chunk_trl.planner.trace import TraceError

FORMAT_VERSION = 1
_METHODS = {
    "dense": "every weight, dense AdamW",
    "lora": "LoRA",
    "qlora": "LoRA, 4-bit base (QLoRA)",
    "curlora": "CURLoRA",
    "curlora_4bit": "CURLoRA, 4-bit base",
}


@dataclass(frozen=True)
class Plan:
    """What a run will need. `print(plan)` shows the table of `chunk-trl plan`, and `to_json()` its `--json`."""

    fits: bool
    chunk_num: int
    chunk_update_interval: int
    chunk_state: str
    activation_checkpointing: bool
    dtype: str
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    steps: int
    visits_per_weight: float
    device: str
    engine: str
    device_peak_bytes: int
    device_parts: dict[str, int]
    host_peak_bytes: int
    disk_bytes: int
    problem: str | None
    changes: list[str]
    alternatives: list[Alternative]
    _table: str = field(repr=False)
    chunk_assist_rank: AssistRank = 0
    seconds_estimate: float | None = None
    step_seconds_estimate: float | None = None
    change_costs: list[str] = field(default_factory=list)  # what each of `changes` costs in quality
    chunk_weights: str = DEVICE
    chunk_depth: float = LEAST_DEPTH
    chunk_batch_tokens: int = 0
    streamed_bytes: int = 0
    disk_written_bytes: int = 0  # of streamed weights, in the whole run
    answers_at_once: int | None = None
    cache_bytes: int = 0  # the key-value cache of those answers
    stream_teacher: bool | None = None
    replay_share: float = 0.0

    @classmethod
    def of(cls, choice: Choice, compare: bool = False) -> "Plan":
        others = alternatives(choice.job, choice.machine) if compare else []
        changes, duration = [] if choice.fits else changes_that_fit(choice), None
        with suppress(TraceError):
            duration = estimate(choice) if choice.has_room else None
        return cls(
            fits=choice.fits,
            chunk_num=choice.chunk_num,
            chunk_update_interval=choice.interval,
            chunk_state=choice.state,
            chunk_assist_rank=choice.assist_rank,
            chunk_depth=choice.depth,
            chunk_batch_tokens=choice.batch_tokens,
            replay_share=_replay_share(choice),
            chunk_weights=choice.job.weights,
            streamed_bytes=choice.streaming.resting,
            disk_written_bytes=choice.job.steps * choice.written_bytes * (choice.job.weights == DISK),
            answers_at_once=choice.job.generation.at_once if choice.job.generation else None,
            cache_bytes=choice.peak.answering.cache_bytes if choice.peak.answering else 0,
            stream_teacher=choice.job.streams_teacher if choice.job.teachers else None,
            activation_checkpointing=choice.checkpointing,
            dtype=str(choice.job.dtype).removeprefix("torch."),
            per_device_train_batch_size=choice.job.batch.rows,
            gradient_accumulation_steps=choice.job.accumulation,
            steps=choice.job.steps,
            visits_per_weight=_visits(choice),
            device="cpu" if choice.machine.gpu_bytes is None else "cuda",
            engine=choice.machine.engine,
            device_peak_bytes=choice.device_bytes,
            device_parts=choice.parts,
            host_peak_bytes=choice.host_bytes,
            disk_bytes=choice.disk_bytes,
            problem=_problem(choice),
            changes=[change.flags for change in changes],
            change_costs=[change.cost for change in changes],
            seconds_estimate=duration.total if duration else None,
            step_seconds_estimate=duration.step if duration else None,
            alternatives=others,
            _table="\n\n".join(filter(None, [_table(choice, duration), _comparison(others)])),
        )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | {k: v for k, v in asdict(self).items() if not k.startswith("_")}

    def verdict(self) -> str:
        if self.fits:
            return "It fits."
        if not self.changes:
            return f"It does not fit: {self.problem}. Nor does a 4-bit adapter; take a smaller model or more memory."
        lead = "Each of these lines would make it fit" if len(self.changes) > 1 else "This would make it fit"
        lines = [f"{flags}  # {cost}" for flags, cost in zip(self.changes, self.change_costs, strict=True)]
        return "\n  ".join([f"It does not fit: {self.problem}. {lead}:", *lines])

    def table(self) -> str:
        return self._table

    def __str__(self) -> str:
        return f"{self._table}\n\n{self.verdict()}"


def _visits(choice: Choice) -> float:
    return choice.job.steps / (choice.chunk_num * choice.interval) if choice.chunk_num > 1 else 1.0


def _replay_share(choice: Choice) -> float:
    job = choice.job
    return round(job.replay.share_beside(job.tokens_per_step), 3) if job.replay else 0.0


def _problem(choice: Choice) -> str | None:
    machine, problems = choice.machine, []
    if not choice.fits_device and machine.gpu_bytes is not None:
        room = f"{gib(machine.gpu_bytes)} for this run, less {gib(GPU_RESERVE)} kept free"
        problems.append(f"it needs {gib(choice.device_bytes)} on the GPU, which has {room}")
    if not choice.fits_host:
        problems.append(f"it needs {gib(choice.host_bytes)} of RAM, and the host has {gib(machine.host_bytes)}")
    if not problems and not choice.has_enough_steps:
        problems.append(f"{choice.chunk_num} chunks need a step each, and the run has only {choice.job.steps}")
    return "; ".join(problems) or None


def _count(number: float, noun: str) -> str:
    number = round(number, 1 if number >= 1 else 3)
    return f"{number:,.10g} {noun}{'s' * (number != 1)}"


def _time(seconds: float) -> str:
    units = [("days", 86_400), ("h", 3600), ("min", 60)]
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def _table(choice: Choice, duration: Duration | None) -> str:
    job, machine = choice.job, choice.machine
    dtype = str(job.dtype).removeprefix("torch.")
    unit = job.objective.row
    largest = f"{_count(job.largest_pass.rows, unit)} of {job.batch.length:,} tokens"
    rows = job.rows_per_step * machine.devices
    turns = "all at every step"
    if choice.chunk_num > 1:
        visit = f"{_count(choice.interval, 'step')} a visit, {_count(_visits(choice), 'visit')} per weight"
        assist = describe_assist(choice.assist_rank, choice.depth)
        turns = f"in {choice.chunk_num} chunks; {visit}; state {choice.state}; {assist}"
    where = "in RAM" if machine.gpu_bytes is None else f"of {gib(machine.gpu_bytes - GPU_RESERVE)} usable on the GPU"
    offloads = choice.checkpointing and bool(job.checkpointing_options.get("offload"))
    but = f" but for the top {_count(job.kept_layers, 'layer')}" * bool(choice.checkpointing and job.kept_layers)
    lines = {
        "plan": f"{job.method}, {dtype}{', quantized base' * bool(job.bits)}, "
        f"activation checkpointing {'on' if choice.checkpointing else 'off'}{but}{', offloaded' * offloads}",
        "trains": f"{choice.sizes.trainable:,} weights, {turns}",
        "steps": f"{job.steps:,} of {_count(rows, unit)}; the largest batch is {largest}",
        "tensors": f"{gib(choice.device_bytes)} {where}, at the peak: {choice.peak.moment}",
        "": ", ".join(f"{part} {gib(size)}" for part, size in choice.parts.items()),
        "host": gib(choice.host_bytes) + (f" of {gib(machine.host_bytes)}" if machine.host_bytes < math.inf else ""),
        "disk": f"{gib(choice.disk_bytes)}, for the result and {_count(job.checkpoints, 'checkpoint')}",
    }
    if (generation := job.generation) and choice.peak.answering:
        answers = f"{_count(generation.at_once, 'answer')} at once, of up to {generation.answer_length:,} tokens"
        lines["generates"] = f"{answers}; the key-value cache grows to {gib(choice.peak.answering.cache_bytes)}"
    if job.teachers:
        place = "streamed from its files" if job.streams_teacher else "in GPU memory" if machine.on_gpu else "in RAM"
        lines["teacher"] = f"{gib(choice.sizes.teacher.whole)}, {place}"
    if job.replay and job.replay.samples:
        samples = f"{job.replay.samples * machine.devices:,} samples of {job.replay.length} tokens"
        lines["replay"] = f"{_replay_share(choice):.0%} of a step's tokens, from {samples}"
    if job.weights != DEVICE:
        lines |= _streaming(choice, duration)
    if duration:
        scoring = f", and {_time(duration.scoring)} of scoring" * (duration.scoring > 0)
        lines["time"] = f"about {_time(duration.total)}: {_time(duration.step)} a step{scoring}"
        lines[" "] = f"an estimate{' for answers that all run to the limit' * bool(generation)}, {duration.basis}"
    if machine.engine != "single":
        lines["engine"] = f"{machine.engine} on {_count(machine.devices, 'device')}: estimated from a trace of one"
    return "\n".join(f"{name:<11}{text}" for name, text in lines.items())


def _streaming(choice: Choice, duration: Duration | None) -> dict[str, str]:
    job, streaming = choice.job, choice.streaming
    source = "disk" if job.weights == DISK else "host memory"
    lines = {"streams": f"{gib(streaming.resting)} of {gib(choice.sizes.model_bytes)} of weights, from {source}"}
    if duration and (share := duration.waiting / duration.step) >= 0.01:
        lines["streams"] += f"; about {share:.0%} of a step waits for them"
    if job.weights == DISK and choice.written_bytes:
        lines["writes"] = f"up to {gib(job.steps * choice.written_bytes)} of weights to disk, which wears an SSD"
        if choice.assist_rank == FULL:
            less = job.steps * streaming.written(job, choice.chunk_num, LOW_RANK)
            lines["writes"] += f"; {gib(less)} with --chunk_assist_rank {LOW_RANK}"
    return lines


def _comparison(others: list[Alternative]) -> str:
    cells = {
        (other.method, other.checkpointing): gib(other.device_peak_bytes) + ("" if other.fits else " (too much)")
        for other in others
    }
    rows = [("Peak tensors of other methods", "checkpointing on", "checkpointing off")]
    for method in dict.fromkeys(other.method for other in others):
        rows.append((_METHODS[method], cells.get((method, True), "-"), cells.get((method, False), "-")))
    return "\n".join(f"{name:<32}{on:<26}{off}" for name, on, off in rows) if others else ""

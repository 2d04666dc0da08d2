"""How long a run will take: this machine's speed, and the work of a step."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Protocol

import torch

from chunk_trl.chunking.streaming.units import CPU, DEVICE
from chunk_trl.models.precision import Fp32Products, cpu_has_bf16
from chunk_trl.planner import needs
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.needs import offloaded_activations
from chunk_trl.planner.replay import sampling_steps
from chunk_trl.planner.simulation.work import Call, Work
from chunk_trl.planner.trace import Effort, trace_effort

_SECONDS_A_PROBE = 0.04
# The most rows and columns of a probe's product, and the bytes that its element-wise call moves: too many for a cache.
_LARGEST = {"cpu": (512, 1024, 2**26), "other": (4096, 4096, 2**28)}
_PYTHON_AROUND_A_CALL = 3  # a model's call beside the probe's bare one; fitted to real steps on a CPU
_TRAINER_CALLS = 500  # what collating, metrics and callbacks add to a batch, as a number of calls
_USUAL_WIDTH = 1024
_SSD_READS, _SSD_WRITES, _CACHED_READS = 2e9, 1e9, 8e9  # bytes a second


class Speed(Protocol):
    @property
    def basis(self) -> str:
        """For the reader: where the figures come from."""

    def launch_seconds(self) -> float:
        """What the host spends on any one call."""

    def kernel_seconds(self, call: Call) -> float: ...

    def link_rate(self) -> float:
        """Bytes a second between pinned host memory and the device."""


class StatedCard:
    """An RTX 4090, taken to reach 85% of its data sheet."""

    basis = "on a card of 140 TFLOP/s in 16 bits and 860 GB/s"

    def launch_seconds(self) -> float:
        return 10e-6

    def kernel_seconds(self, call: Call) -> float:
        return max(call.flops / (70e12 if call.dtype == torch.float32 else 140e12), call.moved / 860e9)

    def link_rate(self) -> float:
        return 24e9  # PCIe 4.0 x16


@dataclass(frozen=True)
class MeasuredDevice:
    """Products are timed at about the job's shape, `tokens` by `width`, since small ones run at a lower rate."""

    device: torch.device
    tokens: int
    width: int
    widens: bool = False  # every call passes through `Fp32Products`

    @property
    def basis(self) -> str:
        if self.device.type != "cpu":
            return "from a short test of this GPU"
        threads = torch.get_num_threads()
        return f"from a short test of this CPU, on {threads} thread{'s' * (threads > 1)}"

    def launch_seconds(self) -> float:
        return (_PYTHON_AROUND_A_CALL - 1) * _launch(self.device, False) + _launch(self.device, self.widens)

    def kernel_seconds(self, call: Call) -> float:
        rows, columns, moved = _LARGEST["cpu" if self.device.type == "cpu" else "other"]
        seconds = call.moved * _per_byte(self.device, moved)
        if call.dtype:
            seconds += call.flops * _per_flop(self.device, call.dtype, min(self.tokens, rows), min(self.width, columns))
        return seconds + (call.draws and call.draws * _per_draw(self.device))

    def link_rate(self) -> float:
        source = torch.ones(2**26, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        target = torch.empty_like(source, device=self.device)
        return source.nbytes / _usual_seconds(lambda: target.copy_(source, non_blocking=True), self.device)


@cache
def _launch(device: torch.device, widens: bool) -> float:
    start = torch.ones(2, 2, device=device, requires_grad=True)

    @torch.enable_grad()
    def hundred_calls() -> None:
        value = start
        for _ in range(25):
            value = (value * 2).view(2, 2)
        value.sum().backward()

    with Fp32Products() if widens else nullcontext():
        return _usual_seconds(hundred_calls, device) / 100


@cache
def _per_flop(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> float:
    inputs, weight = (_noise(device, rows, width).to(dtype) for rows in (tokens, 2 * width))

    def forward_and_backward() -> object:
        outputs = inputs @ weight.T
        return outputs @ weight, outputs.T @ inputs

    return _usual_seconds(forward_and_backward, device) / (6 * tokens * weight.numel())


@cache
def _per_byte(device: torch.device, moved: int) -> float:
    left, right = (torch.ones(moved // 12, device=device) for _ in range(2))
    return _usual_seconds(lambda: left * right, device) / moved


@cache
def _per_draw(device: torch.device) -> float:
    count = 2**18 if device.type == "cpu" else 2**24
    return _usual_seconds(lambda: _noise(device, count), device) / count


def _noise(device: torch.device, *shape: int) -> torch.Tensor:
    """With a generator of its own, which leaves the run's random numbers alone."""
    return torch.rand(shape, device=device, generator=torch.Generator(device))


def _usual_seconds(action: Callable[[], object], device: torch.device) -> float:
    """The median of a few tries after one to warm up. Time that the CPU gave to other programs is left out."""
    tries: list[float] = []
    repeats = 1 if device.type == "cpu" else 8  # to hide the wait for a card
    while len(tries) < 3 or (sum(tries[1:]) < _SECONDS_A_PROBE and len(tries) < 50):
        began, used = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            action()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        wall, busy = time.perf_counter() - began, time.process_time() - used
        tries.append(min(wall, busy) if device.type == "cpu" and busy else wall)
    return median(tries[1:]) / repeats


@dataclass(frozen=True)
class Duration:
    """Seconds. Loading and saving are not in it."""

    step: float
    scoring: float  # evaluations, a reference pass, and the samples to replay
    total: float
    basis: str
    waiting: float = 0.0  # of a step, for streamed weights


def estimate(choice: Choice) -> Duration:
    """Raises `TraceError`."""
    job, machine = choice.job, choice.machine
    effort = trace_effort(job, choice.chunk_num, choice.interval, choice.checkpointing, machine.on_gpu, machine.sharded)
    batch = job.usual_pass
    width = getattr(job.config.get_text_config(), "hidden_size", _USUAL_WIDTH)
    widens = machine.device == "cpu" and job.dtype == torch.bfloat16 and not cpu_has_bf16()
    tokens = batch.rows * job.objective.sequences * batch.length
    here = MeasuredDevice(torch.device(machine.device), tokens, width, widens)
    if not machine.on_gpu:
        return _duration(choice, effort, here, overlaps=here.device.type != "cpu")
    if here.device.type == "cuda":
        with suppress(RuntimeError, AssertionError):  # a card that cannot compute now, such as a full one
            return _duration(choice, effort, here, overlaps=True)
    return _duration(choice, effort, StatedCard(), overlaps=True)


def _duration(choice: Choice, effort: Effort, speed: Speed, *, overlaps: bool) -> Duration:
    """`overlaps` says that the host launches calls while the device computes earlier ones."""
    job, launch = choice.job, speed.launch_seconds()

    def seconds(work: Work) -> float:
        kernels = sum(count * speed.kernel_seconds(call) for call, count in work.items())
        return max(kernels, launch * work.total()) if overlaps else kernels + launch * work.total()

    resting = needs.resting_bytes(job, choice.sizes) * choice.sizes.trainable
    switch = needs.switch_seconds(choice.chunk_num, choice.state, resting, choice.machine.on_gpu)
    step = sum(share * seconds(work) for share, work in effort.step) + switch / choice.interval
    step += job.passes * _TRAINER_CALLS * launch
    forward, waiting = seconds(effort.scoring), 0.0
    if job.weights != DEVICE:
        reads, writes = _rates(choice, speed)
        fetching = choice.streaming.forward / reads
        returning = max(job.passes * choice.streaming.crossed(choice.depth) / reads, choice.written_bytes / writes)
        waiting = job.passes * max(0, fetching - forward) + max(0, returning - step + job.passes * forward)
        forward = max(forward, fetching)
    if choice.machine.on_gpu and choice.checkpointing and (offloaded := offloaded_activations(job)[0]):
        step += 2 * job.passes * offloaded / speed.link_rate()
    scored_passes = job.scored_batches * job.passes / job.accumulation
    step, scoring = step + waiting, scored_passes * (forward + _TRAINER_CALLS * launch)
    if (generation := job.generation) and (answering := choice.peak.answering):
        fetching = choice.streaming.forward / _rates(choice, speed)[0]  # again for every token
        answer = generation.answer_length * max(seconds(answering.token), fetching) / generation.at_once
        prompts = generation.answers / generation.group
        step += generation.per_step * (generation.answers * answer + prompts * seconds(answering.reading))
        step += generation.is_scored * job.passes * forward
        waiting += generation.per_step * generation.answers * answer * (fetching > seconds(answering.token))
        scoring = job.evaluations * generation.held_out * (answer + seconds(answering.reading))
        if job.teachers:
            fetching = _teacher_seconds(choice, speed)
            step += job.passes * max(0, fetching - forward)
            scoring += job.evaluations * generation.held_out / job.batch.rows * max(forward, fetching)
    scoring += sampling_steps(job) * step
    return Duration(step, scoring, job.steps * step + scoring, speed.basis, waiting)


def _teacher_seconds(choice: Choice, speed: Speed) -> float:
    """To fetch a streamed teacher for one batch."""
    size, machine = choice.sizes.teacher.fetched, choice.machine
    reads = _CACHED_READS if choice.host_bytes + size <= machine.host_bytes else _SSD_READS
    return size and size / min(reads, speed.link_rate() if machine.on_gpu else reads)


def _rates(choice: Choice, speed: Speed) -> tuple[float, float]:
    """Bytes a second, from and to where the weights rest."""
    if choice.job.weights == CPU:
        return (speed.link_rate(),) * 2
    is_cached = choice.host_bytes + choice.streaming.resting <= choice.machine.host_bytes
    return _CACHED_READS if is_cached else _SSD_READS, _SSD_WRITES

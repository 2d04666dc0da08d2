"""How long a run will take: the traced work of an average step, at the speed of the device."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from chunk_trl.chunking.streaming.units import CPU, DEVICE
from chunk_trl.models.widening import cpu_has_bf16
from chunk_trl.planner import needs, visits
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.simulation.work import Work
from chunk_trl.planner.speed import MeasuredDevice, Speed, StatedCard
from chunk_trl.planner.streaming import offloaded_activations
from chunk_trl.planner.trace import Effort, trace_effort

_TRAINER_CALLS = 500  # what collating, metrics and callbacks add to a batch, as a number of calls
_USUAL_WIDTH = 1024
_SSD_READS, _SSD_WRITES, _CACHED_READS = 2e9, 1e9, 8e9  # bytes a second


@dataclass(frozen=True)
class Duration:
    """Seconds. Loading and saving are not in it."""

    step: float
    scoring: float  # evaluations, and a reference pass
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
    switch = visits.switch_seconds(choice.chunk_num, choice.state, resting, choice.machine.on_gpu)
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
    return Duration(step, scoring, job.steps * step + scoring, speed.basis, waiting)


def _rates(choice: Choice, speed: Speed) -> tuple[float, float]:
    """Bytes a second, from and to where the weights rest."""
    if choice.job.weights == CPU:
        return (speed.link_rate(),) * 2
    is_cached = choice.host_bytes + choice.streaming.resting <= choice.machine.host_bytes
    return _CACHED_READS if is_cached else _SSD_READS, _SSD_WRITES

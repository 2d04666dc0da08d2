"""What `auto` means: the fewest chunks that fit, checkpointing only where it pays, and the state store."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from chunk_trl.chunking.assist.choice import AssistRank
from chunk_trl.errors import InputError
from chunk_trl.planner import needs, visits
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.simulation.optimizers import fewest_chunks
from chunk_trl.planner.streaming import Streaming
from chunk_trl.planner.trace import Peak, trace

MOST_CHUNKS = 1024
AUTO_STATE = "reset"  # it takes no memory, and with the assist it learns as well as kept moments
SHARE_OF_HOST = 0.75  # what `auto` fills, as RAM is shared with other programs
# Checkpointing makes a step about 1.4 times as slow, and so, by the square root of a weight's steps, do twice the
# chunks.
CHUNKS_WORTH_CHECKPOINTING = 2
_GUIDED_PROBES = 4


@dataclass(frozen=True)
class Choice:
    """A job's settled fields, and the bytes that they take."""

    job: Job
    machine: Machine
    sizes: needs.Sizes
    chunk_num: int
    interval: int
    state: str
    checkpointing: bool
    parts: dict[str, int]
    peak: Peak
    host_bytes: int
    disk_bytes: int

    @property
    def assist_rank(self) -> AssistRank:
        return self.job.assist_rank_with(self.chunk_num, self.machine.sharded)

    @property
    def streaming(self) -> Streaming:
        return needs.streaming(self.job, self.machine, self.sizes)

    @property
    def written_bytes(self) -> int:
        """Of streamed weights, in an average step."""
        return self.streaming.written(self.job, self.chunk_num, self.assist_rank)

    @property
    def device_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits_device(self) -> bool:
        return self.machine.gpu_bytes is None or self.device_bytes <= self.machine.gpu_bytes - needs.GPU_RESERVE

    @property
    def fits_host(self) -> bool:
        return self.host_bytes <= self.machine.host_bytes

    @property
    def has_enough_steps(self) -> bool:
        """A user who sets both numbers may leave a cycle unfinished."""
        return self.job.steps >= self.chunk_num or None not in (self.job.chunk_num, self.job.interval)

    @property
    def fits(self) -> bool:
        return self.fits_device and self.fits_host and self.has_enough_steps

    def changed(self, **fields: Any) -> "Choice":
        """With other values for fields of the job that the trace does not depend on, such as where weights rest."""
        job = replace(self.job, **fields)
        return _settled(job, self.machine, self.sizes, self.peak, self.chunk_num, self.checkpointing)


def choose(job: Job, machine: Machine, sizes: needs.Sizes | None = None) -> Choice:
    """The best settings that fit; if none does, those that come nearest. Raises `TraceError`."""
    return _Search(job, machine, sizes or needs.measure(job)).best()


def require_chunks(optimizer: str, weights: int, chunk_num: int | None) -> None:
    if chunk_num and chunk_num < (least := fewest_chunks(optimizer, weights)):
        raise InputError(
            f"optim={optimizer} cannot step a chunk of {weights // chunk_num:,} weights, since bitsandbytes counts in "
            f"32 bits. Set chunk_num to {least} or more, or use adamw_torch_fused."
        )


class _Search:
    def __init__(self, job: Job, machine: Machine, sizes: needs.Sizes) -> None:
        self.job, self.machine, self.sizes = job, machine, sizes
        self.least = fewest_chunks(job.optimizer, self.sizes.trainable) if job.chunked else 1
        self.given = 1 if not job.chunked else job.chunk_num or (self.least if job.adapter is not None else None)
        require_chunks(job.optimizer, self.sizes.trainable, self.given if job.chunked else None)
        self.most = max(1, min(MOST_CHUNKS, self.sizes.trainable))
        self.settle = cache(self._settle)

    def best(self) -> Choice:
        choice = self._within(SHARE_OF_HOST)
        if not self.machine.on_gpu and not (choice.has_enough_steps and spare_bytes(choice, SHARE_OF_HOST) >= 0):
            return self._within(1.0)
        return choice

    def _within(self, share: float) -> Choice:
        if self.job.checkpointing is not None or not self.sizes.can_checkpoint:
            return self._fewest(bool(self.job.checkpointing) and self.sizes.can_checkpoint, share)
        least = self.given or self._lower_bound(share)
        if (self.given or least == self.least) and spare_bytes(plain := self.settle(least, False), share) >= 0:
            return plain
        checkpointed = self._fewest(True, share)
        if self.given or spare_bytes(checkpointed, share) < 0:
            return checkpointed
        worth = min(CHUNKS_WORTH_CHECKPOINTING * checkpointed.chunk_num, self.job.steps, self.most)
        if worth >= checkpointed.chunk_num and spare_bytes(self.settle(worth, False), share) >= 0:
            return self._fewest(False, share)
        return checkpointed

    def _fewest(self, checkpointing: bool, share: float) -> Choice:
        if self.given:
            return self.settle(self.given, checkpointing)
        probe = self._lower_bound(share)
        too_few, enough, probes = probe - 1, self.most + 1, 0
        while enough - too_few > 1:
            choice = self.settle(probe, checkpointing)
            spare, probes = spare_bytes(choice, share), probes + 1
            too_few, enough = (too_few, probe) if spare >= 0 else (probe, enough)
            # Little but the chunk itself depends on the count, so one trace nearly tells the answer.
            guess = self._count_within(self._chunk_bytes(probe) + spare)
            probe = min(max(guess if probes <= _GUIDED_PROBES else (too_few + enough) // 2, too_few + 1), enough - 1)
        return self.settle(min(enough, self.most), checkpointing)

    def _lower_bound(self, share: float) -> int:
        streamed = needs.streaming(self.job, self.machine, self.sizes)
        room = needs.room_beside_weights(self.machine, self.sizes, share)
        return self._count_within(room + streamed.resting - streamed.window)

    def _chunk_bytes(self, chunk_num: int) -> float:
        return needs.active_bytes(self.job, self.machine) * self.sizes.trainable / chunk_num

    def _count_within(self, room: float) -> int:
        return max(self.least, min(self.most, math.ceil(self._chunk_bytes(1) / max(room, 1))))

    def _settle(self, chunk_num: int, checkpointing: bool) -> Choice:
        peak = trace(self.job, chunk_num, checkpointing, self.machine.on_gpu, self.machine.sharded)
        return _settled(self.job, self.machine, self.sizes, peak, chunk_num, checkpointing)


def spare_bytes(choice: Choice, share: float) -> float:
    """What is left on one device. Of a host that is the device, only a `share` counts."""
    machine = choice.machine
    if machine.gpu_bytes is not None:
        return machine.gpu_bytes - needs.GPU_RESERVE - choice.device_bytes
    return (share * machine.host_bytes - choice.host_bytes) / machine.devices_per_host


def _settled(job: Job, machine: Machine, sizes: needs.Sizes, peak: Peak, chunk_num: int, checkpointing: bool) -> Choice:
    parts, state = needs.device_parts(job, machine, sizes, peak, checkpointing), job.state or AUTO_STATE
    paying = visits.paying_visit(chunk_num, state, needs.resting_bytes(job, sizes), job.tokens_per_step, machine.on_gpu)
    return Choice(
        job=job,
        machine=machine,
        sizes=sizes,
        chunk_num=chunk_num,
        interval=job.interval or visits.visit_length(job.steps, chunk_num, paying),
        state=state,
        checkpointing=checkpointing,
        parts=parts,
        peak=peak,
        host_bytes=needs.host_bytes(job, machine, sizes, sum(parts.values()), chunk_num, state),
        disk_bytes=needs.disk_bytes(job, sizes, peak, chunk_num, state),
    )

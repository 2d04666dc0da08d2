"""What `auto` means for the chunks, the tokens in a pass, activation checkpointing and the state store.

A model that fits as one chunk trains densely. With the full-rank assist, few chunks learn no more than many, so the
memory goes to tokens, and then to layers that need not be recomputed. Otherwise it goes to the fewest chunks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from transformers import PreTrainedConfig

from chunk_trl.chunking.assist.choice import FULL, AssistRank, depth_with
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.errors import InputError
from chunk_trl.planner import needs
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.needs import Streaming
from chunk_trl.planner.replay import ENOUGH_TOKENS
from chunk_trl.planner.simulation.work import fewest_chunks
from chunk_trl.planner.trace import Peak, trace

MOST_CHUNKS = 1024
AUTO_STATE = "reset"  # it takes no memory, and with the assist it learns as well as kept moments
SHARE_OF_HOST = 0.75  # what `auto` fills, as RAM is shared with other programs
# Checkpointing makes a step about 1.4 times as slow, and so, by the square root of a weight's steps, do twice the
# chunks.
CHUNKS_WORTH_CHECKPOINTING = 2
ASSISTED_CHUNKS = 256
HIDING_TOKENS = 8192  # in a pass of so many, even a fast card computes for longer than streamed weights travel
NEGLIGIBLE_SHARE = 0.12  # of the spare memory: cutting up less than this saves too little to be worth a trace
UNTRACED_SHARE = 0.3  # of the spare memory, for the chunk of a model whose activations cannot be traced
HELD_PER_WIDTH = 48  # at most so many hidden states does a layer hold for backward, for each token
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
        return self.job.assist_rank_with(self.chunk_num)

    @property
    def depth(self) -> float:
        return depth_with(self.assist_rank, self.job.depth)

    @property
    def batch_tokens(self) -> int:
        return self.job.pass_rows and (
            self.job.batch_tokens or self.job.tokens_in_pass(self.job.pass_rows, self.job.replay)
        )

    @property
    def kept_layers(self) -> int:
        return self.job.kept_layers if self.checkpointing else self.sizes.layers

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
    def has_room(self) -> bool:
        return self.fits_device and self.fits_host

    @property
    def has_enough_steps(self) -> bool:
        """A user who sets both numbers may leave a cycle unfinished, and the full-rank assist needs none."""
        is_free = self.assist_rank == FULL or None not in (self.job.chunk_num, self.job.interval)
        return is_free or self.job.steps >= self.chunk_num

    @property
    def fits(self) -> bool:
        return self.has_room and self.has_enough_steps

    def changed(self, **fields: Any) -> "Choice":
        """With other values for fields of the job that the trace does not depend on, such as where weights rest."""
        job = replace(self.job, **fields)
        return _settled(job, self.machine, self.sizes, self.peak, self.chunk_num, self.checkpointing)


def choose(job: Job, machine: Machine, sizes: needs.Sizes | None = None) -> Choice:
    """The best settings that fit; if none does, those that come nearest. Raises `TraceError`."""
    return _Search(replace(job, pass_rows=0, kept_layers=0), machine, sizes or needs.measure(job)).best()


def wanted_rows(job: Job, tokens: int = ENOUGH_TOKENS) -> int:
    """How many of the longest rows a pass of the full-rank assist has if memory allows. 0 for the micro-batches."""
    if job.batch_tokens is not None:
        return job.batch_tokens and min(job.rows_per_step, max(1, job.batch_tokens // job.row_tokens))
    tokens = tokens if job.weights == DEVICE else HIDING_TOKENS
    return min(job.rows_per_step, max(job.batch.rows, tokens // job.row_tokens))


def interval_for(job: Job, machine: Machine, sizes: needs.Sizes, chunk_num: int) -> int:
    state, resting = job.state or AUTO_STATE, needs.resting_bytes(job, sizes)
    paying = needs.paying_visit(chunk_num, state, resting, job.tokens_per_step, machine.on_gpu)
    return job.interval or needs.visit_length(job.steps, chunk_num, paying)


def state_is_negligible(machine: Machine, sizes: needs.Sizes) -> bool:
    """Whether one chunk is sure to be the choice, so that no trace is needed."""
    return _state_share(machine, sizes) <= NEGLIGIBLE_SHARE


def activations_are_negligible(job: Job, machine: Machine, sizes: needs.Sizes, tokens: int) -> bool:
    """Whether a pass of so many tokens is sure to fit with no layer recomputed."""
    width = getattr(job.config.get_text_config(), "hidden_size", 0) if isinstance(job.config, PreTrainedConfig) else 0
    held = 4 * HELD_PER_WIDTH * width * sizes.layers * (tokens or job.batch.rows * job.row_tokens)
    return 0 < held <= NEGLIGIBLE_SHARE * needs.room_beside_weights(machine, sizes)


def untraced_chunks(machine: Machine, sizes: needs.Sizes, *, assisted: bool) -> int:
    """From the weights alone, for a model that cannot be traced. `assisted` is for the full-rank assist."""
    needed = math.ceil(_state_share(machine, sizes) / UNTRACED_SHARE)
    return max(min(MOST_CHUNKS, needed), min(sizes.trainable, ASSISTED_CHUNKS) if assisted and needed > 1 else 1)


def _state_share(machine: Machine, sizes: needs.Sizes) -> float:
    """What the whole model's master, gradient and Adam state would take of the memory that the weights leave."""
    return 16 * sizes.trainable / max(1, needs.room_beside_weights(machine, sizes))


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
        self._settled = cache(self._settle)

    def best(self) -> Choice:
        choice = self._within(SHARE_OF_HOST)
        if not self.machine.on_gpu and not (choice.has_enough_steps and spare_bytes(choice, SHARE_OF_HOST) >= 0):
            return self._within(1.0)
        return choice

    def _within(self, share: float) -> Choice:
        if self.job.assist_rank_with(self.given or ASSISTED_CHUNKS) != FULL:
            return self._in_fewest_chunks(share)
        if not self.given and self._lower_bound(share) == 1:
            for checkpointing in self._checkpointings():
                if spare_bytes(dense := self.settle(1, checkpointing), share) >= 0:
                    return dense
        choice = self._assisted(self.given or min(self.most, max(self.least, ASSISTED_CHUNKS)), share)
        if self.given or spare_bytes(choice, share) >= 0:
            return choice
        leanest = self.settle(self.most, choice.checkpointing, choice.job.pass_rows)
        return self._assisted(self.most, share) if spare_bytes(leanest, share) >= 0 else leanest

    def _checkpointings(self) -> list[bool]:
        """The faster first."""
        if self.job.checkpointing is None and self.sizes.can_checkpoint:
            return [False, True]
        return [bool(self.job.checkpointing) and self.sizes.can_checkpoint]

    def _assisted(self, chunk_num: int, share: float) -> Choice:
        job, rows, ways = self.job, wanted_rows(self.job), self._checkpointings()
        if spare_bytes(self.settle(chunk_num, ways[0], rows), share) >= 0:
            most = wanted_rows(job, HIDING_TOKENS) if self.machine.on_gpu else rows
            return _most_that_fit(lambda rows: self.settle(chunk_num, ways[0], rows), rows, most, share)
        least = 1 if job.batch_tokens is None else rows
        choice = _most_that_fit(lambda rows: self.settle(chunk_num, ways[-1], rows), least, rows, share)
        if len(ways) == 1 or choice.job.pass_rows < rows:
            return choice
        layers = self.sizes.layers
        return _most_that_fit(lambda kept: self.settle(chunk_num, kept < layers, rows, kept % layers), 0, layers, share)

    def _in_fewest_chunks(self, share: float) -> Choice:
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

    def settle(self, chunk_num: int, checkpointing: bool, pass_rows: int = 0, kept_layers: int = 0) -> Choice:
        return self._settled(chunk_num, checkpointing, pass_rows, kept_layers)

    def _settle(self, chunk_num: int, checkpointing: bool, pass_rows: int, kept_layers: int) -> Choice:
        job = replace(self.job, pass_rows=pass_rows, kept_layers=kept_layers)
        peak = trace(job, chunk_num, checkpointing, self.machine.on_gpu, self.machine.sharded)
        return _settled(job, self.machine, self.sizes, peak, chunk_num, checkpointing)


def _most_that_fit(settle: Callable[[int], Choice], least: int, most: int, share: float) -> Choice:
    """With `least` if none does. Memory grows nearly in a line with the count, so few traces find it."""
    if spare_bytes(settle(most), share) >= 0:
        return settle(most)
    while most - least > 1 and (spare := spare_bytes(settle(least), share)) >= 0:
        each = (spare - spare_bytes(settle(most), share)) / (most - least)
        probe = max(least + 1, least + int(spare / each))
        least, most = (probe, most) if spare_bytes(settle(probe), share) >= 0 else (least, probe)
    return settle(least)


def spare_bytes(choice: Choice, share: float) -> float:
    """What is left on one device. Of a host that is the device, only a `share` counts."""
    machine = choice.machine
    if machine.gpu_bytes is not None:
        return machine.gpu_bytes - needs.GPU_RESERVE - choice.device_bytes
    return (share * machine.host_bytes - choice.host_bytes) / machine.devices_per_host


def _settled(job: Job, machine: Machine, sizes: needs.Sizes, peak: Peak, chunk_num: int, checkpointing: bool) -> Choice:
    parts, state = needs.device_parts(job, machine, sizes, peak, checkpointing), job.state or AUTO_STATE
    return Choice(
        job=job,
        machine=machine,
        sizes=sizes,
        chunk_num=chunk_num,
        interval=interval_for(job, machine, sizes, chunk_num),
        state=state,
        checkpointing=checkpointing,
        parts=parts,
        peak=peak,
        host_bytes=needs.host_bytes(job, machine, sizes, sum(parts.values()), chunk_num, state),
        disk_bytes=needs.disk_bytes(job, sizes, peak, chunk_num, state),
    )

"""Asks a job's fake training two things: when most memory is live, and how much work a step is."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils import logging

from chunk_trl.chunking.assist.low_rank import FOLD_STEPS
from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.errors import InputError
from chunk_trl.planner.job import Job
from chunk_trl.planner.replay import sampling_bytes
from chunk_trl.planner.simulation.answering import Answering
from chunk_trl.planner.simulation.training import CACHE, PARTS, FakeTraining, fake_training
from chunk_trl.planner.simulation.work import Work

_TIMED_CHUNKS = 4
_Answer = TypeVar("_Answer")
_answerings: dict[object, Answering] = {}


class TraceError(Exception):
    """The model's code cannot be built or run without its data."""


@dataclass(frozen=True)
class Peak:
    """One process's fullest moment. `chunk` is all that training adds for its weights: copies, gradients and state."""

    parts: dict[str, int]
    moment: str
    active: int  # weights that have a gradient and optimizer state
    has_master: bool
    answering: Answering | None = None

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Effort:
    """Each piece of work, with how many times it is done: in an average step, and to score a usual batch."""

    step: list[tuple[float, Work]]
    scoring: Work


def trace(job: Job, chunk_num: int, checkpointing: bool, on_gpu: bool, sharded: bool = False) -> Peak:
    answering = trace_answering(job, on_gpu) if job.generation else None
    return _ask(partial(_peak, answering=answering), job, chunk_num, checkpointing, on_gpu, sharded)


def trace_answering(job: Job, on_gpu: bool) -> Answering:
    """It does not depend on how the model trains, so a search asks for the same again and again."""
    key = (str(job.config), job.generation, job.dtype, job.autocast, job.attention, job.bits, str(job.adapter), on_gpu)
    if key not in _answerings:
        with tracing(), fake_training(job, on_gpu) as training:
            training.load(checkpointing=False)
            _answerings[key] = training.trace_answering()
    return _answerings[key]


def trace_effort(job: Job, chunk_num: int, interval: int, checkpointing: bool, on_gpu: bool, sharded: bool) -> Effort:
    return _ask(partial(_effort, interval=interval), job, chunk_num, checkpointing, on_gpu, sharded)


@contextmanager
def tracing() -> Iterator[None]:
    """Leaves no mark on the real run: no message, and no draw from its random numbers."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    except InputError:
        raise
    except Exception as error:  # any model's code runs here
        raise TraceError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)


def _ask(
    question: Callable[..., _Answer], job: Job, chunk_num: int, checkpointing: bool, on_gpu: bool, sharded: bool
) -> _Answer:
    def answer(every_layer: bool) -> _Answer:
        with tracing(), fake_training(job, on_gpu) as training:
            training.memory.moment = "loading"
            training.load(checkpointing)
            training.start(chunk_num, sharded=sharded, every_layer=every_layer)
            return question(training, chunk_num)

    what = f"{job.method}{f' ({chunk_num})' * (chunk_num > 1)}, checkpointing {'on' if checkpointing else 'off'}"
    quiet = os.environ.get("LOCAL_RANK", "0") != "0" or None  # None: only on a terminal
    with tqdm(desc=f"Planning: {what}", bar_format="{desc}", leave=False, disable=quiet):
        with suppress(TraceError):
            return answer(every_layer=False)
        return answer(every_layer=True)  # one layer may hand another more than its output


def _peak(training: FakeTraining, chunk_num: int, answering: Answering | None) -> Peak:
    memory, job = training.memory, training.job
    if job.replay:
        memory.moment = "sampling"
        training.hold(sampling_bytes(job))
    for chunk in _worst_chunks(training.engine) if training.engine else [0]:
        memory.moment = f"a step on chunk {chunk + 1}" if chunk_num > 1 else "a step"
        training.visit(chunk)
        training.passes(job.largest_pass)
        training.update()
        if chunk == 0:  # these are the same on every chunk
            training.fold()
            training.end_visit()
    if answering:
        memory.moment = "generation"
        training.generate(answering)
    if job.generation and job.generation.is_scored:
        memory.moment = "scoring the answers"
        training.evaluate(job.batch)
    if job.held_out:
        memory.moment = "evaluation"
        training.evaluate(job.held_out)
    memory.moment = "saving"
    training.save()
    parts = {part: memory.parts_at_peak[part] for part in (*PARTS, *[CACHE] * bool(answering))}
    active = sum(map(Tensor.numel, training.weights))
    return Peak(parts, memory.peak_moment, active, training.engine is not None, answering)


def _worst_chunks(engine: ChunkEngine) -> list[int]:
    """The embedding's, the lowest layer's, the head's, and that of the largest tensor without a fast path."""
    chunks, shapes = engine.chunks, engine.shapes
    first = chunks[0][0].name
    stacked = max(shapes, key=lambda name: shapes[name].numel() * (len(shapes[name]) > 2))
    holding = [{piece.name for piece in chunk} for chunk in chunks]
    above = next((number for number, names in enumerate(holding) if names != {first}), 0)
    experts = next(number for number, names in enumerate(holding) if stacked in names)
    return sorted({0, above, experts, len(chunks) - 1})


def _effort(training: FakeTraining, chunk_num: int, interval: int) -> Effort:
    """The lower a chunk lies, the further backward goes, so a few chunks from all heights are averaged."""
    job, work_of = training.job, training.memory.work_of
    batch, count = job.usual_pass, min(chunk_num, _TIMED_CHUNKS)
    visits = (chunk_num > 1) / interval
    step = []
    for number in range(count):
        step.append((visits / count, work_of(partial(training.visit, (2 * number + 1) * chunk_num // (2 * count)))))
        step.append((job.passes / count, work_of(partial(training.passes, batch))))
        if job.replay and (samples := job.replay_pass):
            often = job.replay.tokens / (samples.rows * samples.length)
            step.append((often / count, work_of(partial(training.passes, samples))))
        step.append((1 / count, work_of(training.update)))
    step += [(1 / FOLD_STEPS, work_of(training.fold)), (visits, work_of(training.end_visit))]
    if job.replay and job.replay.shrinks_every:
        step.append((1 / job.replay.shrinks_every, work_of(training.shrink)))
    scores = job.scored_batches or job.generation or job.weights != DEVICE  # a forward pass's time hides its transfers
    return Effort(step, work_of(partial(training.evaluate, batch)) if scores else Work())

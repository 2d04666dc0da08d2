"""Runs a job's real training steps, an evaluation and a save on hollow tensors, and notes when most memory is live."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from chunk_trl.chunking.assist.low_rank import FOLD_STEPS
from chunk_trl.chunking.backends.base import Backend
from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.chunking.needed import engine_runs
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.models.widening import fp32_products
from chunk_trl.planner.job import Batch, Job
from chunk_trl.planner.simulation.fake_tensors import FakeTensors
from chunk_trl.planner.simulation.optimizers import make_optimizer
from chunk_trl.planner.simulation.skeleton import build_on_meta, make_fake

PARTS = WEIGHTS, CHUNK, ACTIVATIONS, HEAD = "weights", "chunk", "activations", "head"
_TOKEN = 5


class TraceError(Exception):
    """The model's code cannot be built or run without its data."""


@dataclass(frozen=True)
class Peak:
    """One process's fullest moment. `chunk` is all that training adds for its weights: copies, gradients and state."""

    parts: dict[str, int]
    moment: str
    active: int  # weights that have a gradient and optimizer state
    has_master: bool

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def trace(job: Job, chunk_num: int, checkpointing: bool, on_gpu: bool, sharded: bool = False) -> Peak:
    with tracing():
        model = build_on_meta(job, on_gpu)
        reference = build_on_meta(job, on_gpu) if job.reference_model else None
        with _head_tiles(on_gpu), FakeTensors() as memory:
            return _Steps(job, model, reference, memory, on_gpu, sharded).run(chunk_num, checkpointing)


@contextmanager
def tracing() -> Iterator[None]:
    """Leaves no mark on the real run: no message, and no draw from its random numbers."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    except Exception as error:  # any model's code runs here
        raise TraceError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def _head_tiles(on_gpu: bool) -> Iterator[None]:
    """FakeTensors tensors are on the CPU, where the head would work in smaller blocks than on a card."""
    usual = head.CPU_BLOCK_LOGITS
    head.CPU_BLOCK_LOGITS = head.TILE_LOGITS if on_gpu else usual
    try:
        yield
    finally:
        head.CPU_BLOCK_LOGITS = usual


class _Steps:
    def __init__(self, job: Job, model: Any, reference: Any, memory: FakeTensors, on_gpu: bool, sharded: bool) -> None:
        self.sharded = sharded
        self.job, self.model, self.reference, self.memory, self.on_gpu = job, model, reference, memory, on_gpu
        self.engine: ChunkEngine | None = None
        self.inner = model.get_base_model() if job.adapter is not None else model

    def run(self, chunk_num: int, checkpointing: bool) -> Peak:
        memory = self.memory
        memory.moment = "loading"
        with memory.charging(WEIGHTS):
            self._prepare(checkpointing)
        with memory.charging(CHUNK):
            weights = self._start(chunk_num)
        for chunk in self._worst_chunks():
            memory.moment = f"a step on chunk {chunk + 1}" if chunk_num > 1 else "a step"
            self._step(chunk, weights)
        self.model.eval()
        if self.job.held_out:
            memory.moment = "evaluation"
            with torch.no_grad(), self._products():
                self._loss(self.job.held_out)
        memory.moment = "saving"
        with memory.charging(CHUNK), self.engine.folded() if self.engine else nullcontext():
            self.model.state_dict()
        parts = {part: memory.parts_at_peak[part] for part in PARTS}
        return Peak(parts, memory.peak_moment, sum(map(Tensor.numel, weights)), self.engine is not None)

    def _prepare(self, checkpointing: bool) -> None:
        """What the trainers do to a model before its first step."""
        job = self.job
        make_fake(self.model)
        if job.objective.fused_head:
            add_fused_lm_head(self.inner, outputs=("log_probs", "entropy", "is_top1"))
        if self.reference is not None:
            make_fake(self.reference.requires_grad_(False).eval())
            if job.objective.fused_head:
                add_fused_lm_head(self.reference)
        if not job.dropout:
            disable_dropout_in_model(self.model)
        if job.chunked:
            use_sliced_head(self.model)
        if checkpointing:
            options = dict(job.checkpointing_options)
            every = options.pop("every_n_layers", 1)
            options.pop("offload", None)
            self.inner.activation_checkpointing_enable(options or None, every_n_layers=every)
        last = self.inner.get_decoder() if self.inner.config.is_encoder_decoder else self.inner.base_model
        last.register_forward_hook(self._enter_head)

    def _start(self, chunk_num: int) -> list[nn.Parameter]:
        job, model = self.job, self.model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if job.chunked and engine_runs(model, chunk_num, sharded=self.sharded):
            plan = ChunkPlan(
                chunk_num=chunk_num,
                interval=2 * FOLD_STEPS,
                strategy=job.strategy,
                order="ascending",
                state="reset",
                assist_rank=job.assist_rank_with(chunk_num),
                seed=0,
                steps=2 * FOLD_STEPS * chunk_num,
                weights=sum(map(Tensor.numel, weights)),
            )
            with self.memory.charging(ACTIVATIONS):
                order = forward_order(model)
            decayed = {name for name, weight in model.named_parameters() if weight.ndim > 1}
            self.engine = ChunkEngine(model, plan, order, decayed)
            weights = [weight for weight in model.parameters() if weight.requires_grad]
        else:
            for weight in weights:
                weight.register_post_accumulate_grad_hook(lambda done: self.memory.recharge(done.grad, CHUNK))
        # Every step but a run's first finds the optimizer's state there, and all but a step's first batch a gradient.
        self.optimizer = make_optimizer(job.optimizer, weights, self.on_gpu)
        if self.engine:
            self.engine.start(Backend(self.optimizer, torch.device("cpu")), 1e-5, Path(), OffloadSettings())
            self.engine.begin_step()
            # Folding takes the assist's layers one at a time, so one of each shape shows its peak.
            self.engine.assist.layers = list(
                {layer.weight.shape: layer for layer in self.engine.assist.layers}.values()
            )
        else:
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
        self.optimizer.step()
        if job.accumulation == 1:
            model.zero_grad()
        return weights

    def _worst_chunks(self) -> list[int]:
        """The embedding's, the lowest layer's, the head's, and that of the largest tensor without a fast path."""
        if not self.engine:
            return [0]
        chunks, shapes = self.engine.chunks, self.engine.shapes
        first = chunks[0][0].name
        stacked = max(shapes, key=lambda name: shapes[name].numel() * (len(shapes[name]) > 2))
        holding = [{piece.name for piece in chunk} for chunk in chunks]
        above = next((number for number, names in enumerate(holding) if names != {first}), 0)
        experts = next(number for number, names in enumerate(holding) if stacked in names)
        return sorted({0, above, experts, len(chunks) - 1})

    def _step(self, chunk: int, weights: list[nn.Parameter]) -> None:
        engine, memory = self.engine, self.memory
        self.model.train()
        if engine:
            with memory.charging(CHUNK):
                engine.step = chunk * engine.plan.interval
                engine.begin_step()
        compute = partial(self._loss, self.job.batch)
        with self._products(), memory.charging(HEAD):
            loss, anchor = engine.backend.with_anchor(compute) if engine else (compute(), 0)
            (loss + anchor).backward()
        with memory.charging(CHUNK):
            nn.utils.clip_grad_norm_(weights, 1.0)
            self.optimizer.step()
            if engine:
                # A visit's last step also rounds the chunk and folds the assist, which is the same on every chunk.
                engine.step += (engine.plan.interval - 1) * (chunk == 0)
                engine.end_step()
        self.model.zero_grad()

    def _products(self) -> Any:
        return nullcontext() if self.on_gpu else fp32_products(self.model)

    def _loss(self, batch: Batch) -> Tensor:
        job = self.job
        with self.memory.charging(ACTIVATIONS), torch.autocast("cpu", job.autocast, enabled=job.autocast is not None):
            inputs = self._inputs(batch)
            outputs = self.model(**inputs)
            loss = outputs.loss if job.objective.labelled else outputs.logits.sum()
            del outputs
            for model in filter(None, [*[self.model] * job.objective.extra_passes, self.reference]):
                self.memory.part = ACTIVATIONS
                with torch.no_grad():
                    model(**inputs)
            return loss

    def _enter_head(self, _: nn.Module, __: Any, outputs: Any) -> None:
        self.memory.part = HEAD
        if (hidden := outputs[0]).requires_grad:
            hidden.register_hook(lambda _: setattr(self.memory, "part", ACTIVATIONS))

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        """The costliest batch of this size: every token is scored, and one is padding, so that a mask is needed."""
        job, rows = self.job, batch.rows * self.job.objective.sequences
        ids = torch.full((1, rows * batch.length) if batch.flattened else (rows, batch.length), _TOKEN)
        inputs: dict[str, Any] = {"input_ids": ids}
        needs_mask = rows > 1 and "flash" not in (job.attention or "")
        if not batch.flattened:
            inputs["attention_mask"] = torch.ones_like(ids)
            inputs["attention_mask"][-1, -1] = not needs_mask
        elif needs_mask:
            inputs["position_ids"] = torch.arange(batch.length).repeat(rows)[None]
        if job.objective.fused_head:
            return inputs | {"labels": ids, "fused_lm_head": True}
        if not job.objective.labelled:
            return inputs | {"use_cache": False}
        if self.inner.can_generate():
            labels = torch.full((rows, batch.target_length), _TOKEN) if self.inner.config.is_encoder_decoder else ids
            return inputs | {"labels": labels, "use_cache": False}
        by_row = torch.zeros(rows, dtype=torch.long)
        if "start_positions" in inspect.signature(self.inner.forward).parameters:
            return inputs | {"start_positions": by_row, "end_positions": by_row}
        by_token = "TokenClassification" in type(self.inner).__name__
        return inputs | {"labels": torch.zeros_like(ids) if by_token else by_row}

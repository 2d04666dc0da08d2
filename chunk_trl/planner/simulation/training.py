"""A job's training on fake tensors, piece by piece, with the real engine, TRL's loss and the optimizer."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from chunk_trl.chunking import rounding
from chunk_trl.chunking.assist import full_rank
from chunk_trl.chunking.assist.choice import depth_with
from chunk_trl.chunking.assist.low_rank import FOLD_STEPS
from chunk_trl.chunking.assist.whitening import Whitener
from chunk_trl.chunking.backends.base import Backend
from chunk_trl.chunking.engine import ChunkEngine
from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.gradients.teacher_head import Side, divergence_from
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.chunking.needed import engine_runs
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.shrinking import Shrinker, shrunk_layers
from chunk_trl.models import precision
from chunk_trl.models.adapted import unwrapped
from chunk_trl.planner.job import Batch, Job
from chunk_trl.planner.simulation.answering import Answering, trace_answering
from chunk_trl.planner.simulation.fake_tensors import FakeTensors
from chunk_trl.planner.simulation.repeats import RepeatedLayers
from chunk_trl.planner.simulation.skeleton import build_on_meta, make_fake, make_inputs
from chunk_trl.planner.simulation.work import make_optimizer

PARTS = WEIGHTS, CHUNK, ACTIVATIONS, HEAD = "weights", "chunk", "activations", "head"
CACHE = "cache"  # a part only of a job that generates
_VISIT = 2 * FOLD_STEPS + 1  # so that a visit's first step, its last and a fold are three different steps
_orders: dict[Any, list[str]] = {}


@contextmanager
def fake_training(job: Job, on_gpu: bool) -> Iterator["FakeTraining"]:
    model = build_on_meta(job, on_gpu)
    reference = build_on_meta(job, on_gpu) if job.reference_model else None
    if job.teachers:  # each scores its own rows, one after the other
        widest = max(job.teachers, key=lambda teacher: teacher.config.get_text_config().hidden_size)
        reference = build_on_meta(job.of_teacher(widest), on_gpu)
    with ExitStack() as stack:
        memory = stack.enter_context(FakeTensors())
        stack.enter_context(_setting(rounding, "tiles", partial(_few_tiles, rounding.tiles, memory)))
        stack.enter_context(_setting(Whitener, "whiten", memory.once_per_shape(Whitener.whiten)))
        if job.batch.images:  # a model counts its images' features by their values, which fake ones lack
            stack.enter_context(patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"))
        if on_gpu:  # fake tensors are on the CPU, which has smaller blocks than a card, and no fused kernel
            stack.enter_context(_setting(full_rank, "SLOW_IN_BF16", ()))
            stack.enter_context(_setting(head, "CPU_TILING", head.CARD_TILING))
            stack.enter_context(_setting(rounding, "add_rounded", lambda weights, update, *_: weights.add_(update)))
        yield FakeTraining(job, model, reference, memory, on_gpu)


def _few_tiles(tiles: Any, memory: FakeTensors, *matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The first tile is counted for all but the last."""
    *alike, last = tiles(*matrices)
    if alike:
        with memory.counting(memory.times * len(alike)):
            yield alike[0]
    yield last


@contextmanager
def _setting(module: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)


class FakeTraining:
    """After `load` and `start`, a step is `visit`, `passes` and `update`."""

    def __init__(self, job: Job, model: Any, reference: Any, memory: FakeTensors, on_gpu: bool) -> None:
        self.job, self.model, self.reference, self.memory, self.on_gpu = job, model, reference, memory, on_gpu
        self.inner = unwrapped(model)
        self.engine: ChunkEngine | None = None
        self.weights: list[nn.Parameter] = []  # what the optimizer holds
        self._repeats: list[RepeatedLayers] = []

    def load(self, checkpointing: bool) -> None:
        """What the trainers do to a model before its first step."""
        job = self.job
        with self.memory.charging(WEIGHTS):
            make_fake(self.model)
        if self.reference is not None:
            with self.memory.charging("" if job.teachers else WEIGHTS):  # `needs` counts a teacher, which may stream
                make_fake(self.reference.requires_grad_(False).eval())
        if job.objective.fused_head:
            add_fused_lm_head(self.inner, outputs=("log_probs", "entropy", "is_top1"))
            if self.reference is not None:
                add_fused_lm_head(self.reference)
        if not job.dropout:
            disable_dropout_in_model(self.model)
        if job.chunked or job.replay:
            use_sliced_head(self.model)
        if checkpointing:
            options = dict(job.checkpointing_options)
            every = options.pop("every_n_layers", 1)
            options.pop("offload", None)
            self.inner.activation_checkpointing_enable(options or None, every_n_layers=every)
        last = self.inner.get_decoder() if self.inner.config.is_encoder_decoder else self.inner.base_model
        last.register_forward_hook(self._enter_head)

    def start(self, chunk_num: int, *, sharded: bool, every_layer: bool) -> None:
        job, model = self.job, self.model
        with self.memory.charging(CHUNK):
            self.shrinker = Shrinker.without_values(
                shrunk_layers(model) if job.replay and job.replay.shrinks_every else {}
            )
            if job.chunked and engine_runs(model, chunk_num, sharded=sharded):
                self.engine = self._build_engine(chunk_num)
            self.weights = [weight for weight in model.parameters() if weight.requires_grad]
            self.optimizer = make_optimizer(job.optimizer, self.weights, self.on_gpu)
            # Every step but a run's first finds the optimizer's state, and all but a step's first batch a gradient.
            if self.engine:
                self.engine.start(Backend(self.optimizer, torch.device("cpu")), 1e-5, Path(), OffloadSettings())
                self.engine.begin_step()
                self._thin_assist(self.engine.assist)
            else:
                for weight in self.weights:
                    weight.register_post_accumulate_grad_hook(lambda done: self.memory.recharge(done.grad, CHUNK))
                    weight.grad = torch.empty_like(weight)
            self.optimizer.step()
            if job.passes == 1 and not job.replay_pass:
                model.zero_grad()
        for each in () if every_layer else filter(None, (model, self.reference)):
            self._repeats.append(RepeatedLayers(each, self.memory, None if self.engine else CHUNK))

    def visit(self, chunk: int) -> None:
        if self.engine:
            with self.memory.charging(CHUNK):
                self.engine.step = chunk * _VISIT
                self.engine.begin_step()

    def passes(self, batch: Batch) -> None:
        """Forward and backward."""
        self.model.train()
        tokens = batch.rows * batch.length * self.job.objective.sequences
        passing = self.engine.passing(tokens) if self.engine else nullcontext(lambda loss: loss)
        with self.memory.charging(ACTIVATIONS):
            # The loop holds all batches of a step, with their pixels, and the loader has the next one ready.
            others = self.job.accumulation - self.on_gpu if batch.images else 0
            waiting = [make_inputs(self.job, self.inner, batch) for _ in range(others)]
        with self._products(), self.memory.charging(HEAD), passing as anchored:
            anchored(self._loss(batch)).backward()
        del waiting
        self.memory.times = 1

    def update(self) -> None:
        with self.memory.charging(CHUNK):
            nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
            if self.engine:
                self.engine.end_step()
        self.model.zero_grad()

    def end_visit(self) -> None:
        """The write-back of a visit's last step, which rounds the chunk."""
        if self.engine:
            with self.memory.charging(CHUNK):
                self.engine.step += _VISIT - 1 - self.engine.step % _VISIT
                self.engine.end_step()

    def fold(self) -> None:
        if self.engine:
            with self.memory.charging(CHUNK), self.memory.counting(self.assisted_per_traced):
                self.engine.fold()

    def evaluate(self, batch: Batch) -> None:
        self.model.eval()
        with torch.no_grad(), self._products():
            self._loss(batch)

    def trace_answering(self) -> Answering:
        """Call it after `load` and before `start`, so that every layer runs."""
        assert self.job.generation
        self.model.eval()
        with self._products(), self._autocast():
            return trace_answering(self.inner, self.job.generation, self.memory)

    def generate(self, answering: Answering) -> None:
        with self.memory.charging(CACHE):
            cache = torch.empty(answering.cache_bytes, dtype=torch.uint8)
        with self.memory.charging(ACTIVATIONS):
            torch.empty(answering.other_bytes, dtype=cache.dtype)

    def shrink(self) -> None:
        with self.memory.charging(CHUNK):
            self.shrinker.shrink(torch.Generator())

    def hold(self, size: int) -> None:
        """So many bytes, for a moment."""
        with self.memory.charging(ACTIVATIONS):
            torch.empty(size, dtype=torch.uint8)

    def save(self) -> None:
        with self.memory.charging(CHUNK), self.engine.folded() if self.engine else nullcontext():
            self.model.state_dict()

    def _build_engine(self, chunk_num: int) -> ChunkEngine:
        job, named = self.job, dict(self.model.named_parameters())
        rank = job.assist_rank_with(chunk_num)
        plan = ChunkPlan(
            chunk_num=chunk_num,
            interval=_VISIT,
            strategy=job.strategy,
            order="ascending",
            state="reset",
            assist_rank=rank,
            seed=0,
            steps=_VISIT * chunk_num,
            weights=sum(weight.numel() for weight in named.values() if weight.requires_grad),
            chunk_depth=depth_with(rank, job.depth),
            batch_tokens=job.pass_rows * job.row_tokens,
            kept_layers=job.kept_layers,
        )
        # It takes a pass through every layer, and a search asks for the same model again and again.
        if (key := (type(self.model), str(self.inner.config), *named)) not in _orders:
            _orders.clear()
            with self.memory.charging(""), _setting(precision, "cpu_has_bf16", lambda: True):  # no tiles: many calls
                _orders[key] = forward_order(self.model)
        return ChunkEngine(self.model, plan, _orders[key], {name for name, weight in named.items() if weight.ndim > 1})

    def _thin_assist(self, assist: Any) -> None:
        """Folding takes the assist's layers one at a time, so one of each shape shows its peak."""
        traced = list({layer.weight.shape: layer for layer in assist.layers}.values())
        whole, part = (sum(layer.weight.numel() for layer in layers) for layers in (assist.layers, traced))
        assist.layers, self.assisted_per_traced = traced, round(whole / max(1, part))

    def _products(self) -> Any:
        return nullcontext() if self.on_gpu else precision.fp32_products(self.model)

    def _autocast(self) -> Any:
        return torch.autocast("cpu", self.job.autocast, enabled=self.job.autocast is not None)

    def _loss(self, batch: Batch) -> Tensor:
        job = self.job
        with self.memory.charging(ACTIVATIONS), self._autocast():
            inputs = make_inputs(job, self.inner, batch)
            loss = self._divergence(inputs, batch) if job.teachers else self._own_loss(inputs)
        for repeats in self._repeats:
            repeats.end_forward()
        return loss

    def _own_loss(self, inputs: dict[str, Any]) -> Tensor:
        objective, outputs = self.job.objective, self.model(**inputs)
        loss = outputs.loss if objective.labelled else outputs.logits.sum()
        del outputs
        for model in filter(None, [*[self.model] * objective.extra_passes, self.reference]):
            self.memory.part = ACTIVATIONS
            with torch.no_grad():
                model(**inputs)
        return loss

    def _divergence(self, inputs: dict[str, Any], batch: Batch) -> Tensor:
        def side(model: Any) -> Side:
            self.memory.part = ACTIVATIONS
            found = model.base_model(inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
            answers = found.last_hidden_state[:, -max(1, int(batch.scored * batch.length)) :]
            return Side(answers.flatten(0, 1), model.get_output_embeddings().weight[:rows])

        rows = len(weight := self.inner.get_output_embeddings().weight)
        student = replace(side(self.inner), weight=weight)
        with torch.no_grad(), nullcontext() if self.on_gpu else precision.fp32_products(self.reference):
            teacher = side(self.reference)
        self.memory.part = HEAD
        return divergence_from(student, teacher, 1.0)[0].sum()

    def _enter_head(self, _: nn.Module, __: Any, outputs: Any) -> None:
        self.memory.part = HEAD
        if (hidden := outputs[0]).requires_grad:
            hidden.register_hook(lambda _: setattr(self.memory, "part", ACTIVATIONS))

"""Trains a live model one chunk at a time: fills the slots, routes gradients into them, and writes them back."""

import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.chunking.assist.choice import FULL
from chunk_trl.chunking.assist.full_rank import FullRankAssist, Step
from chunk_trl.chunking.assist.low_rank import FOLD_STEPS, Assist, assisted_layers, head_rate
from chunk_trl.chunking.backends.base import Backend
from chunk_trl.chunking.gradients.lean_layers import LeanLayers
from chunk_trl.chunking.gradients.routing import GradientRouter
from chunk_trl.chunking.gradients.sites import Slice
from chunk_trl.chunking.gradients.truncation import BackwardTruncation
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.offload.state_swap import StateSwapper
from chunk_trl.chunking.offload.transfers import Transfers
from chunk_trl.chunking.partition import Chunk, matrix_shape, partition
from chunk_trl.chunking.rounding import round_stochastically
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.slots import ASSIST, DECAYED, MODULE_NAME, STEADY_DECAYED, STEADY_UNDECAYED, UNDECAYED, Slots
from chunk_trl.models.split_weights import full_shape, whole


class ChunkEngine:
    """Takes over a model's trainable weights until `close()`. The `steady` ones are in no chunk, and always train.

    Once it is built, only the slots require gradients: build the optimizer from `parameter_groups`, wrap the model,
    and call `start`. A step is then `begin_step`, forward and backward passes inside `passing`, `before_update`, the
    optimizer's step, and `end_step`.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: ChunkPlan,
        order: list[str],
        decayed: Collection[str],
        steady: Collection[str] = (),
    ) -> None:
        self.model, self.plan, self.order = model, plan, order
        named = dict(model.named_parameters())
        self.shapes = {name: full_shape(named[name]) for name in order if named[name].requires_grad}
        in_turn = {name: shape for name, shape in self.shapes.items() if name not in steady}
        always = {name: shape for name, shape in self.shapes.items() if name in steady}
        self.chunks = partition(in_turn, plan.chunk_num, plan.strategy)
        self._in_turn, self._ends = list(in_turn), list(accumulate(shape.numel() for shape in in_turn.values()))
        self.steady = partition(always, 1)[0] if always else ()
        self._slot_of = {name: DECAYED if name in decayed else UNDECAYED for name in in_turn}
        self._slot_of |= {name: STEADY_DECAYED if name in decayed else STEADY_UNDECAYED for name in always}
        self.step, self.wait_seconds = 0, 0.0
        self.active: int | None = None
        self.started = False
        self.fold_steps = FOLD_STEPS
        self._shares: dict[str, float] = {}  # of this step's update, for the slots that do not take all of it
        self._scheduled: list[tuple[dict[str, Any], Any]] = []  # groups whose rate is lowered, and what it was

        low_rank = 0 if plan.assist_rank == FULL else int(plan.assist_rank)
        self.assist = Assist(assisted_layers(model, in_turn, low_rank), under_head=bool(self.steady))
        needs = [self._sizes(chunk) for chunk in (*self.chunks, self.steady)]
        kinds = (DECAYED, UNDECAYED, STEADY_DECAYED, STEADY_UNDECAYED)
        sizes = {slot: max(need[slot] for need in needs) for slot in kinds}
        sizes[ASSIST] = sum(layer.size for layer in self.assist.layers)
        self.slots = Slots(sizes, named[next(iter(self.shapes))].device)
        self.router = GradientRouter(model, list(self.shapes), [layer.module for layer in self.assist.layers])
        self.full_assist = FullRankAssist(model, in_turn, decayed, self.router) if plan.assist_rank == FULL else None
        self._truncation = BackwardTruncation(model, order)
        self._lean_layers = LeanLayers(model).in_place if self.full_assist else nullcontext
        model.add_module(MODULE_NAME, self.slots)

    @property
    def coverage(self) -> float:
        """The share of the weights that have trained."""
        if self.full_assist and self.step:
            visits = range(0, min(self.step, self.plan.cycle_steps), self.plan.interval)
            lowest = min(map(self._lowest_at, visits))
            return 1 - (self._ends[lowest - 1] if lowest else 0) / self.plan.weights
        turns = [self.chunks[chunk] for chunk in self.plan.visited(self.step)] + [self.steady] * (self.step > 0)
        return sum(piece.size for chunk in turns for piece in chunk) / self.plan.weights

    def parameter_groups(self, weight_decay: float, defaults: dict[str, Any]) -> list[dict[str, Any]]:
        """One group for each slot, in the slots' order. `defaults` are the optimizer's."""
        head = {"lr": head_rate(defaults["lr"])} if self.plan.assist_rank else {}
        settings = {
            DECAYED: {"weight_decay": weight_decay},
            UNDECAYED: {"weight_decay": 0.0},
            STEADY_DECAYED: {"weight_decay": weight_decay, **head},
            STEADY_UNDECAYED: {"weight_decay": 0.0, **head},
            ASSIST: self.assist.optimizer_settings(defaults),
        }
        return [{"params": [value], **settings[slot]} for slot, value in self.slots.values.items()]

    def start(self, backend: Backend, learning_rate: float, output_dir: Path, settings: OffloadSettings) -> None:
        self.backend = backend
        backend.start(self.model, self.slots, self.router.wake)
        backend.settle()
        self.router.start()
        self.assist.start(self.slots, learning_rate, self.plan.seed, shown=not backend.splits_weights)
        if self.full_assist:
            self.full_assist.start(backend.device, backend.processes, self.plan.seed)
            self.slots.before_ready = partial(self._end_backward, self.full_assist)
        self._transfers = Transfers(backend.device, settings)
        self.swapper = StateSwapper(self.plan.state, backend, self._transfers, output_dir)
        self._narrow = any(weight.dtype.itemsize < 4 for weight in self.router.weights.values())
        self._steady_slices = self._load(self.steady)
        self._chunk_slices: list[Slice] = []
        self.started = True

    def list_slots(self, listed: bool) -> None:
        """Whether `model.parameters()` has the slots. Clipping needs them, and code that copies the model must not
        meet them. Under a sharding engine they stay."""
        if self.backend.sharding is None:
            delattr(self.model, MODULE_NAME)
            (setattr if listed else object.__setattr__)(self.model, MODULE_NAME, self.slots)

    def begin_step(self, passes: int = 1, loss_scale: float | None = None) -> None:
        """`passes` is the number of batches that the step accumulates, and `loss_scale` is fp16's."""
        self.backend.settle()
        if self.plan.begins_visit(self.step):
            began = time.perf_counter()
            self._switch(self.plan.chunk_at(self.step))
            self.wait_seconds += time.perf_counter() - began
        self.slots.zero_gradients()
        self.backend.push()
        if self.full_assist:
            group = self.backend.groups[0]  # the chunk's, with the schedule's rate for this step
            rate, generator = float(group["lr"]), self._generator(1)
            step = Step(self.step, rate, group["weight_decay"], passes, loss_scale or 1.0, generator)
            self.full_assist.begin_step(step)
        self._scales_loss, self._shares = loss_scale is not None, {}
        if self.backend.sharding:
            self._transfers.join()  # DeepSpeed updates inside its backward call

    @contextmanager
    def passing(self, tokens: int | None = None) -> Iterator[Callable[[Tensor], Tensor]]:
        """Encloses a forward and a backward pass. It gives a function that makes a loss the one to run backward from.

        A pass of fewer `tokens` than the plan has room for recomputes fewer layers, unless the weights are split: then
        all processes must run the same layers.
        """
        kept, is_anchored = self.plan.kept_layers, False
        if tokens and not self.backend.splits_weights:
            kept = max(kept, kept * self.plan.batch_tokens // tokens)
        self._truncation.checkpoint_all_but(kept)

        def anchored(loss: Tensor) -> Tensor:
            nonlocal is_anchored
            loss, is_anchored = loss + take_anchor(), True
            if self.full_assist:  # if the loss is not finite then no gradient is, so the assist rests
                zero_or_nan = loss.detach() * 0
                loss.register_hook(lambda gradient: gradient + zero_or_nan)
            return loss

        self.list_slots(False)  # GRPO sends the weights to vLLM in here
        with self._lean_layers(), self.backend.anchoring() as take_anchor:
            yield anchored
            if not is_anchored:  # the caller has run backward by itself
                take_anchor().backward()
        self.list_slots(True)

    def before_update(self) -> None:
        self._transfers.join()
        if self.full_assist and (size := self.full_assist.gradient_size()) < 1:
            # Fresh moments would make a whole step of any gradient, however little is left to learn.
            self._shares = dict.fromkeys((DECAYED, UNDECAYED), size)
            for group, slot in zip(self.backend.groups, self.slots.values, strict=True):
                if slot in self._shares and not self.backend.sharding:  # DeepSpeed has updated by now
                    self._scheduled.append((group, group["lr"]))
                    group["lr"] = group["lr"] * size

    def drop_non_finite(self) -> bool:
        """With the full-rank assist, empty the slots' gradients if they are not finite, and say whether they were."""
        if self.full_assist and self.backend.sharding:  # each pass has done so for itself
            return math.isnan(self.full_assist.gradient_size())
        gradients = self.slots.gradients.values()
        if dropped := bool(self.full_assist and not torch.stack([each.sum() for each in gradients]).isfinite().all()):
            self.slots.zero_gradients()
        return dropped

    def end_step(self, *, skipped: bool = False) -> None:
        """Write the masters back, so that the model is current. A `skipped` step does not count towards the visit."""
        self.router.sleep()
        while self._scheduled:
            group, group["lr"] = self._scheduled.pop()
        if skipped:
            return
        self.backend.settle()
        self.backend.pull(self._shares)
        self.step += 1
        self.assist.straighten()
        if self.step % self.fold_steps == 0:
            self.assist.fold(self._generator(1))
        self._write_back()

    def set_learning_rate(self, rate: float) -> None:
        """The low-rank assist's steps are sized by the peak rate. Everything else follows the optimizer's."""
        self.fold()
        self.assist.set_scales(rate)

    def fold(self) -> None:
        """Put the assist into the weights now, for code that reads them without `state_dict()`."""
        self.backend.settle()
        if self.assist.layers:
            self.assist.fold(self._generator(1))
            self._write_back()

    def folded(self) -> AbstractContextManager[None]:
        """For saving: inside it the weights themselves hold the assist, so `state_dict()` needs no copy of them."""
        if self.backend.sharding is None:
            return self.assist.folded_in_place()
        self.fold()  # for good, since the sharding engine goes on to write the weights in a form of its own
        return nullcontext()

    def activate(self, chunk: int) -> None:
        """Copy a chunk's weights into the slots, and send their gradients there, from the next step on."""
        self.router.clear()
        self.active = chunk
        used = self._sizes(self.chunks[chunk])
        for slot in self.slots.sizes.keys() & {DECAYED, UNDECAYED}:
            self.slots.masters[slot][used[slot] :] = 0
        self._chunk_slices = self._load(self.chunks[chunk])
        lowest = self.chunks[chunk][0].name
        if self.full_assist:
            lowest = self._in_turn[min(self._in_turn.index(lowest), self._lowest_at(self.step))]
            self.full_assist.reach(lowest)
        for part in (*self._chunk_slices, *self._steady_slices):
            self.router.add(part)
        self._truncation.start_at(lowest)

    def close(self) -> None:
        """Leave an ordinary model, with the `requires_grad` flags it came with.

        It also runs when this process has failed, so it waits for no other: split weights need a `fold` first.
        """
        if self.started:
            self.assist.close()
            self.swapper.store.close()
            self._transfers.pool.clear()
        self.router.close()
        self._truncation.remove()
        delattr(self.model, MODULE_NAME)

    def _end_backward(self, assist: FullRankAssist) -> Tensor | float:
        """A sharding engine is about to take the pass's gradients. Only a loss scaler may see any that overflowed."""
        zero_or_nan = assist.end_backward()
        # This also waits for the device, so the next pass gathers no shard that is still being written.
        if self.backend.sharding and math.isnan(zero_or_nan) and not self._scales_loss:
            self.slots.zero_gradients()
            return 0.0
        return zero_or_nan

    def _switch(self, chunk: int) -> None:
        if self.swapper.keeps and chunk == self.active:
            return
        if self.swapper.keeps and self.active is not None:
            for part, weights in self._places(self._chunk_slices if self._narrow else ()):
                part.master.sub_(weights)
            self.swapper.put(self.active, remainder=self._narrow)
        self.activate(chunk)
        self.swapper.take(chunk, remainder=self._narrow)
        self.swapper.prefetch(self.plan.chunk_at(self.step + self.plan.interval))
        self._transfers.after_switch(chunk)

    def _lowest_at(self, step: int) -> int:
        """The place in forward order of the lowest weight that the full-rank assist trains in this step."""
        return bisect_right(self._ends, self.plan.uncrossed_at(step) * self._ends[-1])

    def _load(self, chunk: Chunk) -> list[Slice]:
        used: Counter[str] = Counter()
        slices = []
        for piece in chunk:
            slot = self._slot_of[piece.name]
            slices.append(Slice(piece, *self.slots.views(slot, used[slot], piece.shape)))
            used[slot] += piece.size
        for part, weights in self._places(slices):
            part.master.copy_(weights)
        return slices

    def _write_back(self) -> None:
        # At the end of a visit `reset` drops the masters, and rounding to nearest would drop every small update too.
        last_chance = self._narrow and not self.swapper.keeps and self.plan.begins_visit(self.step)
        generator = self._generator(0) if last_chance else None
        for part, weights in self._places(self._chunk_slices, write=True):
            if generator is not None and weights.dtype.itemsize < 4:
                round_stochastically(weights, part.master, generator)
            else:
                weights.copy_(part.master)
        for part, weights in self._places(self._steady_slices, write=True):
            weights.copy_(part.master)

    def _places(self, slices: Iterable[Slice], *, write: bool = False) -> Iterator[tuple[Slice, Tensor]]:
        """Each slice with its place in the model."""
        for name, parts in groupby(slices, lambda part: part.piece.name):
            with whole(self.router.weights[name], write=write) as weight:
                for part in parts:
                    yield part, weight.view(matrix_shape(weight.shape))[part.piece.index]

    def _generator(self, purpose: int) -> torch.Generator:
        # A CPU generator uses only the low 32 bits of its seed.
        return torch.Generator(self.backend.device).manual_seed((self.plan.seed * 1_000_003 + self.step) * 2 + purpose)

    def _sizes(self, chunk: Chunk) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for piece in chunk:
            sizes[self._slot_of[piece.name]] += piece.size
        return sizes

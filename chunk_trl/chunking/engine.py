"""Trains a live model one chunk at a time: fills the slots, routes gradients into them, and writes them back."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.chunking import optimizer_state
from chunk_trl.chunking.assist import Assist, assisted_layers
from chunk_trl.chunking.fast_path import FAST_LAYERS, FastPath
from chunk_trl.chunking.partition import Chunk, Piece, matrix_shape, partition
from chunk_trl.chunking.rounding import round_stochastically
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.shortening import Shortening
from chunk_trl.chunking.sites import SITES, Site, Slice
from chunk_trl.chunking.slots import ASSIST, DECAYED, MODULE_NAME, UNDECAYED, Slots
from chunk_trl.chunking.stores import STORES, Resting


class ChunkEngine:
    """Takes over a model's trainable weights until `close()`.

    At first only the slots require gradients: build the optimizer, and wrap the model for DDP, at that point. Then
    put `begin_step` before each step's first forward pass, and `end_step` after each update that was not skipped.
    """

    def __init__(
        self, model: nn.Module, plan: ChunkPlan, order: list[str], decayed: Collection[str], learning_rate: float
    ) -> None:
        self.model, self.plan, self.order = model, plan, order
        named = dict(model.named_parameters())
        self.weights = {name: named[name] for name in order if named[name].requires_grad}
        self.chunks = partition({name: w.shape for name, w in self.weights.items()}, plan.chunk_num, plan.strategy)
        self.store = STORES[plan.state]()
        self.step = 0
        self.active: int | None = None
        self._slot_of = {name: DECAYED if name in decayed else UNDECAYED for name in self.weights}
        self._narrow = any(weight.dtype.itemsize < 4 for weight in self.weights.values())
        self._slices: list[Slice] = []
        self._removable: list[Any] = []

        layers = assisted_layers(model, self.weights, plan.assist_rank)
        needs = [self._sizes(chunk) for chunk in self.chunks]
        sizes = {slot: max(need[slot] for need in needs) for slot in (DECAYED, UNDECAYED)}
        device = next(iter(self.weights.values())).device
        self.slots = Slots(sizes | {ASSIST: sum(layer.size for layer in layers)}, device)

        for weight in self.weights.values():
            weight.data, weight.grad = weight.data.contiguous(), None
            SITES[weight] = Site()
            weight.requires_grad_(False)
        self.assist = Assist(layers, self.slots, learning_rate, plan.seed)
        self._always_fast = {layer.module: FastPath(layer.module, SITES[layer.weight]) for layer in layers}
        self._fast_layers = defaultdict(list)
        for module in model.modules():
            if isinstance(module, FAST_LAYERS) and module not in self._always_fast:
                self._fast_layers[id(module.weight)].append(module)
        self._shortening = Shortening(model, order)
        model.add_module(MODULE_NAME, self.slots)

    @property
    def coverage(self) -> float:
        visited = self.plan.visited(self.step)
        return sum(piece.size for chunk in visited for piece in self.chunks[chunk]) / self.plan.weights

    def begin_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.plan.begins_visit(self.step):
            self._switch(self.plan.chunk_at(self.step), optimizer)
        self.slots.zero_gradients()

    def end_step(self) -> None:
        """Write the master weights back, so that the model is current."""
        self.step += 1
        generator = None
        if self._narrow and not self.store.keeps and self.plan.begins_visit(self.step):
            # The master is about to be dropped, and rounding to nearest would drop every small update with it.
            generator = torch.Generator(self._slices[0].master.device).manual_seed(self.plan.seed * 2**20 + self.step)
        for part in self._slices:
            target = self._view(part.piece)
            if generator is not None and target.dtype.itemsize < 4:
                round_stochastically(target, part.master, generator)
            else:
                target.copy_(part.master)

    def activate(self, chunk: int) -> None:
        """Copy a chunk's weights into the slots, and send their gradients there."""
        self._rest()
        self.active = chunk
        used: Counter[str] = Counter()
        for piece in self.chunks[chunk]:
            slot, weight = self._slot_of[piece.name], self.weights[piece.name]
            part = Slice(piece, *self.slots.views(slot, used[slot], piece.shape))
            used[slot] += piece.size
            part.master.copy_(self._view(piece))
            self._slices.append(part)
            site = SITES[weight]
            if not site.slices:
                weight.requires_grad_(True)
                self._removable.append(weight.register_post_accumulate_grad_hook(site.take_gradient))
                self._removable += [FastPath(layer, site) for layer in self._fast_layers[id(weight)]]
            site.slices.append(part)
        for slot, value in self._chunk_slots().items():
            value.data[used[slot] :] = 0
        self._shortening.start_at(self.chunks[chunk][0].name)

    def close(self) -> None:
        """Leave an ordinary model, with the assist folded in and the `requires_grad` flags it came with."""
        self._rest()
        self.assist.fold()
        for change in (*self._always_fast.values(), self._shortening):
            change.remove()
        delattr(self.model, MODULE_NAME)
        for weight in self.weights.values():
            del SITES[weight]
            weight.requires_grad_(True)

    def _switch(self, chunk: int, optimizer: torch.optim.Optimizer) -> None:
        if self.active is not None and self.store.keeps:
            self.store.put(self.active, self._resting(optimizer))
        self.activate(chunk)
        resting = self.store.take(chunk)
        for slot, value in self._chunk_slots().items():
            state = optimizer.state.get(value, {})
            if resting is None:
                optimizer_state.empty(state)
                continue
            optimizer_state.restore(state, resting[slot]["optimizer"])
            if "master" in resting[slot]:
                value.data.copy_(resting[slot]["master"])

    def _resting(self, optimizer: torch.optim.Optimizer) -> Resting:
        resting: Resting = {}
        for slot, value in self._chunk_slots().items():
            resting[slot] = {"optimizer": optimizer_state.copy_to_host(optimizer.state.get(value, {}))}
            if self._narrow:
                resting[slot]["master"] = value.data.to("cpu", copy=True)
        return resting

    def _rest(self) -> None:
        while self._removable:
            self._removable.pop().remove()
        while self._slices:
            weight = self.weights[self._slices.pop().piece.name]
            weight.requires_grad_(False)
            SITES[weight].slices = []

    def _chunk_slots(self) -> dict[str, nn.Parameter]:
        return {slot: value for slot, value in self.slots.values.items() if slot != ASSIST}

    def _view(self, piece: Piece) -> Tensor:
        weight = self.weights[piece.name].data
        return weight.view(matrix_shape(weight.shape))[piece.index]

    def _sizes(self, chunk: Chunk) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for piece in chunk:
            sizes[self._slot_of[piece.name]] += piece.size
        return sizes

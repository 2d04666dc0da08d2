"""The low-rank assist: low-rank updates on linear layers, trained wherever the backward pass goes anyway.

A layer's update is `scale · up @ down`. The rows of `down` are kept orthonormal, so they only choose directions, and
`up` alone sets how far the layer moves. Every few steps the update is folded into the weight and `up` starts again
from zero. That keeps a turn of `down` from disturbing all that was learned, and lets the total change reach any rank.
In between, forward passes add the update and `state_dict()` shows it folded in.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.chunking.gradients.sites import SITES, Factors
from chunk_trl.chunking.gradients.sliced_layers import LINEAR_LAYERS
from chunk_trl.chunking.rounding import round_stochastically
from chunk_trl.chunking.slots import ASSIST, Slots
from chunk_trl.models.split_weights import full_shape, root_mean_square, whole

GAIN = 6.0  # a full Adam step moves a weight by this many learning rates,
LARGEST_SHARE = 0.005  # but by no more than this share of the layer's weights: larger low-rank steps do harm
TURN = 0.05  # radians that a full Adam step turns a row of `down`
MOMENTUM = 0.6  # many layers get a gradient only now and then, and 0.9 keeps it for too long
FOLD_STEPS = 8
# Under a new task head that is slower than they are, the layers learn the commonest label and lose their features.
LARGEST_SHARE_UNDER_HEAD = 0.0025
HEAD_GAIN, LARGEST_HEAD_RATE = 10.0, 1e-3


@dataclass(frozen=True)
class AssistedLayer:
    name: str
    module: nn.Module
    rank: int

    @property
    def weight(self) -> Tensor:
        return self.module.weight  # type: ignore[return-value]

    def out_in(self, matrix: Tensor) -> Tensor:
        return matrix if isinstance(self.module, nn.Linear) else matrix.T

    @property
    def height(self) -> int:
        return full_shape(self.weight)[0 if isinstance(self.module, nn.Linear) else 1]

    @property
    def width(self) -> int:
        return full_shape(self.weight).numel() // self.height

    @property
    def size(self) -> int:
        return self.rank * (self.height + self.width)

    @property
    def factors(self) -> Factors:
        return SITES[self.weight].factors

    def update(self) -> Tensor:
        """In fp32, and laid out as the weight is."""
        with torch.autocast(self.factors.up.device.type, enabled=False):
            return self.out_in((self.factors.scale * self.factors.up) @ self.factors.down)

    def folded(self, update: Tensor) -> Tensor:
        return (self.weight.data + update).to(self.weight.dtype).contiguous()


def assisted_layers(model: nn.Module, trainable: Collection[str], rank: int) -> list[AssistedLayer]:
    """Trainable linear layers, but not the head or a shared weight: other code reads those without the layer."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    return [
        AssistedLayer(name, module, min(rank, *full_shape(module.weight)))
        for name, module in model.named_modules()
        if rank and isinstance(module, LINEAR_LAYERS) and module is not head
        if f"{name}.weight" in trainable and owners[id(module.weight)] == 1
    ]


def head_rate(rate: float) -> float:
    """Of a new task head over assisted layers."""
    return max(rate, min(HEAD_GAIN * rate, LARGEST_HEAD_RATE))


class Assist:
    def __init__(self, layers: list[AssistedLayer], *, under_head: bool) -> None:
        self.layers = layers
        self._largest_share = LARGEST_SHARE_UNDER_HEAD if under_head else LARGEST_SHARE
        # One rate serves both factors. It is set for `down`, and each layer's scale makes it right for `up`.
        self.rate = TURN / math.sqrt(median([layer.width for layer in layers] or [1]))
        self._hooks: list[Any] = []
        self._in_place = False

    def start(self, slots: Slots, learning_rate: float, seed: int, *, shown: bool) -> None:
        """`shown` makes `state_dict()` show the updates, which needs whole weights."""
        generator, offset = torch.Generator().manual_seed(seed), 0
        for layer in self.layers:
            down = slots.views(ASSIST, offset, (layer.rank, layer.width))
            up = slots.views(ASSIST, offset + layer.rank * layer.width, (layer.height, layer.rank))
            offset += layer.size
            directions = torch.randn(layer.width, layer.rank, generator=generator)
            down[0].copy_(torch.linalg.qr(directions).Q.T)
            SITES[layer.weight].factors = Factors(*down, *up, 0.0)
            if shown:
                self._hooks.append(layer.module.register_state_dict_post_hook(partial(self._show_folded, layer)))
        self.set_scales(learning_rate)

    def set_scales(self, learning_rate: float) -> None:
        """Call it only while `up` is zero, as after a fold."""
        for layer in self.layers:
            with whole(layer.weight) as weight:
                step = min(GAIN * learning_rate, self._largest_share * root_mean_square(weight))
            layer.factors.scale = step * math.sqrt(layer.width / layer.rank) / self.rate

    def optimizer_settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        betas = {"betas": (MOMENTUM, *defaults["betas"][1:])} if "betas" in defaults else {}
        return {"lr": self.rate, "weight_decay": 0.0, **betas}

    def straighten(self) -> None:
        """Make the rows of `down` orthonormal again, leaving `up @ down` as it is."""
        for layer in self.layers:
            down, up = layer.factors.down, layer.factors.up
            gram = down @ down.T
            gram.diagonal().add_(1e-4)  # factorizable even if two rows have come to coincide
            triangle = torch.linalg.cholesky_ex(gram).L
            down.copy_(torch.linalg.solve_triangular(triangle, down, upper=False))
            up.copy_(up @ triangle)

    def fold(self, generator: torch.Generator) -> None:
        for layer in self.layers:
            update = layer.update()
            for part in SITES[layer.weight].slices:
                part.master.add_(update[part.piece.index])
            with whole(layer.weight, write=True) as weight:
                if weight.dtype.itemsize < 4:
                    round_stochastically(weight, update.add_(weight), generator)
                else:
                    weight.add_(update)
            layer.factors.up.zero_()

    def close(self) -> None:
        """Leave the weights as `state_dict()` shows them. Updates that it does not show are the caller's to fold."""
        for hook, layer in zip(self._hooks, self.layers, strict=False):
            hook.remove()
            layer.weight.data.copy_(layer.folded(layer.update()))

    @contextmanager
    def folded_in_place(self) -> Iterator[None]:
        corrections = self.corrections()
        for layer in self.layers:
            layer.weight.data.copy_(layer.folded(layer.update()))
        self._in_place = True
        try:
            yield
        finally:
            self._in_place = False
            self.unfold([layer.factors.scale for layer in self.layers], corrections)

    def corrections(self) -> dict[str, Tensor]:
        """The few weights that rounding keeps from coming back when the update is taken off a folded layer."""
        found = {}
        for layer in self.layers if self._hooks else ():
            update, exact = layer.update(), layer.weight.data
            wrong = ((layer.folded(update) - update).to(exact.dtype) != exact).reshape(-1).nonzero().squeeze(1)
            found[f"{layer.name}.where"], found[f"{layer.name}.value"] = wrong.int().cpu(), exact.view(-1)[wrong].cpu()
        return found

    def unfold(self, scales: list[float], corrections: Mapping[str, Tensor]) -> None:
        """Turn the folded weights of a checkpoint back into the very ones that were training."""
        for layer, scale in zip(self.layers, scales, strict=True):
            layer.factors.scale = scale
        for layer in self.layers if self._hooks else ():
            weight = layer.weight.data.copy_(layer.folded(-layer.update()))
            where, value = (corrections[f"{layer.name}.{part}"].to(weight.device) for part in ("where", "value"))
            weight.view(-1)[where.long()] = value.to(weight.dtype)

    def _show_folded(self, layer: AssistedLayer, _: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
        if not self._in_place and layer.factors.up.any():
            # On the host, since a second copy of the model would not fit on the card.
            state[f"{prefix}weight"] = layer.folded(layer.update()).cpu()

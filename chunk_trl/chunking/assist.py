"""The assist: low-rank updates on linear layers, trained wherever the backward pass goes anyway.

The factors stay beside the weights while training, because 16-bit weights would round each step's change away.
Forward passes add them, `state_dict()` shows them folded in, and `fold()` makes that lasting.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.chunking.fast_path import LINEAR_LAYERS
from chunk_trl.chunking.sites import SITES, Factors
from chunk_trl.chunking.slots import ASSIST, Slots

# An Adam step on `down` moves a layer's narrow activations by about its rate times the layer's width, whatever the
# size of the weights. So the factors' rate follows the width, and their scale carries the run's learning rate.
RATE_TIMES_WIDTH = 0.6
GAIN = 20.0


@dataclass(frozen=True)
class AssistedLayer:
    name: str
    module: nn.Module
    weight: Tensor
    rank: int

    def out_in(self, matrix: Tensor) -> Tensor:
        return matrix if isinstance(self.module, nn.Linear) else matrix.T

    @property
    def size(self) -> int:
        return self.rank * sum(self.weight.shape)


def assisted_layers(model: nn.Module, trainable: Mapping[str, Tensor], rank: int) -> list[AssistedLayer]:
    """Trainable linear layers, but not the head or a shared weight: other code reads those without the layer."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    return [
        AssistedLayer(name, module, module.weight, min(rank, *module.weight.shape))
        for name, module in model.named_modules()
        if rank and isinstance(module, LINEAR_LAYERS) and module is not head
        if f"{name}.weight" in trainable and owners[id(module.weight)] == 1
    ]


def assist_rate(layers: list[AssistedLayer]) -> float:
    return RATE_TIMES_WIDTH / median(layer.out_in(layer.weight).shape[1] for layer in layers)


class Assist:
    def __init__(self, layers: list[AssistedLayer], slots: Slots, learning_rate: float, seed: int) -> None:
        self.layers = layers
        self._hooks = []
        generator, offset = torch.Generator().manual_seed(seed), 0
        for layer in layers:
            outputs, inputs = layer.out_in(layer.weight).shape
            down = slots.views(ASSIST, offset, (layer.rank, inputs))
            up = slots.views(ASSIST, offset + layer.rank * inputs, (outputs, layer.rank))
            offset += layer.size
            down[0].copy_(torch.empty(layer.rank, inputs).uniform_(-1, 1, generator=generator) * inputs**-0.5)
            SITES[layer.weight].factors = Factors(*down, *up, scale=0.0)
            self._hooks.append(layer.module.register_state_dict_post_hook(partial(_show_folded, layer)))
        self.set_scale(GAIN * learning_rate / assist_rate(layers) if layers else 0.0)

    def set_scale(self, scale: float) -> None:
        self.scale = scale
        for layer in self.layers:
            SITES[layer.weight].factors.scale = scale

    def fold(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for layer in self.layers:
            layer.weight.data.copy_(_shifted(layer, layer.weight, +1))

    def corrections(self) -> dict[str, Tensor]:
        """The few weights that rounding keeps from coming back when the update is taken off a folded layer."""
        found = {}
        for layer in self.layers:
            exact = layer.weight.data.view(-1)
            wrong = (_shifted(layer, _shifted(layer, layer.weight, +1), -1).view(-1) != exact).nonzero().squeeze(1)
            found[f"{layer.name}.where"], found[f"{layer.name}.value"] = wrong.int().cpu(), exact[wrong].cpu()
        return found

    def unfold(self, corrections: Mapping[str, Tensor]) -> None:
        """Turn the folded weights of a checkpoint back into the very ones that were training."""
        for layer in self.layers:
            weight = layer.weight.data.copy_(_shifted(layer, layer.weight, -1))
            where, value = (corrections[f"{layer.name}.{part}"].to(weight.device) for part in ("where", "value"))
            weight.view(-1)[where.long()] = value.to(weight.dtype)


def _shifted(layer: AssistedLayer, weight: Tensor, sign: int) -> Tensor:
    factors = SITES[layer.weight].factors
    with torch.autocast(weight.device.type, enabled=False):
        update = layer.out_in(factors.up @ factors.down)
    return torch.add(weight.data, update, alpha=sign * factors.scale).to(weight.dtype).contiguous()


def _show_folded(layer: AssistedLayer, _: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
    # On the host, since a second copy of the model would not fit on the card.
    state[f"{prefix}weight"] = _shifted(layer, layer.weight, +1).cpu()

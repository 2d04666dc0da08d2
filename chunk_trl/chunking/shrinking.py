"""Takes back most of each weight's change along the input directions that the base's own samples use most.

A linear layer's change reaches an input only as far as the two point the same way, so this keeps what the base
computes and leaves all other directions free. It follows any optimizer, and needs no copy of a weight: only the
weight's product with those directions is remembered.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.chunking import rounding
from chunk_trl.chunking.assist import full_rank
from chunk_trl.chunking.gradients.sites import SITES
from chunk_trl.chunking.gradients.sliced_layers import LINEAR_LAYERS
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.split_weights import full_shape, whole

DIRECTIONS, NARROWEST = 32, 32
_SPARE_DIRECTIONS = 8  # make the randomized decomposition's last ones accurate
_PARTS = ("basis", "shares", "anchor")


@dataclass(frozen=True)
class Directions:
    basis: Tensor  # (directions, in), with orthonormal rows
    shares: Tensor  # of a change along each, what is taken back
    anchor: Tensor  # (out, directions): the weight times the basis, as it was last left


def shrunk_layers(model: nn.Module) -> dict[str, Any]:
    """The trainable linear layers, an adapter's among them. Call it before the engine takes over the weights."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LINEAR_LAYERS)}
    trainable = {name: layer for name, layer in layers.items() if layer.weight.requires_grad}
    return {name: layer for name, layer in trainable.items() if _shape(layer)[1] >= NARROWEST}


class Shrinker:
    """With several processes, all make the same calls and the same change."""

    def __init__(self, layers: Mapping[str, Any], directions: Mapping[str, Directions]) -> None:
        self._layers, self._directions = layers, directions

    @classmethod
    def from_inputs(cls, model: Any, layers: Mapping[str, Any], ids: Tensor, kept: Tensor, strength: float) -> Self:
        """From the places `kept` in one pass over the batch `ids`.

        Of a change along a direction with n times the mean one's square, 1 / sqrt(1 + strength * n) will stay.
        """
        found: dict[str, tuple[Tensor, Tensor]] = {}

        def watch(name: str, inputs: Tensor) -> None:
            if name not in found and inputs.shape[:-1].numel() == ids.numel():
                found[name] = _largest_directions(inputs.reshape(ids.numel(), -1)[kept.flatten()], strength)

        cards = [ids.device] * (ids.device.type != "cpu")
        with ExitStack() as hooks, torch.random.fork_rng(cards, device_type=ids.device.type if cards else "cuda"):
            torch.manual_seed(0)
            for name, layer in layers.items():
                if layer is model.get_output_embeddings():  # it is given only the last places, to spare the logits
                    hook = unwrapped(model).base_model.register_forward_hook(lambda *x, n=name: watch(n, x[-1][0]))
                else:
                    hook = layer.register_forward_pre_hook(lambda _, inputs, n=name: watch(n, inputs[0]))
                hooks.enter_context(hook)
            model(input_ids=ids, use_cache=False, logits_to_keep=1)
        directions = {}
        for name, parts in found.items():
            basis, shares = map(broadcast, parts)
            with _matrix(layers[name]) as weight:
                basis = basis.to(_product_dtype(weight))
                directions[name] = Directions(basis, shares, _along(weight, basis))
        return cls(layers, directions)

    @classmethod
    def from_tensors(cls, layers: Mapping[str, Any], tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        stored = (name for name in layers if f"{name}.basis" in tensors)
        directions = {name: Directions(*(tensors[f"{name}.{part}"].to(device) for part in _PARTS)) for name in stored}
        return cls(layers, directions)

    @classmethod
    def without_values(cls, layers: Mapping[str, Any]) -> Self:
        """For the planner."""
        directions = {}
        for name, layer in layers.items():
            height, width = _shape(layer)
            count = min(DIRECTIONS, width // 4)
            directions[name] = Directions(
                torch.empty(count, width, dtype=_product_dtype(layer.weight)),
                torch.empty(count),
                torch.empty(height, count),
            )
        return cls(layers, directions)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a resume needs."""
        return {f"{name}.{part}": getattr(each, part) for name, each in self._directions.items() for part in _PARTS}

    @torch.no_grad()
    def shrink(self, generator: torch.Generator) -> None:
        """All that has changed since the last call. The engine's masters of the active chunk are changed alike."""
        for name, each in self._directions.items():
            layer = self._layers[name]
            with _matrix(layer, write=True) as weight:
                basis = each.basis.to(_product_dtype(weight))
                along = _along(weight, basis)
                back = (each.anchor - along).mul_(each.shares)
                torch.add(along, back, out=each.anchor)
                if weight.dtype == torch.float32:
                    weight.addmm_(back, basis)
                else:
                    for rows, part, ones in rounding.tiles(weight, back.to(basis), torch.ones_like(back[:, :1])):
                        rounding.add_update(rows, part @ basis, ones, 1.0, generator)
            left, right = (basis.T, back.T) if isinstance(layer, Conv1D) else (back, basis)
            for active in getattr(SITES.get(layer.weight), "slices", ()):
                rows_index, columns_index = active.piece.index
                active.master.addmm_(left[rows_index].float(), right[:, columns_index].float())


def _largest_directions(inputs: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    with torch.autocast(inputs.device.type, enabled=False):
        inputs = inputs.float()
        count = min(DIRECTIONS, inputs.shape[1] // 4, len(inputs))
        _, sizes, basis = torch.svd_lowrank(inputs, q=min(count + _SPARE_DIRECTIONS, *inputs.shape))
        over_mean = (sizes[:count].square() * inputs.shape[1] / inputs.square().sum()).nan_to_num_(0.0)
        return basis.T[:count].contiguous(), 1 - (1 + strength * over_mean).rsqrt()


def _along(weight: Tensor, basis: Tensor) -> Tensor:
    if weight.dtype == basis.dtype:
        return (weight @ basis.T).float()
    return torch.cat([rows.to(basis) @ basis.T for rows in weight.split(max(1, rounding.TILE // weight.shape[1]))])


def _product_dtype(weight: Tensor) -> torch.dtype:
    """Many CPUs multiply 16-bit matrices slowly, and a small change would underflow in fp16."""
    return (
        torch.bfloat16
        if weight.dtype == torch.bfloat16 and weight.device.type not in full_rank.SLOW_IN_BF16
        else torch.float32
    )


@contextmanager
def _matrix(layer: Any, *, write: bool = False) -> Iterator[Tensor]:
    """The weight as (out, in)."""
    with whole(layer.weight, write=write) as weight:
        yield weight.T if isinstance(layer, Conv1D) else weight


def _shape(layer: Any) -> tuple[int, ...]:
    return tuple(full_shape(layer.weight))[:: -1 if isinstance(layer, Conv1D) else 1]

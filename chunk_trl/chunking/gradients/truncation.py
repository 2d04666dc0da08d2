"""Keeps the backward pass from going below the lowest active weight, as activation checkpointing would make it."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from chunk_trl.chunking.gradients.sites import SITES


class BackwardTruncation:
    def __init__(self, model: nn.Module, order: list[str]) -> None:
        self._positions = {name: position for position, name in enumerate(order)}
        self._lowest = 0
        by_id = {id(weight): self._positions[name] for name, weight in model.named_parameters()}
        self._layer_ends = {
            layer: max((by_id[id(weight)] for weight in layer.parameters()), default=len(order))
            for layer in model.modules()
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing
        }
        # transformers makes every embedding's output require a gradient when it turns checkpointing on.
        self._places = {each: [by_id[id(weight)] for weight in each.parameters()] for each in _input_embeddings(model)}
        self._hooks = [embedding.register_forward_hook(self._cut_if_resting) for embedding in self._places]
        # The reentrant kind gives no gradients to a layer whose input needs none, as the lowest active one's does.
        self._reentrant = {module: run for module in model.modules() if (run := _reentrant_function(module))}
        for module, run in self._reentrant.items():
            _set_function(module, partial(run, use_reentrant=False))

    def start_at(self, name: str) -> None:
        self._lowest = self._positions[name]

    def checkpoint_all_but(self, kept: int) -> None:
        """The top `kept` layers hold their activations. Those below the backward pass do not even save their inputs."""
        for above, layer in enumerate(sorted(self._layer_ends, key=self._layer_ends.__getitem__, reverse=True)):
            layer.gradient_checkpointing = above >= kept and self._layer_ends[layer] >= self._lowest

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for layer in self._layer_ends:
            layer.gradient_checkpointing = True
        for module, run in self._reentrant.items():
            _set_function(module, run)

    def _cut_if_resting(self, embedding: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        # A tied embedding that trains as the head must not draw the backward pass down to itself.
        placed = zip(embedding.parameters(), self._places[embedding], strict=True)
        weights = (weight for weight, place in placed if not self._only_as_head(weight, place))
        sources = (*weights, *(value for value in inputs if isinstance(value, Tensor)))
        resting = isinstance(output, Tensor) and not any(source.requires_grad for source in sources)
        return output.detach() if resting else output

    def _only_as_head(self, weight: Tensor, place: int) -> bool:
        return weight in SITES and SITES[weight].step is not None and place < self._lowest


def _input_embeddings(model: nn.Module) -> set[nn.Module]:
    found = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            try:
                found.add(module.get_input_embeddings())
            except NotImplementedError:
                continue
    return {embedding for embedding in found if isinstance(embedding, nn.Module)}


def _reentrant_function(module: nn.Module) -> Any:
    run = getattr(module, "_gradient_checkpointing_func", None)
    return run if isinstance(run, partial) and run.keywords.get("use_reentrant") is not False else None


def _set_function(module: Any, run: Any) -> None:
    module._gradient_checkpointing_func = run

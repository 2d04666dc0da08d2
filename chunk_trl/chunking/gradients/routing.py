"""Sends the gradients of the active weights to their slices, and asks autograd for no others."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from chunk_trl.chunking.gradients.sites import SITES, Site, Slice
from chunk_trl.chunking.gradients.sliced_layers import SLICED_LAYERS, SlicedLayer


class GradientRouter:
    """Weights are found through their modules, because FSDP2 puts other tensors there: its shards when it wraps the
    model, and the gathered weights during a pass."""

    def __init__(self, model: nn.Module, names: list[str], assisted: Collection[nn.Module]) -> None:
        self._homes = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
        self.sites = {name: Site() for name in names}
        self._assisted: list[tuple[nn.Module, str]] = []
        self._sliced_layers = defaultdict(list)
        by_id, assisted = {id(self._current(name)): name for name in names}, set(assisted)
        for module in model.modules():
            if isinstance(module, SLICED_LAYERS) and (name := by_id.get(id(module.weight))):
                if module in assisted:
                    self._assisted.append((module, name))
                else:
                    self._sliced_layers[name].append(module)
        self.weights = {name: self._current(name) for name in names}
        self._training: list[str] = []
        self._lasting: list[SlicedLayer] = []
        self._passing: list[SlicedLayer] = []
        self._awake: dict[int, tuple[Tensor, Any]] = {}
        for weight in self.weights.values():
            weight.data, weight.grad = weight.data.contiguous(), None
            weight.requires_grad_(False)

    def start(self) -> None:
        """Call once the model is wrapped."""
        self.weights = {name: self._current(name) for name in self.weights}
        for name, weight in self.weights.items():
            SITES[weight] = self.sites[name]
        self._lasting = [SlicedLayer(module, self.sites[name]) for module, name in self._assisted]

    def add_step(self, name: str, step: Callable[[], None]) -> None:
        """Ask for this weight's whole gradient. Call it before any of the weight's slices is added."""
        self._enlist(
            name, [layer for layer in self._sliced_layers[name] if isinstance(layer, nn.Embedding)]
        ).step = step

    def add(self, part: Slice) -> None:
        self._enlist(part.piece.name, self._sliced_layers[part.piece.name]).slices.append(part)

    def _enlist(self, name: str, sliced: list[nn.Module]) -> Site:
        site = self.sites[name]
        if not site.trains:
            self._training.append(name)
            self._passing += [SlicedLayer(layer, site) for layer in sliced]
        return site

    def wake(self) -> None:
        """Make the active weights require gradients. Calling it again picks up weights that were swapped in since."""
        for name in self._training:
            for weight in (self.weights[name], self._current(name)):
                if id(weight) not in self._awake:
                    site = SITES[weight] = self.sites[name]
                    hook = weight.requires_grad_(True).register_post_accumulate_grad_hook(site.take_gradient)
                    self._awake[id(weight)] = weight, hook

    def sleep(self) -> None:
        """Between steps all weights count as frozen, which is what makes DeepSpeed's checkpoints hold them."""
        while self._awake:
            weight, hook = self._awake.popitem()[1]
            hook.remove()
            weight.requires_grad_(False)

    def clear(self) -> None:
        self.sleep()
        while self._passing:
            self._passing.pop().remove()
        while self._training:
            site = self.sites[self._training.pop()]
            site.slices, site.step, site.terms = [], None, []

    def close(self) -> None:
        self.clear()
        for path in self._lasting:
            path.remove()
        for name, weight in self.weights.items():
            self.sites[name].factors = None
            SITES.pop(weight, None)
            weight.requires_grad_(True)

    def _current(self, name: str) -> Tensor:
        return getattr(self._homes[name], name.rpartition(".")[2])

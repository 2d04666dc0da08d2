"""Which weights can stream, and which of them travel together."""

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from ...models.adapted import active_config, tuner_prefix

DEVICE, CPU, DISK = PLACES = ("device", "cpu", "disk")


@dataclass(frozen=True)
class Unit:
    """A layer's matrices, or a `table`: an embedding or a head, of which some rows may be fetched alone."""

    weights: tuple[nn.Parameter, ...]
    table: bool

    @property
    def size(self) -> int:
        return sum(weight.nbytes for weight in self.weights)


def find_units(model: nn.Module) -> list[Unit]:
    """In the order of a forward pass, with a tied embedding in its place as the head.

    Vectors and convolutions are small, and often go to kernels of a model's own, so they stay on the device. So does
    all of an adapter, which the optimizer steps as it is.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    adapted, prefix = active_config(model) is not None, tuner_prefix(model)
    places: dict[nn.Parameter, str] = {}
    tables, last = set(), set(head.parameters()) if head is not None else set()
    for path, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if adapted and (weight.requires_grad or (prefix and prefix in name)):
                continue
            if type(weight) is nn.Parameter and weight.is_floating_point() and weight.ndim > 1 and weight.numel():
                if weight in last or isinstance(module, nn.Embedding):
                    tables.add(places.setdefault(weight, name))
                elif layer := _layer_of(path):
                    places.setdefault(weight, layer)
    members = defaultdict(list)
    for weight, place in sorted(places.items(), key=lambda entry: entry[0] in last):
        members[place].append(weight)
    return [Unit(tuple(weights), place in tables and len(weights) == 1) for place, weights in members.items()]


def beyond(sizes: list[int], kept_bytes: int) -> int:
    """How many units stream if those at the top stay in `kept_bytes`. Backward crosses and changes them most often."""
    count = len(sizes)
    while count and sizes[count - 1] <= kept_bytes:
        count -= 1
        kept_bytes -= sizes[count]
    return count


def _layer_of(path: str) -> str | None:
    parts = path.split(".")
    return next((".".join(parts[: depth + 1]) for depth, part in enumerate(parts) if part.isdigit()), None)

"""Sends a model's weights to rest. The model then works as before, for training, evaluation and saving alike."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...model_folder import mapped_pages
from ...model_folder.working_copies import in_memory, working_copy
from ..offload.pinned import pinned_bytes
from ..offload.settings import OffloadSettings
from .lanes import Waits
from .tensor import Streamed
from .units import DISK, Unit, beyond, find_units
from .window import Home, Traffic, Window

_ATTRIBUTE = "weight_stream"


@dataclass(frozen=True)
class Stream:
    place: str
    streamed_bytes: int
    waits: Waits
    traffic: Traffic | None  # None where the CPU computes on the mapped files themselves


def stream_of(model: nn.Module) -> Stream | None:
    return next((found() for module in model.modules() if (found := vars(module).get(_ATTRIBUTE))), None)


def stream_weights(
    model: nn.Module, place: str, device: torch.device, folder: Path, settings: OffloadSettings, kept_bytes: int = 0
) -> None:
    """`place` is `cpu` or `disk`. The top `kept_bytes` of the model, and its small weights, stay on the device.

    With `disk`, each weight gets a working copy in `folder`, a frozen one too: its own file might be written over.
    """
    units = find_units(model)
    units = units[: beyond([unit.size for unit in units], kept_bytes)]
    size = sum(unit.size for unit in units)
    if place == DISK:
        limit, files = mapped_pages.PageLimit(), mapped_pages.private_files()
        limit.attach(model)
        for weight in (weight for unit in units for weight in unit.weights):
            weight.data = working_copy(weight.data, folder, limit)
        streamed = {weight for unit in units for weight in unit.weights}
        for weight in model.parameters() if device.type == "cpu" else ():
            if weight not in streamed and (mapped_pages.is_in(files, weight) or mapped_pages.is_shared(weight)):
                weight.data = in_memory(weight.data)  # or its pages would be given back with the others
    if place == DISK and computes_in_place(device):
        stream = Stream(place, size, _ReadAhead(model, units, limit, enabled=settings.enable_prefetch).waits, None)
    else:
        pins = _pin(units) if place != DISK and device.type == "cuda" and settings.pin_memory else {}
        window = Window(torch.empty(0, device=device).device, pinned=bool(pins), prefetch=settings.enable_prefetch)
        _replace(model, units, window, pins)
        stream = Stream(place, size, window.waits, window.traffic)
    # On the innermost model, which an adapter may be put on or taken off; and as a function, which no copy follows.
    setattr(getattr(model, "get_base_model", lambda: model)(), _ATTRIBUTE, lambda: stream)


def computes_in_place(device: torch.device) -> bool:
    return device.type == "cpu"


def _pin(units: list[Unit]) -> dict[nn.Parameter, Tensor]:
    """Move the weights to pinned memory, and return what keeps each pinned. Nothing, if the host refuses any."""
    pins = {}
    for weight in (weight for unit in units for weight in unit.weights):
        if (pin := pinned_bytes(weight.nbytes)) is None:
            return {}
        weight.data = pin.view(weight.dtype).view(weight.shape).copy_(weight.data)  # frees the first copy now
        pins[weight] = pin
    return pins


def _replace(model: nn.Module, units: list[Unit], window: Window, pins: dict[nn.Parameter, Tensor]) -> None:
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(weight, []).append((module, name))
    for number, unit in enumerate(units):
        window.units.append([])
        for weight in unit.weights:
            weight.data = values = weight.data.cpu().contiguous()
            window.units[-1].append(home := Home(window, number, unit.table, values, pins.get(weight)))
            streamed = nn.Parameter(Streamed(home, values), weight.requires_grad)
            for module, name in owners[weight]:
                setattr(module, name, streamed)
    for module in {module for unit in units for weight in unit.weights for module, _ in owners[weight]}:
        module.register_state_dict_post_hook(_show_on_host)


def _show_on_host(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(value := state.get(prefix + name), Streamed) and value is not weight:  # unless `keep_vars`
            state[prefix + name] = value.on_host()


class _ReadAhead:
    """Has the kernel read the next layer's pages while this one computes, forward and backward."""

    def __init__(self, model: nn.Module, units: list[Unit], limit: mapped_pages.PageLimit, *, enabled: bool) -> None:
        self.waits, self._limit = Waits(torch.device("cpu")), limit
        # Not the parameters: in a pass that finds their order, touching one would count as its use.
        self._units = [[weight.data for weight in unit.weights] for unit in units]
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="chunk-weights")
        self._reading: dict[int, Future[None]] = {}
        firsts = {unit.weights[0]: number for number, unit in enumerate(units) if enabled and not unit.table}
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if weight in firsts:
                    self._hook(module, firsts[weight])

    def _hook(self, module: nn.Module, number: int) -> None:
        def backward(_: Tensor) -> None:
            self._reach(number - 1, number - 2)  # a layer's first weight is the last that backward uses

        def forward(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            self._reach(number, number + 1)
            if inputs and isinstance(inputs[0], Tensor) and inputs[0].grad_fn:
                inputs[0].register_hook(backward)

        module.register_forward_pre_hook(forward)

    def _reach(self, unit: int, ahead: int) -> None:
        self._limit.keep()
        if reading := self._reading.pop(unit, None):
            with self.waits.timed():
                reading.result()
        if 0 <= ahead < len(self._units):
            self._reading[ahead] = self._worker.submit(_read, self._units[ahead])


def _read(weights: list[Tensor]) -> None:
    for weight in weights:
        mapped_pages.read_ahead(weight)

"""The PEFT tuner: the layers that a config names, checked before any is changed, and a mixture's fused experts.

With `layer.py`, it holds our overrides of PEFT's underscored hooks."""

import difflib
from typing import Any, ClassVar

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.export import split_factors
from chunk_trl.curlora.layer import CURLoRALayer, CURLoRALinear, holder, weight_shape
from chunk_trl.errors import InputError
from chunk_trl.models.adapters.internals import is_target, prevent_repacking, was_conv1d
from chunk_trl.models.adapters.targets import ALL_LINEAR, fused_weights, is_bypassed, linear_layers
from chunk_trl.models.split_weights import is_partitioned
from chunk_trl.models.towers import lies_in, towers

_NARROW = 16  # a layer this many times as long as it is wide is a gate, whose size says nothing of a good rank


class CURLoRAModel(BaseTuner):
    prefix = "curlora_"
    tuner_layer_cls = CURLoRALayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}  # "all-linear" needs no table of architectures

    def _prepare_model(self, peft_config: CURLoRAConfig, model: nn.Module) -> None:
        layers = resolve_targets(peft_config, model).values()
        prevent_repacking(model)
        peft_config.fan_in_fan_out = any(map(was_conv1d, layers))  # a later merge goes into the unquantized weight

    def _create_and_replace(
        self,
        peft_config: CURLoRAConfig,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        layer: Any = target
        if fused_weights(target):
            layer = CURLoRAExperts(target, in_quantized_model=getattr(self.model, "is_quantized", False))
        elif not isinstance(target, CURLoRALayer):
            layer = CURLoRALinear(target)
        layer.update_layer(adapter_name, peft_config, current_key)
        if layer is not target:
            self._replace_module(parent, target_name, layer, target)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        if fused_weights(new_module):  # on unloading; PEFT would look for their `weight`
            setattr(parent, child_name, new_module)
        else:
            super()._replace_module(parent, child_name, new_module, child)

    def _cast_adapter_dtype(self, adapter_name: str, autocast_adapter_dtype: bool = True) -> None:
        super()._cast_adapter_dtype(adapter_name, autocast_adapter_dtype)
        if autocast_adapter_dtype:
            return
        # An explicit request for the base's dtype. TRL makes it under ZeRO-3, which cannot gather mixed dtypes.
        for layer in self.model.modules():
            if isinstance(layer, CURLoRALayer):
                layer.cast_to_base(adapter_name)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: CURLoRAConfig, adapter_name: str, state_dict: dict[str, torch.Tensor]
    ) -> Any:
        # PEFT would only warn of a missing C or R, and go on to apply U to whichever ones were just drawn.
        split_factors(state_dict)
        return super()._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)


def resolve_targets(config: CURLoRAConfig, model: nn.Module) -> dict[str, nn.Module]:
    """The base layers to adapt, by name. Like PEFT, this writes out "all-linear" in the config."""
    layers = _base_layers(model)
    asked = config.target_modules
    everything = isinstance(asked, str) and asked.lower() == ALL_LINEAR
    if everything:
        left_out = towers(model)
        experts = {name for name, layer in layers.items() if _is_whole_experts(layer) and not lies_in(name, left_out)}
        config.target_modules = (linear_layers(config, model) & layers.keys()) | experts
    elif not isinstance(asked, str):
        # PEFT is content when one name of several matches; a mistyped one would go untrained.
        for target in sorted(asked or ()):
            if not any(name == target or name.endswith(f".{target}") for name in layers):
                raise InputError(f"target_modules: {target!r} matches no layer. {_choices(target, layers)}")

    targets = {name: layer for name, layer in layers.items() if is_target(config, name)}
    if not targets:
        raise InputError(
            f"target_modules {asked!r} matches no layer outside exclude_modules and modules_to_save (a string must "
            f"match a layer's whole name; a list matches the ends of names). {_choices(str(asked), layers)}"
        )
    for name, layer in targets.items():
        if _is_whole_experts(layer):
            continue
        if not isinstance(layer, nn.Linear | Conv1D) or "Router" in type(layer).__name__:
            raise InputError(
                f"target_modules: {name} is a {type(layer).__name__}, and CURLoRA adapts only linear layers and, "
                "except under ZeRO-3, fused experts. Remove it, or train it in full with modules_to_save."
            )
        if is_bypassed(name, model):
            raise InputError(
                f"target_modules: the model reads the weight of {name} without calling the layer, so an adapter "
                "there would never train. Remove it."
            )
    _check_rank(config, targets, spare_gates=everything)
    return targets


def _base_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by name, as it was before any adapter."""
    layers: dict[str, nn.Module] = {}
    adapted: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name and not name.startswith(adapted):
            layers[name] = module
            if isinstance(module, BaseTunerLayer):
                layers[name] = module.get_base_layer()
                adapted += (f"{name}.",)
    return layers


def _is_whole_experts(layer: nn.Module) -> bool:
    names = fused_weights(layer)
    return bool(names) and not is_partitioned(getattr(layer, names[0]))


def _check_rank(config: CURLoRAConfig, targets: dict[str, nn.Module], *, spare_gates: bool) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in targets.items():
        fused = {f"{name}.{weight}": tuple(getattr(layer, weight).shape[1:]) for weight in fused_weights(layer)}
        shapes |= fused or {name: weight_shape(layer)}
    narrowest = min(map(min, shapes.values()))
    if spare_gates:
        shapes = {name: shape for name, shape in shapes.items() if max(shape) < _NARROW * min(shape)} or shapes
    name = min(shapes, key=lambda name: min(shapes[name]))
    rows, columns = shapes[name]
    if not config.shrink_rank and config.r is not None and config.r > min(rows, columns):
        raise InputError(
            f"CURLoRA's rank r={config.r} is above the size of {name}, which has {rows} rows and {columns} columns to "
            f"draw from. Set r (--lora_r) to at most {min(rows, columns)}, or leave it unset to fit each layer."
        )
    config.shrink_rank |= narrowest < (config.r or 0)  # the saved config names its layers, the gates among them


def _choices(target: str, layers: dict[str, nn.Module]) -> str:
    usable = (name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) or fused_weights(layer))
    names = sorted({name.rpartition(".")[2] for name in usable})
    nearest = "".join(f"Did you mean {[name]}? " for name in difflib.get_close_matches(target, names, n=1))
    return f"{nearest}This model's linear layers are: {', '.join(names) or 'none'}."


class CURLoRAExperts(CURLoRALayer):
    """Expert e's weight becomes W[e] + alpha·C·U[e]·R, for each of the module's fused weights.

    The experts share C and R, which are drawn from the columns and rows of them all: a pair for each expert would
    take a sixth of the memory of the model itself. The attribute `curlora_U_0_gate_up_proj` holds the U of the first
    fused weight, expert below expert.
    """

    def __init__(self, base_layer: nn.Module, *, in_quantized_model: bool) -> None:
        super().__init__(base_layer)
        self._keeps_float32 = in_quantized_model
        self.parts = {name: f"_{index}_{name}" for index, name in enumerate(fused_weights(base_layer))}
        self.adapter_layer_names = tuple(f"curlora_U{part}" for part in self.parts.values())
        frozen = tuple(f"curlora_{factor}{part}" for part in self.parts.values() for factor in "CR")
        self.other_param_names = (*frozen, "alpha")
        for name in (*self.adapter_layer_names, *frozen):
            setattr(self, name, nn.ModuleDict())
        self._transposed = getattr(base_layer, "is_transposed", False)

    def update_layer(self, adapter_name: str, config: CURLoRAConfig, layer_name: str) -> None:
        for name, part in self.parts.items():
            weight = getattr(self.base_layer, name)
            stack = weight.mT if self._transposed else weight
            factors = self._new_factors(tuple(stack.shape), stack.detach, config, f"{layer_name}.{name}")
            for factor, values in zip("CUR", factors, strict=True):
                getattr(self, f"curlora_{factor}{part}")[adapter_name] = holder(values, trainable=factor == "U")
        self._finish(adapter_name, config)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (adapters := self._adapters_to_apply()):
            return self.base_layer(x, *args, **kwargs)
        # The experts' kernels take a whole weight, so the update goes into a copy that lasts for this pass.
        weights = {}
        for name in self.parts:
            weight = getattr(self.base_layer, name)
            weight = weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype)
            for adapter in adapters:
                weight = self._updated(weight, name, adapter)
            weights[name] = weight
        return functional_call(self.base_layer, weights, (x, *args), kwargs)

    def _updated(self, weight: torch.Tensor, name: str, adapter_name: str, sign: int = 1) -> torch.Tensor:
        columns, core, rows = (getattr(self, f"curlora_{factor}{self.parts[name]}")[adapter_name] for factor in "CUR")
        with torch.autocast(weight.device.type, enabled=False):
            products = core(rows.weight.T.to(core.weight.dtype)).unflatten(1, (len(weight), -1))  # (in, experts, r)
            right = products.permute(1, 2, 0).to(weight.dtype)
            left = columns.weight.to(weight.dtype).expand(len(weight), -1, -1)
            left, right = (right.mT, left.mT) if self._transposed else (left, right)
            return torch.baddbmm(weight, left, right, alpha=sign * self.alpha[adapter_name])

    def _shift_weight(self, adapter_name: str, sign: int, *, check: bool) -> None:
        weights = {name: getattr(self.base_layer, name) for name in self.parts}
        shifted = [self._updated(w.float(), name, adapter_name, sign).to(w.dtype) for name, w in weights.items()]
        for values in shifted if check else ():
            self._require_finite(values, adapter_name)
        for weight, values in zip(weights.values(), shifted, strict=True):
            weight.data = values

    @property
    def weight(self) -> torch.Tensor:
        """PEFT reads a layer's device and dtype from this."""
        return getattr(self.base_layer, next(iter(self.parts)))

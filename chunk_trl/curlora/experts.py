"""A mixture's fused experts with CURLoRA adapters."""

from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.layer import CURLoRALayer, holder
from chunk_trl.models.adapters.experts import fused_weights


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

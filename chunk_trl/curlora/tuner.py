"""The PEFT tuner. With `layer.py`, it holds our overrides of PEFT's underscored hooks."""

from typing import Any, ClassVar

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.experts import CURLoRAExperts
from chunk_trl.curlora.export import split_factors
from chunk_trl.curlora.layer import CURLoRALayer, CURLoRALinear
from chunk_trl.curlora.targets import resolve_targets
from chunk_trl.models.adapters.bitsandbytes_internals import prevent_repacking, was_conv1d
from chunk_trl.models.adapters.experts import fused_weights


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

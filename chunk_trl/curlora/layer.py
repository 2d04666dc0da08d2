"""A linear layer with CURLoRA adapters."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from peft.utils.integrations import gather_params_ctx
from peft.utils.quantization_utils import resolve_quantization_backend
from torch import nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.precision import Float32Parameter
from chunk_trl.curlora.sampling import draw_factors, layer_generator
from chunk_trl.errors import InputError, RunError


def weight_shape(layer: Any) -> tuple[int, int]:
    """(out, in), from attributes, because a quantized or sharded weight has another shape."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


class CURLoRALinear(nn.Module, BaseTunerLayer):
    """Adds alpha·x·Rᵀ·Uᵀ·Cᵀ to a Linear, a Conv1D or a bitsandbytes layer.

    PEFT's "all-linear" recognises a layer that has an adapter already by the word Linear in its class name.
    """

    adapter_layer_names = ("curlora_U",)
    # C and R are frozen parameters and not buffers, since DPO copies only parameters into its reference adapter.
    other_param_names = ("curlora_C", "curlora_R", "curlora_dropout", "alpha")

    if TYPE_CHECKING:  # or mypy takes what PEFT's base class provides for tensors and submodules

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.curlora_dropout = nn.ModuleDict()
        self.curlora_R = nn.ModuleDict()
        self.curlora_U = nn.ModuleDict()
        self.curlora_C = nn.ModuleDict()
        self.alpha: dict[str, float] = {}
        self.merged_adapters: list[str] = []
        self.out_features, self.in_features = weight_shape(self.get_base_layer())
        self.quantization_backend = resolve_quantization_backend(self.get_base_layer())

    def update_layer(self, adapter_name: str, config: CURLoRAConfig, layer_name: str) -> None:
        assert config.r is not None
        rank = min(config.r, self.out_features, self.in_features)
        core = _linear(torch.zeros(rank, rank, dtype=torch.float32), trainable=True)
        if core.weight.is_meta or self.weight.is_meta:  # nothing to draw from, or the values are about to be loaded
            columns = torch.empty(self.out_features, rank, dtype=torch.float32, device="meta")
            rows = torch.empty(rank, self.in_features, dtype=torch.float32, device="meta")
        else:
            columns, rows = self._draw(rank, config, layer_name)
        self.curlora_dropout[adapter_name] = nn.Dropout(config.dropout) if config.dropout else nn.Identity()
        self.curlora_R[adapter_name] = _linear(rows, trainable=False)
        self.curlora_U[adapter_name] = core
        self.curlora_C[adapter_name] = _linear(columns, trainable=False)
        self.alpha[adapter_name] = config.alpha
        self._move_adapter_to_device_of_base_layer(adapter_name)
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def factors(self, adapter_name: str) -> tuple[Any, Any, Any]:
        """The linear modules that hold C, U and R."""
        return self.curlora_C[adapter_name], self.curlora_U[adapter_name], self.curlora_R[adapter_name]

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.disable_adapters and self.merged:
            self.unmerge()
        result = self.base_layer(x, *args, **kwargs)
        if self.disable_adapters or self.merged:
            return result
        dtype = result.dtype
        for name in self.active_adapters:
            if name not in self.curlora_U:
                continue
            columns, core, rows = self.factors(name)
            # R and C are frozen, so backward keeps only U's input: r numbers a token, where LoRA keeps all of x.
            thin = rows(self._as_input(self.curlora_dropout[name](x), rows))
            thin = core(self._as_input(thin, core)) * self.alpha[name]
            result = result + columns(self._as_input(thin, columns))
        return result.to(dtype)

    def get_delta_weight(self, adapter_name: str) -> torch.Tensor:
        """alpha·C·U·R in fp32, laid out as the base layer's weight is."""
        columns, core, rows = (factor.weight.float() for factor in self.factors(adapter_name))
        delta = columns @ (core * self.alpha[adapter_name]) @ rows
        return delta.T if isinstance(self.get_base_layer(), Conv1D) else delta

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.curlora_U:
                self._shift_weight(name, 1, check=safe_merge)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("Already unmerged. Nothing to do.", stacklevel=2)
        while self.merged_adapters:
            self._shift_weight(self.merged_adapters.pop(), -1, check=False)

    def supports_lora_conversion(self, adapter_name: str = "default") -> bool:
        return True

    def _get_additive_delta(self, adapter_name: str = "default") -> torch.Tensor:
        return self.get_delta_weight(adapter_name)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # PEFT's version also casts to the base's dtype, which would round C and R as they load.
        if adapter_name not in self.curlora_U:
            return
        for factor in self.factors(adapter_name):
            if not factor.weight.is_meta:
                factor.to(device or self.weight.device)
        core: Any = self.curlora_U[adapter_name]
        if self.quantization_backend is not None and not isinstance(core.weight, Float32Parameter):
            core.weight = Float32Parameter(core.weight, core.weight.requires_grad)

    def _as_input(self, x: torch.Tensor, factor: Any) -> torch.Tensor:
        # Autocast picks the dtype itself; a cast before it would be a wasted copy of x.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x
        return self._cast_input_dtype(x, factor.weight.dtype)

    def _draw(self, rank: int, config: CURLoRAConfig, layer_name: str) -> tuple[torch.Tensor, torch.Tensor]:
        with gather_params_ctx(self.weight, modifier_rank=None):
            weight = self.get_base_weight()
            if not 0 < torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)) < 1e30:
                raise InputError(
                    f"The weight of {layer_name} is all zeros or not finite, so CURLoRA has no columns to draw from "
                    "it. Check the base model, or name the layer in exclude_modules."
                )
            weight = weight.T if isinstance(self.get_base_layer(), Conv1D) else weight
            return draw_factors(weight, rank, layer_generator(config.seed, layer_name), orthonormal=config.orthonormal)

    @torch.no_grad()
    def _shift_weight(self, adapter_name: str, sign: int, *, check: bool) -> None:
        if self.quantization_backend is not None:
            warnings.warn(
                "Merging into a quantized base rounds the weights again, which can erase much of the update. "
                "Use `chunk-trl merge`, which merges into the unquantized base.",
                stacklevel=1,
            )
        weight = self.get_base_weight()
        shifted = torch.add(weight, self.get_delta_weight(adapter_name), alpha=sign).to(weight.dtype).contiguous()
        if check and not shifted.isfinite().all():
            raise RunError(f"Merging adapter {adapter_name!r} gives NaN or infinite weights: its training diverged.")
        self.set_base_weight(shifted)


def _linear(weight: torch.Tensor, *, trainable: bool) -> nn.Linear:
    # Built on meta, so that no random initialisation advances the global generator.
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=trainable)
    return linear

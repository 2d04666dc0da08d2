"""A linear layer with CURLoRA adapters, and how its frozen factors C and R are drawn from a weight.

Weights here are (out, in), or (experts, out, in)."""

import hashlib
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from peft.utils.integrations import gather_params_ctx
from peft.utils.quantization_utils import resolve_quantization_backend
from torch import nn
from transformers.integrations.deepspeed import deepspeed_config
from transformers.pytorch_utils import Conv1D

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.errors import InputError, RunError

_RANDOM_CORE = 0.05  # with init_weights=False
SMOOTHING = 1e-3
# Chosen so that the rate people know from LoRA and from the paper, 2.5e-4, is the right one. It also suits a new
# head or new embeddings, which share the optimizer with U.
GAIN = 12.0
_AMPLE_RANK = 64
_MOST_BOOST = 4
_DATA: Any = torch.Tensor.data


class BrokenAdapterError(RunError, ValueError):
    """PEFT's callers expect a `ValueError` of a safe merge."""


def weight_shape(layer: Any) -> tuple[int, int]:
    """(out, in), from attributes, because a quantized or sharded weight has another shape."""
    return (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)


def holder(weight: torch.Tensor, *, trainable: bool) -> nn.Linear:
    # Built on meta, so that no random initialisation advances the global generator.
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=trainable)
    return linear


class CURLoRALayer(nn.Module, BaseTunerLayer):
    """C and R are frozen parameters and not buffers, since DPO copies only parameters into its reference adapter."""

    adapter_layer_names: tuple[str, ...]
    other_param_names: tuple[str, ...]
    _keeps_float32 = False

    if TYPE_CHECKING:  # or mypy takes what PEFT's base class provides for tensors and submodules

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.alpha: dict[str, float] = {}
        self.merged_adapters: list[str] = []
        self.quantization_backend = None

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.alpha:
                with torch.no_grad():
                    self._shift_weight(name, 1, check=safe_merge)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("Already unmerged. Nothing to do.", stacklevel=2)
        while self.merged_adapters:
            with torch.no_grad():
                self._shift_weight(self.merged_adapters.pop(), -1, check=False)

    def cast_to_base(self, adapter_name: str) -> None:
        if adapter_name in self.alpha and not self.quantization_backend:
            for factor in self._holders(adapter_name):
                factor.to(self.weight.dtype)

    def _holders(self, adapter_name: str) -> list[nn.Linear]:
        groups = (getattr(self, name) for name in (*self.adapter_layer_names, *self.other_param_names))
        return [group[adapter_name] for group in groups if isinstance(group[adapter_name], nn.Linear)]

    def _adapters_to_apply(self) -> list[str]:
        if self.disable_adapters and self.merged:
            self.unmerge()
        return [] if self.disable_adapters or self.merged else [a for a in self.active_adapters if a in self.alpha]

    def _new_factors(
        self, shape: tuple[int, ...], read: Callable[[], torch.Tensor], config: CURLoRAConfig, name: str
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """C, U and R for the weight that `read` gives, of shape (out, in) or (experts, out, in)."""
        assert config.r is not None
        *experts, height, width = shape
        rank, generator = min(config.r, height, width), layer_generator(config.seed, name)
        core = torch.zeros(math.prod(experts) * rank, rank, dtype=torch.float32)
        # There is nothing to draw from, or the values are about to be loaded.
        if holder(core, trainable=True).weight.is_meta or self.weight.is_meta:
            return core.new_empty(height, rank, device="meta"), core, core.new_empty(rank, width, device="meta")
        with gather_params_ctx(self.weight, modifier_rank=None):
            weight = read()
            if not 0 < torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)) < 1e30:
                raise InputError(
                    f"The weight of {name} is all zeros or not finite, so CURLoRA has no columns to draw from it. "
                    "Check the base model, or name the layer in exclude_modules."
                )
            columns, rows = draw_factors(weight, rank, generator, orthonormal=config.orthonormal)
        if not config.init_weights:
            core = _RANDOM_CORE * torch.randn(core.shape, generator=generator, dtype=torch.float32)
        return columns, core, rows

    def _finish(self, adapter_name: str, config: CURLoRAConfig) -> None:
        self.alpha[adapter_name] = config.alpha
        self._move_adapter_to_device_of_base_layer(adapter_name)
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # PEFT's version also casts to the base's dtype, which would round C and R as they load.
        if adapter_name not in self.alpha:
            return
        for factor in self._holders(adapter_name):
            if not factor.weight.is_meta:
                factor.to(device or self.weight.device)
        for core in (getattr(self, name)[adapter_name] for name in self.adapter_layer_names):
            if (self._keeps_float32 or self.quantization_backend) and not isinstance(core.weight, Float32Parameter):
                core.weight = Float32Parameter(core.weight, core.weight.requires_grad)

    def _require_finite(self, merged: torch.Tensor, adapter_name: str) -> None:
        if not merged.isfinite().all():
            raise BrokenAdapterError(  # in the words that PEFT's own methods use
                f"NaNs detected in the merged weights. The adapter {adapter_name} seems to be broken: its training "
                "diverged."
            )

    def _shift_weight(self, adapter_name: str, sign: int, *, check: bool) -> None:
        raise NotImplementedError


class CURLoRALinear(CURLoRALayer):
    """Adds alpha·x·Rᵀ·Uᵀ·Cᵀ to a Linear, a Conv1D or a bitsandbytes layer.

    PEFT's "all-linear" recognises a layer that has an adapter already by the word Linear in its class name.
    """

    adapter_layer_names = ("curlora_U",)
    other_param_names = ("curlora_C", "curlora_R", "curlora_dropout", "alpha")

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__(base_layer)
        self.curlora_dropout = nn.ModuleDict()
        self.curlora_R = nn.ModuleDict()
        self.curlora_U = nn.ModuleDict()
        self.curlora_C = nn.ModuleDict()
        self.out_features, self.in_features = weight_shape(self.get_base_layer())
        self.quantization_backend = resolve_quantization_backend(self.get_base_layer())

    def update_layer(self, adapter_name: str, config: CURLoRAConfig, layer_name: str) -> None:
        def read() -> torch.Tensor:
            return self.get_base_weight().T if isinstance(self.get_base_layer(), Conv1D) else self.get_base_weight()

        columns, core, rows = self._new_factors((self.out_features, self.in_features), read, config, layer_name)
        self.curlora_dropout[adapter_name] = nn.Dropout(config.dropout) if config.dropout else nn.Identity()
        self.curlora_R[adapter_name] = holder(rows, trainable=False)
        self.curlora_U[adapter_name] = holder(core, trainable=True)
        self.curlora_C[adapter_name] = holder(columns, trainable=False)
        self._finish(adapter_name, config)

    def factors(self, adapter_name: str) -> tuple[Any, Any, Any]:
        """The linear modules that hold C, U and R."""
        return self.curlora_C[adapter_name], self.curlora_U[adapter_name], self.curlora_R[adapter_name]

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        adapters = self._adapters_to_apply()
        result = self.base_layer(x, *args, **kwargs)
        dtype = result.dtype
        for name in adapters:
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

    def supports_lora_conversion(self, adapter_name: str = "default") -> bool:
        return True

    def _get_additive_delta(self, adapter_name: str = "default") -> torch.Tensor:
        return self.get_delta_weight(adapter_name)

    def _as_input(self, x: torch.Tensor, factor: Any) -> torch.Tensor:
        # Autocast picks the dtype itself; a cast before it would be a wasted copy of x.
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            return x
        return self._cast_input_dtype(x, factor.weight.dtype)

    def _shift_weight(self, adapter_name: str, sign: int, *, check: bool) -> None:
        if self.quantization_backend is not None:
            warnings.warn(
                "Merging into a quantized base rounds the weights again, which can erase much of the update. "
                "Use `chunk-trl merge`, which merges into the unquantized base.",
                stacklevel=1,
            )
        weight = self.get_base_weight()
        shifted = torch.add(weight, self.get_delta_weight(adapter_name), alpha=sign).to(weight.dtype).contiguous()
        if check:
            self._require_finite(shifted, adapter_name)
        self.set_base_weight(shifted)


def layer_generator(seed: int, layer_name: str) -> torch.Generator:
    """A stream of its own for each layer, so that a draw depends on no other layer and on no global seed."""
    digest = hashlib.sha256(f"{seed}/{layer_name}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def draw_indices(norms: torch.Tensor, rank: int, generator: torch.Generator) -> torch.Tensor:
    """`rank` distinct indices, each drawn in proportion to 1/(p + 0.001), p being its share of the squared norm."""
    squares = norms.cpu().double().square()
    return torch.multinomial(1 / (squares / squares.sum() + SMOOTHING), rank, replacement=False, generator=generator)


def low_rank_boost(rank: int, width: int) -> float:
    """A narrow slice of a wide layer sees little of each input, so the same change of W does less to the output."""
    return min(max(min(_AMPLE_RANK, width / 8) / rank, 1), _MOST_BOOST)


def draw_factors(
    weight: torch.Tensor, rank: int, generator: torch.Generator, *, orthonormal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """C (out, rank) and R (rank, in), in fp32 on the CPU.

    Raw columns and rows are correlated, so Adam's step in U is stretched along a few directions, by an amount that
    grows with the rank and with the square of W's scale. Orthonormal bases of the same spans reach the same updates
    and stretch nothing. C then carries the factor GAIN·‖W‖/rank: moving every entry of U by ε changes W by
    GAIN·ε of its norm, whatever the layer's shape or the model. Only low ranks get more: see `low_rank_boost`.
    """
    stack = weight.detach() if weight.ndim == 3 else weight.detach()[None]
    experts, height, width = stack.shape
    norms = [[torch.linalg.vector_norm(one.float(), dim=dim).cpu() for one in stack] for dim in (0, 1)]
    column_norms, row_norms = map(torch.cat, norms)
    drawn = draw_indices(column_norms, rank, generator)
    columns = stack[drawn // width, :, drawn % width].T.float().cpu().contiguous()
    drawn = draw_indices(row_norms, rank, generator)
    rows = stack[drawn // height, drawn % height].float().cpu()
    if orthonormal:
        gain = GAIN * low_rank_boost(rank, max(height, width)) / experts**0.5
        columns = _basis(columns) * (gain * torch.linalg.vector_norm(row_norms) / rank)
        rows = _basis(rows.T).T
    return columns.contiguous(), rows.contiguous()


def _basis(vectors: torch.Tensor) -> torch.Tensor:
    # Singular vectors give each strong direction an entry of U to itself, where Adam can normalise it.
    return torch.linalg.svd(vectors, full_matrices=False).U


class Float32Parameter(nn.Parameter):
    """A parameter on which `p.data = p.data.to(torch.bfloat16)` has no effect. TRL does that on a quantized base.

    Late in a run Adam's steps are smaller than bf16 can add to U, and would be dropped without a sign. Casting back
    afterwards would need a call by the user, and would already have rounded a trained U.
    """

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> "Float32Parameter":
        # accelerate and PEFT move a parameter by passing it to its own class, which torch refuses for a subclass.
        return torch.Tensor._make_subclass(cls, data.detach().float(), requires_grad)

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # DeepSpeed points parameters into its own half-precision buffer, and keeps the fp32 copy itself.
        if value.dtype in (torch.bfloat16, torch.float16) and deepspeed_config() is None:
            is_cast = torch.equal(value, self.data.to(value))
            value = (self.data if is_cast else value).to(value.device, torch.float32)
        _DATA.__set__(self, value)

"""Which layers a new adapter goes on, and how much of the language model it can then change.

By default that is every linear layer and a mixture's experts, which transformers fuses into one 3D weight for each
projection, and never a router, or a tower that rests."""

import copy
import math
import re
import warnings
from typing import Any

from peft import PEFT_TYPE_TO_TUNER_MAPPING, LoraConfig, PeftType
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from chunk_trl.errors import InputError
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.adapters import internals
from chunk_trl.models.split_weights import full_shape
from chunk_trl.models.towers import lies_in, resting_towers, towers

ALL_LINEAR = "all-linear"
_UNASKED_DROPOUT = 0.05  # TRL's default; the banner says that it is off
_NOT_ON_EXPERTS = ("use_dora", "lora_bias", "fan_in_fan_out", "velora_config", "kasa_config")
# PEFT trains these in full, but says so only after its "all-linear" has claimed them.
_TASK_HEADS = {"TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def aim_adapter(config: Any, model: Any, train_towers: str = "none") -> Any:
    """A copy of a PEFT config that fits `model`, which may be on the meta device. Call it before `get_peft_model`."""
    if not hasattr(config, "target_modules"):
        return config
    config = copy.deepcopy(config)
    config.train_towers = train_towers  # no field, so it is not saved; CURLoRA reads it when it chooses its layers
    defaults = getattr(PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type), "target_module_mapping", {})
    has_targets = config.target_modules is not None or getattr(config, "target_parameters", None)
    # PEFT's default for LoRA is mostly q_proj and v_proj, a tenth of the layers' weights. Other methods keep theirs.
    if not has_targets and (config.peft_type == PeftType.LORA or model.config.model_type not in defaults):
        _target_language_model(config, model)
        config.has_default_targets = True  # so a resume may keep those that its checkpoint trained
    if hasattr(config, "exclude_modules"):
        left_out = _resting(config, model)
        _require_target_outside(config, model, left_out)
        if config.target_modules == ALL_LINEAR:  # these answer with more than a product, which no adapter can extend
            left_out += [name for name, layer in model.named_modules() if _is_linear_router(layer)]
        _exclude(config, left_out)
    if type(config) is LoraConfig and config.lora_dropout and internals.targets_parameters(config, model):
        if config.lora_dropout != _UNASKED_DROPOUT:
            warnings.warn(
                f"lora_dropout {config.lora_dropout:g} is not used: PEFT has no dropout for an adapter on fused "
                "experts. To keep it, name only the attention's layers in --lora_target_modules.",
                stacklevel=1,
            )
        config.lora_dropout = 0.0
    return config


def _resting(config: Any, model: nn.Module) -> list[str]:
    return resting_towers(model, getattr(config, "train_towers", "none"))


def linear_layers(config: Any, model: nn.Module) -> set[str]:
    """The linear layers that an adapter can train, without the head, the routers and the towers that rest."""
    left_out = _resting(config, model)
    heads = set(_TASK_HEADS.get(getattr(config.task_type, "value", config.task_type) or "", ()))
    return {
        name
        for name in internals.all_linear(config, model)
        if not (lies_in(name, left_out) or heads.intersection(name.split(".")) or is_bypassed(name, model))
        if not is_router(_bare(model.get_submodule(name)), _parent(name, model))
    }


def expert_modules(model: nn.Module) -> dict[str, list[str]]:
    """The language model's fused experts: each module's name, and the names of its weights."""
    left_out = towers(model)
    found = {name: fused_weights(module) for name, module in model.named_modules() if not lies_in(name, left_out)}
    return {name: weights for name, weights in found.items() if weights}


def is_bypassed(name: str, model: nn.Module) -> bool:
    """Whether the parent hands this layer's weight to a fused kernel: torch's attention, or a Mamba mixer."""
    parent, child = _parent(name, model), name.rpartition(".")[2]
    is_mamba = hasattr(parent, "A_log") and type(parent).__name__.endswith(("Mixer", "MambaLayer"))
    return isinstance(parent, nn.MultiheadAttention) or (is_mamba and child in ("out_proj", "dt_proj"))


def _parent(name: str, model: nn.Module) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _bare(layer: Any) -> nn.Module:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _is_linear_router(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and "Router" in type(layer).__name__


def _target_language_model(config: Any, model: nn.Module) -> None:
    names, left_out = (
        linear_layers(config, model),
        _resting(config, model) if hasattr(config, "exclude_modules") else [],
    )
    others = [name for name, _ in model.named_modules() if name not in names and not lies_in(name, left_out)]
    taken = {ending for name in others for ending in _endings(name)}
    short = {name: next((ending for ending in _endings(name) if ending not in taken), name) for name in names}
    config.target_modules = set(short.values())
    if config.peft_type == PeftType.IA3 and config.feedforward_modules is None:
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in names}
        narrowing = (name for name, layer in layers.items() if getattr(layer, "in_features", 0) > len(layer.weight))
        config.feedforward_modules = {short[name] for name in narrowing}
    if type(config) is LoraConfig and not any(getattr(config, name, None) for name in _NOT_ON_EXPERTS):
        experts = expert_modules(model).items()
        fused = {f"{name.rpartition('.')[2]}.{weight}" for name, weights in experts for weight in weights}
        config.target_parameters = sorted(fused) or None


def _endings(name: str) -> list[str]:
    """The names by which PEFT would match this module, shortest first."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _require_target_outside(config: Any, model: nn.Module, left_out: list[str]) -> None:
    if not left_out or config.target_modules in (None, ALL_LINEAR):
        return
    targets = [name for name, _ in model.named_modules() if internals.is_target(config, name)]
    if targets and all(lies_in(name, left_out) for name in targets):
        raise InputError(
            f"target_modules names only layers of a tower that rests, such as {targets[0]}, so nothing would "
            "train. Name layers of the language model or, on rows with images, add --train_towers all."
        )


def _exclude(config: Any, parts: list[str]) -> None:
    if not parts:
        return
    given = config.exclude_modules or []
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
    patterns += [rf"{re.escape(part)}(\..*)?" for part in parts]
    config.exclude_modules = "|".join(patterns)


def fused_weights(module: nn.Module) -> list[str]:
    """The names of the module's own (experts, rows, columns) weights. Empty unless it holds fused experts in floats."""
    if not (hasattr(module, "is_transposed") or "Expert" in type(module).__name__):
        return []
    weights = module.named_parameters(recurse=False)
    return [name for name, weight in weights if len(full_shape(weight)) == 3 and weight.dtype.itemsize > 1]


def is_router(layer: nn.Module, parent: nn.Module) -> bool:
    """Whether this linear layer scores the experts beside it, or is the one-row gate of a shared expert."""
    counts = {full_shape(getattr(child, name))[0] for child in parent.children() for name in fused_weights(child)}
    return "Router" in type(layer).__name__ or (bool(counts) and getattr(layer, "out_features", 0) in {1, *counts})


def describe_reach(model: Any) -> str | None:
    """A line for the banner. None without an adapter, and for virtual tokens, which change no weight."""
    config = active_config(model)
    if config is None or config.is_prompt_learning:
        return None
    sizes: dict[nn.Parameter, int] = {}
    reached: set[nn.Parameter] = set()
    experts: set[nn.Parameter] = set()
    left_out = towers(model)

    def visit(name: str, module: Any) -> None:
        if lies_in(name, left_out):
            return
        if isinstance(module, BaseTunerLayer):
            base = module.get_base_layer()
            names = [module.parameter_name] if hasattr(module, "parameter_name") else fused_weights(base) or ["weight"]
            reached.update(getattr(base, name, None) for name in names)  # type: ignore[misc]
            return visit(name, module.base_layer)
        if isinstance(module, ModulesToSaveWrapper):
            reached.update(module.original_module.parameters())
        if hasattr(type(module), "original_module") or isinstance(module, ModulesToSaveWrapper):
            return visit(name, module.original_module)
        experts.update(getattr(module, weight) for weight in fused_weights(module))
        for own, weight in module.named_parameters(recurse=False):
            packed = isinstance(module, nn.Linear) and own == "weight"  # a quantized weight has another shape
            sizes[weight] = module.in_features * module.out_features if packed else math.prod(full_shape(weight))
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}".lstrip("."), child)

    visit("", unwrapped(model))
    share = sum(size for weight, size in sizes.items() if weight in reached) / sum(sizes.values())
    line = f"reaches {share:.1%} of the language model's weights"
    if not experts:
        return line
    if experts.isdisjoint(reached):
        return f"{line}, and none of the routed experts"
    return f"{line}, routed experts included (no dropout on those)"

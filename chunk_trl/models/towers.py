"""What does not train: the image and audio parts that `--train_towers` leaves, and the layers of `--freeze_layers`."""

import difflib
import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from chunk_trl.errors import InputError
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.split_weights import full_shape

TRAIN_TOWERS = ("auto", "none", "projector", "all")
_EMBEDDINGS = "embeddings"
_PROJECTOR = re.compile("merger|projector|connector|adapter")  # Qwen and Llama 4 keep theirs inside the encoder


def towers(model: Any) -> list[str]:
    """Names, in the transformers model, of the outermost such modules and parameters. Empty for a text model."""
    model = unwrapped(model)
    if not isinstance(model, PreTrainedModel):
        return []
    config = model.config
    others = [getattr(config, name, None) for name in config.sub_configs if name.startswith(("vision", "audio"))]
    if not any(others) and "text_config" not in config.sub_configs:
        return []
    text = [model if config.is_encoder_decoder else model.get_decoder(), model.get_output_embeddings()]
    if text[1] is None and model.base_model is not model:  # a task's head
        text += [child for child in model.children() if child is not model.base_model]
    found = list(_beside(model, {part for part in text if part is not None}, ""))
    kinds = tuple(type(other) for other in others if other is not None)
    for name, module in model.named_modules():  # a few families keep a tower inside the decoder
        if isinstance(module, PreTrainedModel) and isinstance(module.config, kinds) and not lies_in(name, found):
            found.append(name)
    return found


def lies_in(name: str, parts: list[str]) -> bool:
    return any(name == part or name.startswith(f"{part}.") for part in parts)


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    parts = towers(model)
    return {name: weight for name, weight in unwrapped(model).named_parameters() if parts and lies_in(name, parts)}


def resting_towers(model: Any, train_towers: str = "none") -> list[str]:
    """Like `towers`, without the image parts that train. Those for sound always rest."""
    parts = towers(model)
    if train_towers == "none" or not parts:
        return parts
    resting, model = [part for part in parts if "audio" in part], unwrapped(model)
    encoder = model.get_encoder("image")
    if train_towers == "all" or not (name := next((n for n in parts if _module(model, n) is encoder), None)):
        return resting
    children = [child for child, _ in (*encoder.named_children(), *encoder.named_parameters(recurse=False))]
    own = [f"{name}.{child}" for child in children if not _PROJECTOR.search(child)]
    return resting + (own if len(own) < len(children) else [name])


def _module(model: Any, name: str) -> Any:
    return attrgetter(name)(model)


def freeze_towers(model: Any, resting: list[str] | None = None) -> None:
    """All, or these. A weight that needs no gradient stays out of the chunks, the optimizer and the plan's count."""
    for name, weight in tower_weights(model).items():
        if resting is None or lies_in(name, resting):
            weight.requires_grad_(False)


def spare_encoder_a_graph(model: Any) -> None:
    """For checkpointing, transformers makes the output of every embedding that it finds require a gradient."""
    encoder = unwrapped(model).get_encoder("image")
    if encoder is not unwrapped(model):
        weights = encoder.named_parameters()
        if not any(weight.requires_grad and not _PROJECTOR.search(name.partition(".")[0]) for name, weight in weights):
            for part in filter(lambda part: isinstance(part, PreTrainedModel), encoder.modules()):
                part.get_input_embeddings = type(None)  # called, it gives None


def expose_backbone(model: Any) -> None:
    """TRL's losses run `base_model` and then the head. Llama 4's outer class has none, and names itself instead."""
    model = unwrapped(model)
    if isinstance(model, PreTrainedModel) and model.base_model is model and model.can_generate() and towers(model):
        embedding = model.get_input_embeddings()
        parts = (part for part in model.modules() if isinstance(part, PreTrainedModel) and not part.can_generate())
        if backbone := next((part for part in parts if embedding in part.modules()), None):
            vars(model)[model.base_model_prefix] = backbone  # not as a submodule, which would rename its weights


def describe_towers(model: Any, train_towers: str = "none") -> str | None:
    """For the banner: the frozen ones. That leaves out what training has attached to the model, such as slots."""
    weights = tower_weights(model)
    frozen = resting_towers(model, train_towers)
    frozen = [part for part in frozen if not any(w.requires_grad and lies_in(n, [part]) for n, w in weights.items())]
    if not frozen:
        return None
    names = ", ".join(part.rpartition(".")[2] for part in frozen)
    count = sum(full_shape(weight).numel() for name, weight in weights.items() if lies_in(name, frozen))
    return f"{names} ({count:,} weights) frozen and kept as in the base"


def _beside(module: nn.Module, text: set[nn.Module], prefix: str) -> Iterator[str]:
    if module in text:
        return
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if not text.isdisjoint(child.modules()):
            yield from _beside(child, text, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name


def freeze_layers(model: nn.Module, layers: Sequence[str] | None) -> None:
    """Turn off `requires_grad` in these layers, which keeps them out of the chunks and of the optimizer.

    A number is a transformer layer, from 0, in the encoder and the decoder alike. A name is a module's, whole or from
    any dot on. A tied weight is frozen if any of its users is.
    """
    entries = [entry for item in layers or () for entry in re.findall(r"[^\s,\[\]]+", str(item))]
    for module in [module for entry in entries for module in _modules(model, entry)]:
        module.requires_grad_(False)
    if entries and not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"--freeze_layers {' '.join(entries)} leaves nothing to train. Name fewer layers.")


def _modules(model: nn.Module, entry: str) -> list[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if numbers := re.fullmatch(r"(-?\d+)(?:-(\d+))?", entry):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        stacks = _stacks(model)
        depth = max(map(len, stacks), default=0)
        if not 0 <= first <= last < depth:
            raise InputError(f"--freeze_layers {entry}: this model's layers are numbered 0 to {depth - 1}.")
        return [layer for stack in stacks for layer in stack[first : last + 1]]
    found = [module for name, module in modules.items() if f".{name}".endswith(f".{entry}")]
    if entry == _EMBEDDINGS:
        inside = {module for stack in _stacks(model) for module in stack.modules()}
        found += [module for module in modules.values() if isinstance(module, nn.Embedding) and module not in inside]
    if not found:
        nearest = difflib.get_close_matches(entry.lower(), {name.rpartition(".")[2] for name in modules}, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(
            f"--freeze_layers {entry}: the model has no such module.{hint} It takes layer numbers, ranges such as "
            f"0-3, {_EMBEDDINGS}, and module names."
        )
    return found


def _stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of modules: a layer's own lists, such as its experts, are not layers."""
    if isinstance(module, nn.ModuleList):
        return [module]
    return [stack for child in module.children() for stack in _stacks(child)]

"""`--freeze_layers`: which weights a number, a range or a name stands for."""

import difflib
import re
from collections.abc import Sequence

from torch import nn

from chunk_trl.errors import InputError

_EMBEDDINGS = "embeddings"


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

"""What a fingerprint reads from the live model's weights, whole or spread over processes by ZeRO-3 or FSDP2."""

from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule

from chunk_trl.artifacts.fingerprint.probe import outputs
from chunk_trl.artifacts.fingerprint.summary import is_plain, summarize
from chunk_trl.models.adapted import plain_name
from chunk_trl.models.split_weights import is_partitioned


def _wrapped(model: nn.Module) -> set[nn.Parameter]:
    """The adapter's own weights, and those that merging it will change."""
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper))
    return {weight for layer in layers for weight in layer.parameters()}


def summarize_weights(model: Any, *, adapted: bool) -> dict[str, list[float]]:
    """By the names that a plain model gives them. Of one that a merge will change, only its count of zero rows."""
    changing = _wrapped(model)
    if adapted:  # a merge also makes the rows of new tokens that PEFT did not save
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        changing |= {weight for end in ends if end is not None for weight in end.parameters()}
    summaries = {}
    for name, weight in model.named_parameters():
        if is_plain(weight) and not {"default", "ref", "original_module"} & set(name.split(".")):
            summaries[plain_name(name)] = summarize(weight)[: 1 if weight in changing else None]
    return summaries


def head_is_frozen(model: Any) -> bool:
    """Whether training could change no row of the output embedding."""
    head = model.get_output_embeddings()
    weights = set() if head is None else set(head.parameters())
    return bool(weights) and not any(weight.requires_grad for weight in weights) and not weights & _wrapped(model)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(m, FSDPModule) for m in model.modules()) or any(map(is_partitioned, model.parameters()))


@torch.no_grad()
def score_sharded(model: Any, inner: Any, probes: list[list[int]]) -> list[torch.Tensor]:
    """As `probe.score`, but through the engine's hooks and in its precision. All processes must take part."""
    with ExitStack() as restore:
        for module in {model, inner}:
            # A trainer's wrappers, for autocast and for a loss without logits.
            if (wrapper := vars(module).pop("forward", None)) is not None:
                restore.callback(setattr, module, "forward", wrapper)
        scores = [outputs(inner, ids, model) for ids in probes]
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # the root stays gathered after a forward pass, in wait for a backward one
    return scores

"""Probes a model whose weights ZeRO-3 or FSDP2 has spread over several processes. All of them must take part."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from chunk_trl.artifacts.fingerprint.probe import outputs
from chunk_trl.models.split_weights import is_partitioned


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(m, FSDPModule) for m in model.modules()) or any(map(is_partitioned, model.parameters()))


@torch.no_grad()
def score(model: Any, inner: Any, probes: list[list[int]]) -> list[torch.Tensor]:
    """As `probe.score`, but through the engine's hooks, and so in the precision that the engine computes in."""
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

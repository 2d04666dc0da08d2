"""Whether a run with chunk updates needs the engine, or the stock trainer already does all that it would."""

import torch
from torch import nn


def is_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def engine_runs(model: nn.Module, chunk_num: int, *, sharded: bool) -> bool:
    """For one chunk it adds only an fp32 master. An fp32 adapter is its own, and ZeRO and FSDP (`sharded`) keep one."""
    trainable = (weight for weight in model.parameters() if weight.requires_grad and weight.is_floating_point())
    own_master = is_adapter(model) and all(weight.dtype == torch.float32 for weight in trainable)
    return chunk_num > 1 or not (own_master or sharded)

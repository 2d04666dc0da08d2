"""The slots under DeepSpeed ZeRO. This is the one place that looks inside DeepSpeed's optimizers."""

from collections.abc import Callable, Mapping
from typing import Any

from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from torch import nn

from chunk_trl.chunking.backends.base import ShardedBackend
from chunk_trl.chunking.backends.optimizer_state import State
from chunk_trl.chunking.slots import Slots

# Where stages 1 and 2, stage 3, and the bf16 form of stage 1 list each parameter group's shard. The public getters
# reach Adam's moments, but not its step count.
_SHARDS = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat_partition")


class ZeroBackend(ShardedBackend):
    """`optimizer` is the DeepSpeed engine, and each slot is a parameter group of its own."""

    def start(self, model: nn.Module, slots: Slots, wake: Callable[[], None]) -> None:
        self.splits_weights = self.optimizer.zero_optimization_stage() == 3
        super().start(model, slots, wake)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.optimizer.param_groups

    @property
    def loss_scale(self) -> float | None:
        zero = self.optimizer.optimizer
        if scaler := getattr(zero, "torch_autocast_gradscaler", None):
            return scaler.get_scale()
        return zero.loss_scale if self.optimizer.fp16_enabled() else None

    def state(self, slot: str) -> State:
        zero: Any = self.optimizer.optimizer
        shards = next(getattr(zero, name) for name in _SHARDS if hasattr(zero, name))
        return zero.optimizer.state.get(dict(zip(self.slots.sizes, shards, strict=True))[slot], {})

    def push(self) -> None:
        for name, value in self.slots.values.items():
            safe_set_full_fp32_param(value, self.slots.masters[name])

    def pull(self, shares: Mapping[str, float]) -> None:
        for name, value in self.slots.values.items():
            self.slots.masters[name].lerp_(safe_get_full_fp32_param(value).to(self.device), shares.get(name, 1.0))

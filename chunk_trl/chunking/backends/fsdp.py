"""The slots under FSDP2, where they and their optimizer state are DTensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from chunk_trl.chunking.backends.base import ShardedBackend
from chunk_trl.chunking.slots import Slots
from chunk_trl.models.split_weights import fill_local_part, whole


class FSDPBackend(ShardedBackend):
    splits_weights = True

    def start(self, model: nn.Module, slots: Slots, wake: Callable[[], None]) -> None:
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        super().start(model, slots, wake)

    @contextmanager
    def anchoring(self) -> Iterator[Callable[[], Tensor]]:
        with ExitStack() as hooks:
            hooks.callback(self.settle)
            if isinstance(self._head, FSDPModule):  # the full-rank assist may compute its gradient as backward ends
                self._head.set_reshard_after_backward(False)
                hooks.callback(self._head.set_reshard_after_backward, True)
            for unit in self._units:
                if unit is not self.model:  # each gathers its weights into tensors of their own
                    hooks.enter_context(unit.register_forward_pre_hook(lambda *_: self._wake()))
            yield hooks.enter_context(super().anchoring())

    def settle(self) -> None:
        for unit in self._units:
            unit.reshard()

    def push(self) -> None:
        for name, value in self.slots.values.items():
            fill_local_part(value, self.slots.masters[name])  # type: ignore[arg-type]

    def pull(self, shares: Mapping[str, float]) -> None:
        for name, value in self.slots.values.items():
            with whole(value) as values:
                self.slots.masters[name].lerp_(values, shares.get(name, 1.0))

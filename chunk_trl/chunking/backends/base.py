"""How the slots meet the optimizer: directly in one process and under DDP, or through a sharding engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from chunk_trl.chunking.backends.optimizer_state import State
from chunk_trl.chunking.slots import Slots
from chunk_trl.errors import RunError


class Backend:
    """One process, or DDP: the optimizer updates the masters themselves."""

    splits_weights = False

    def __init__(
        self, optimizer: Any, device: torch.device, rank: int = 0, processes: int = 1, sharding: str | None = None
    ) -> None:
        """`sharding` names the sharding engine and its size. A checkpoint resumes only where it is the same."""
        self.sharding = sharding
        self.optimizer, self.device, self.rank, self.processes = optimizer, device, rank, processes

    def start(self, model: nn.Module, slots: Slots, wake: Callable[[], None]) -> None:
        self.slots, self._wake = slots, wake
        slots.allocate(self.device, apart=self.sharding is not None)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The optimizer's, one for each slot."""
        return self.optimizer.param_groups

    @property
    def loss_scale(self) -> float | None:
        """Under fp16, if the sharding engine scales the loss itself."""
        return None

    def state(self, slot: str) -> State:
        """The optimizer state that this process has for a slot."""
        return self.optimizer.state.get(self.slots.values[slot], {})

    @contextmanager
    def anchoring(self) -> Iterator[Callable[[], Tensor]]:
        """Encloses training passes. It gives a function that returns the slots' anchor for the next backward pass."""
        self._wake()
        anchors = [self.slots()]

        def take() -> Tensor:
            anchors.append(self.slots())  # an anchor must be older than its forward pass
            return anchors.pop(0)

        yield take

    def settle(self) -> None:
        """Put the model's weights into the form in which they are kept between passes."""

    def push(self) -> None:
        """Masters to optimizer."""

    def pull(self, shares: Mapping[str, float]) -> None:
        """Optimizer to masters. A slot in `shares` takes only that share of its update."""

    def broadcast(self, value: Tensor) -> Tensor:
        """The first process's value. The others pass any tensor of its shape and type."""
        if self.processes > 1:
            value = value.to(self.device)
            distributed.broadcast(value, 0)
        return value


class ShardedBackend(Backend):
    """A sharding engine must see the slots used inside the model's own forward pass."""

    def start(self, model: nn.Module, slots: Slots, wake: Callable[[], None]) -> None:
        super().start(model, slots, wake)
        self.model = model

    @contextmanager
    def anchoring(self) -> Iterator[Callable[[], Tensor]]:
        anchors: list[Tensor] = []

        def enter(*_: Any) -> None:
            if torch.is_grad_enabled() and not anchors:
                self._wake()
                anchors.append(self.slots())

        def take() -> Tensor:
            if not anchors:
                raise RunError(f"compute_loss never called the model itself, which {self.sharding} needs. Use DDP.")
            return anchors.pop()

        with self.model.register_forward_pre_hook(enter):
            yield take

"""The slots: flat fp32 parameters of fixed size, the only ones that the optimizer and DDP ever see."""

from typing import Any

import torch
from torch import Tensor, nn

MODULE_NAME = "chunk_slots"
DECAYED, UNDECAYED, ASSIST = "decayed", "undecayed", "assist"


class Slots(nn.Module):
    """Lives in the model while it trains, since clipping and DDP see only `model.parameters()`, but is never saved."""

    def __init__(self, sizes: dict[str, int], device: torch.device) -> None:
        super().__init__()
        self.values = {
            name: nn.Parameter(torch.zeros(size, dtype=torch.float32, device=device))
            for name, size in sizes.items()
            if size
        }
        self.gradients = {name: torch.zeros_like(value) for name, value in self.values.items()}
        for name, value in self.values.items():
            self.register_parameter(name, value)
        self.register_state_dict_post_hook(_leave_out)
        self.register_load_state_dict_post_hook(_excuse_missing)

    def views(self, name: str, offset: int, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """One matrix in a slot, and the same place in the slot's gradient."""
        place = slice(offset, offset + shape[0] * shape[1])
        return self.values[name].data[place].view(shape), self.gradients[name][place].view(shape)

    def zero_gradients(self) -> None:
        for name, value in self.values.items():
            value.grad = self.gradients[name].zero_()

    def anchor(self) -> Tensor:
        """A zero to make before the forward pass and add to the loss.

        It lets backward run when a batch uses none of the active weights. And autograd runs its oldest node last,
        so DDP hears that the slots' gradients are ready only after every slice has been added to them.
        """
        return _Anchor.apply(*self.values.values())

    def forward(self, passed: Any) -> Any:
        return passed  # an `nn.Sequential` model calls all its children


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *slots: Tensor) -> Tensor:
        return slots[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _leave_out(slots: Slots, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in slots.values:
        del state[prefix + name]


def _excuse_missing(_: Slots, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if MODULE_NAME not in key.split(".")]

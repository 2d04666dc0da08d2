"""The slots: flat fp32 parameters of fixed size, the only ones that the optimizer and DDP ever see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

MODULE_NAME = "chunk_slots"
DECAYED, UNDECAYED = "decayed", "undecayed"  # the active chunk
STEADY_DECAYED, STEADY_UNDECAYED = "steady_decayed", "steady_undecayed"  # weights that train at every step
ASSIST = "assist"


class Slots(nn.Module):
    """Lives in the model while it trains, since clipping and DDP see only `model.parameters()`, but is never saved.

    `masters` and `gradients` are whole and fp32 in every process. They are the parameters' own memory, unless a
    sharding engine has split or cast the parameters; then a `Backend` carries values between the two.
    """

    def __init__(self, sizes: dict[str, int], device: torch.device) -> None:
        super().__init__()
        self.sizes = {name: size for name, size in sizes.items() if size}
        for name, size in self.sizes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(size, dtype=torch.float32, device=device)))
        # Runs at the end of each backward pass. A NaN from it spoils the slots' gradient, so that the step is skipped.
        self.before_ready: Callable[[], Tensor | float] | None = None
        self.register_state_dict_post_hook(_leave_out)
        self.register_load_state_dict_post_hook(_excuse_missing)

    @property
    def values(self) -> dict[str, nn.Parameter]:
        return {name: getattr(self, name) for name in self.sizes}

    def allocate(self, device: torch.device, *, apart: bool) -> None:
        def zeros() -> dict[str, Tensor]:
            return {name: torch.zeros(size, dtype=torch.float32, device=device) for name, size in self.sizes.items()}

        self.apart = apart
        self.masters = zeros() if apart else {name: value.data for name, value in self.values.items()}
        self.gradients = zeros()

    def views(self, name: str, offset: int, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """One matrix in a slot, and the same place in the slot's gradient."""
        place = slice(offset, offset + shape[0] * shape[1])
        return self.masters[name][place].view(shape), self.gradients[name][place].view(shape)

    def zero_gradients(self) -> None:
        for name, value in self.values.items():
            self.gradients[name].zero_()
            if not self.apart:
                value.grad = self.gradients[name]

    def forward(self, passed: Any = None) -> Any:
        """The anchor: a zero to make before the forward pass and add to the loss.

        It lets backward run when a batch uses none of the active weights. And autograd runs its oldest node last,
        so the slots' gradients are announced as ready only after every slice has been added to them.
        """
        if passed is not None:
            return passed  # an `nn.Sequential` model calls all its children
        return _Anchor.apply(self, *self.values.values())


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: Slots, *values: Tensor) -> Tensor:
        ctx.slots, ctx.dtypes = slots, [value.dtype for value in values]
        return values[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.slots.before_ready:
            next(iter(ctx.slots.gradients.values()))[:1].add_(ctx.slots.before_ready())
        if not ctx.slots.apart:
            return (None,) * len(ctx.needs_input_grad)
        gradients = ctx.slots.gradients.values()
        handed = [gradient.to(dtype, copy=True) for gradient, dtype in zip(gradients, ctx.dtypes, strict=True)]
        ctx.slots.zero_gradients()  # from here on the sharding engine accumulates
        return None, *handed


def _leave_out(slots: Slots, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in slots.sizes:
        del state[prefix + name]


def _excuse_missing(_: Slots, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if MODULE_NAME not in key.split(".")]

"""What the engine wants from one weight at present: the gradients of its active slices, and of its assist."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from chunk_trl.chunking.partition import Piece, matrix_shape
from chunk_trl.errors import RunError


@dataclass(frozen=True)
class Slice:
    """An active piece of a weight, with its places in the slot and in the slot's gradient."""

    piece: Piece
    master: Tensor
    gradient: Tensor


@dataclass
class Factors:
    """A low-rank update `scale · up @ down` to a linear layer, whose gradients go straight into the assist's slot."""

    down: Tensor  # (rank, in)
    down_gradient: Tensor
    up: Tensor  # (out, rank)
    up_gradient: Tensor
    scale: float


# One use's share of a weight's gradient, not yet computed: it returns these rows of it, in a tensor of their own.
GradientTerm = Callable[[range], Tensor]


@dataclass
class Site:
    """With a `step`, the full-rank assist wants the whole gradient, and that step fills the slices too.

    An embedding's or a head's gradient is too large to hold, so those layers leave `terms` for the step to add up.
    """

    slices: list[Slice] = field(default_factory=list)
    factors: Factors | None = None
    step: Callable[[], None] | None = None
    terms: list[GradientTerm] = field(default_factory=list)
    whole: Tensor | None = None  # autograd's share, until the step takes it

    @property
    def trains(self) -> bool:
        return bool(self.slices or self.step)

    def take_gradient(self, weight: Tensor) -> None:
        """The general path: use a whole gradient that autograd built, and free it at once."""
        if isinstance(weight.grad, DTensor):
            raise RunError(
                "This model uses a weight outside the FSDP unit that holds it, so its gradient would be incomplete. "
                "Use DDP or DeepSpeed, or set chunk_tuning=false."
            )
        if self.step and (self.terms or weight.grad is not None):
            self.whole, weight.grad = weight.grad, None
            self.step()
        elif weight.grad is not None:
            whole = weight.grad.reshape(matrix_shape(weight.grad.shape))
            for part in self.slices:
                part.gradient.add_(whole[part.piece.index])
            weight.grad = None


# Weight -> Site, for code that is handed a weight and nothing else.
SITES = WeakIdKeyDictionary()


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """`total += scale · left @ right` for an fp32 total and operands of any float type."""
    if left.dtype == torch.float32 or total.device.type == "cpu":
        total.addmm_(left.float(), right.float(), alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)


def compute_dtype(inputs: Tensor) -> torch.dtype:
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype

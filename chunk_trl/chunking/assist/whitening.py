"""The full-rank assist's direction for one matrix: its gradient, whitened on both sides, with no momentum.

A gradient is dominated by a few input and output directions, along which plain steps swing to and fro while all others
hardly move. So each row is divided by its running size, and the largest directions of each side are tracked and
shrunk. Every size is a running mean, so a step is linear in its gradient up to a cap: rows that the model already gets
right move it little.

The gradient itself is read twice and changed once. All sizes come from its *summary*: its product with the input
directions and with a few random probes, which stand for all the other directions. Nothing here waits for the device.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

INPUT_DIRECTIONS, OUTPUT_DIRECTIONS, PROBES = 32, 16, 32
TRACKED_SIZE = 2.0  # the mean square that a tracked direction is left with, beside 1 for any other
# The weight of one optimizer step in each running mean. Most rows of a head or an embedding are seldom used.
ROW_MEMORY, DIRECTION_MEMORY, SIZE_MEMORY = 0.02, 0.1, 0.2
LARGEST_GRADIENT, LARGEST_STEP = 2.0, 1.0  # of one pass, in usual whole steps
SMALLEST_ROW = 1e-3  # of the mean row's mean square: a seldom used row does not make a whole step of any gradient
PROBE_SHIFTS, PROBE_STRIDE = 4096, 61
RIDGE, TINY = 1e-4, 1e-30


@dataclass(frozen=True)
class Side:
    """The largest directions among a gradient's inputs, or among its outputs."""

    basis: Tensor  # (directions, width), with orthonormal rows
    squares: Tensor  # the gradient's running square along each direction, and last, in all others together

    def shrinkage(self, squares: Tensor, weight: Tensor, passes: int) -> Tensor:
        """Take in this pass's `squares`, and return the factor for each direction."""
        self.squares.lerp_(squares, weight)
        count, width = self.basis.shape
        wanted = self.squares[-1] * (TRACKED_SIZE / (width - count))
        found = torch.maximum(self.squares[:-1], squares[:-1] / passes)  # a sudden large direction is shrunk at once
        return (wanted / found.add_(TINY)).clamp_(max=1).sqrt_()

    def follow(self, product: Tensor, squares: Tensor, weight: Tensor) -> None:
        """Oja's rule, given the basis times the gradient's Gram matrix. The rows are orthonormal no longer."""
        rate = (weight / (self.squares[:-1] + TINY))[:, None]
        self.basis.addcmul_(product.addcmul_(self.basis, squares[:-1, None], value=-1), rate)


@dataclass(frozen=True)
class Whitener:
    inputs: Side
    outputs: Side
    rows: Tensor  # running squares
    totals: Tensor  # the usable gradients so far, and the running squares of a whole step's gradient and direction

    def whiten(self, gradient: Tensor, probes: Tensor, passes: int, loss_scale: float) -> tuple[Tensor, Tensor]:
        """Change `gradient` in place. Returns a factor for each of its rows, and its share of a usual step's square.

        With those factors, the `passes` of a usual step move the rows in use by a root mean square of 1. If the
        gradient is zero or not finite, they are 0 and the state stays as it was; in the second case the share is NaN.
        """
        seen, usual_gradient, usual_step = self.totals
        if len(basis := self.inputs.basis):
            probes = torch.cat([basis, probes.addmm(probes @ basis.T, basis, alpha=-1)])
        summary = (gradient @ probes.to(gradient.dtype).T).float()
        row_squares = summary.square().sum(1)
        total = row_squares.sum()
        usable = (total > 0) & (total < torch.inf)
        plain_mean = seen.add_(usable).clamp(min=1).reciprocal_()
        row_weight, direction_weight, size_weight = (
            plain_mean.clamp(min=memory / passes).mul_(usable) for memory in (ROW_MEMORY, DIRECTION_MEMORY, SIZE_MEMORY)
        )

        # The gradient is clipped, and measured in usual gradients, so that a spike cannot fill the running means.
        square = torch.where(usable, total / loss_scale**2, 0.0)
        square = torch.where(seen > 1, square.minimum(usual_gradient * LARGEST_GRADIENT**2), square)
        usual_gradient.lerp_(square * passes, size_weight)
        unit = (square / usual_gradient / total).nan_to_num_(0.0, 0.0)
        self.rows.lerp_(row_squares.mul_(unit).nan_to_num_(0.0), row_weight)
        relative = self.rows / self.rows.mean().add_(TINY)
        floored = relative + SMALLEST_ROW
        # Most rows of a vocabulary lie under the floor. Their share of the step must not go to the few that are used.
        moving = relative.div_(floored).sum().mul_(gradient.shape[1])
        scales = (unit / floored).sqrt_()[:, None]
        summary.mul_(scales).nan_to_num_(0.0)
        if len(basis):
            self._shrink_directions(gradient, summary, scales, direction_weight, passes)

        square = summary.square().sum()
        usual_step.lerp_(square * passes, size_weight)
        largest = torch.maximum(usual_step, square / LARGEST_STEP**2).add_(TINY)
        return scales.mul_(largest.rsqrt_().mul_(moving.sqrt_())), unit * total

    def _shrink_directions(
        self, gradient: Tensor, summary: Tensor, scales: Tensor, weight: Tensor, passes: int
    ) -> None:
        """In `gradient` and in its `summary`. Only the summary has had its rows multiplied by `scales`."""
        inputs, outputs, count = self.inputs, self.outputs, len(self.inputs.basis)
        along = summary[:, :count]
        mixes = torch.cat([along, outputs.basis.T], 1).mul_(scales)
        mixed = (mixes.to(gradient.dtype).T @ gradient).float().nan_to_num_(0.0, 0.0, 0.0)

        squares = summary.square().sum(0)
        input_squares = torch.cat([squares[:count], squares[count:].sum(0, keepdim=True)])
        input_change = along * (inputs.shrinkage(input_squares, weight, passes) - 1)
        along.add_(input_change)

        across = outputs.basis @ summary
        squares = across.square().sum(1)
        output_squares = torch.cat([squares, (summary.square().sum() - squares.sum()).clamp_(min=0)[None]])
        output_change = outputs.basis.T * (outputs.shrinkage(output_squares, weight, passes) - 1)
        output_product = across @ summary.T
        summary.addmm_(output_change, across)

        # Both changes are of low rank, and go into the gradient in one product.
        left = torch.cat([input_change, output_change], 1).div_(scales)
        right = torch.cat([inputs.basis, mixed[count:].addmm(outputs.basis @ input_change, inputs.basis)])
        gradient.addmm_(left.to(gradient.dtype), right.to(gradient.dtype))
        inputs.follow(mixed[:count], input_squares, weight)
        outputs.follow(output_product, output_squares, weight)


class Whiteners:
    """The states of many matrices. Bases of one shape lie in one tensor, so that few calls make all orthonormal."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device, seed: int) -> None:
        sides = [_side_shapes(*shape) for shape in shapes]
        generator, counts = torch.Generator().manual_seed(seed), Counter(side for pair in sides for side in pair)
        self._bases = {side: torch.randn(n, *side, generator=generator).to(device) for side, n in counts.items()}
        bases = {side: iter(stack) for side, stack in self._bases.items()}
        lengths = [length for inputs, outputs in sides for length in (inputs[0] + 1, outputs[0] + 1, outputs[1], 3)]
        self._squares = torch.zeros(sum(lengths), device=device)
        squares = iter(self._squares.split(lengths))
        self.each = []
        for pair in sides:
            inputs, outputs = (Side(next(bases[side]), next(squares)) for side in pair)
            self.each.append(Whitener(inputs, outputs, rows=next(squares), totals=next(squares)))
        widest = max(columns for _, columns in shapes)
        signs = torch.randint(2, (PROBES, widest + PROBE_SHIFTS), generator=generator) * 2 - 1
        self._probes, self._identity = (signs / PROBES**0.5).to(device), torch.eye(PROBES, device=device)
        self.orthonormalize()

    def probes(self, width: int, draw: int) -> Tensor:
        """Rows whose Gram matrix is the identity: on average over the draws, and exactly for a narrow matrix."""
        if width <= PROBES:
            return self._identity[:width, :width]
        first = draw * PROBE_STRIDE % PROBE_SHIFTS
        return self._probes[:, first : first + width]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that a resume needs."""
        bases = {f"bases.{count}x{width}": stack for (count, width), stack in self._bases.items() if count}
        return {"squares": self._squares, **bases}

    def orthonormalize(self) -> None:
        """By Cholesky factors, which a card computes in batches. A second round mends rows that nearly coincided."""
        with torch.autocast(self._squares.device.type, enabled=False):
            for stack in (stack for stack in self._bases.values() for _ in range(2) if stack.numel()):
                stack.div_(torch.linalg.vector_norm(stack, dim=-1, keepdim=True).add_(TINY))
                gram = stack @ stack.mT
                gram.diagonal(dim1=1, dim2=2).add_(RIDGE)
                triangle = torch.linalg.cholesky_ex(gram).L
                stack.copy_(torch.linalg.solve_triangular(triangle, stack, upper=False))


def _side_shapes(rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
    most = min(rows, columns) // 4
    return (min(INPUT_DIRECTIONS, most), columns), (min(OUTPUT_DIRECTIONS, most), rows)

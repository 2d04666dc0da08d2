"""Draws the frozen factors C and R from a weight. Weights here are (out, in), or (experts, out, in)."""

import hashlib

import torch

SMOOTHING = 1e-3
# Chosen so that the rate people know from LoRA and from the paper, 2.5e-4, is the right one. It also suits a new
# head or new embeddings, which share the optimizer with U.
GAIN = 12.0
_AMPLE_RANK = 64
_MOST_BOOST = 4


def layer_generator(seed: int, layer_name: str) -> torch.Generator:
    """A stream of its own for each layer, so that a draw depends on no other layer and on no global seed."""
    digest = hashlib.sha256(f"{seed}/{layer_name}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def draw_indices(norms: torch.Tensor, rank: int, generator: torch.Generator) -> torch.Tensor:
    """`rank` distinct indices, each drawn in proportion to 1/(p + 0.001), p being its share of the squared norm."""
    squares = norms.cpu().double().square()
    return torch.multinomial(1 / (squares / squares.sum() + SMOOTHING), rank, replacement=False, generator=generator)


def low_rank_boost(rank: int, width: int) -> float:
    """A narrow slice of a wide layer sees little of each input, so the same change of W does less to the output."""
    return min(max(min(_AMPLE_RANK, width / 8) / rank, 1), _MOST_BOOST)


def draw_factors(
    weight: torch.Tensor, rank: int, generator: torch.Generator, *, orthonormal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """C (out, rank) and R (rank, in), in fp32 on the CPU.

    Raw columns and rows are correlated, so Adam's step in U is stretched along a few directions, by an amount that
    grows with the rank and with the square of W's scale. Orthonormal bases of the same spans reach the same updates
    and stretch nothing. C then carries the factor GAIN·‖W‖/rank: moving every entry of U by ε changes W by
    GAIN·ε of its norm, whatever the layer's shape or the model. Only low ranks get more: see `low_rank_boost`.
    """
    stack = weight.detach() if weight.ndim == 3 else weight.detach()[None]
    experts, height, width = stack.shape
    norms = [[torch.linalg.vector_norm(one.float(), dim=dim).cpu() for one in stack] for dim in (0, 1)]
    column_norms, row_norms = map(torch.cat, norms)
    drawn = draw_indices(column_norms, rank, generator)
    columns = stack[drawn // width, :, drawn % width].T.float().cpu().contiguous()
    drawn = draw_indices(row_norms, rank, generator)
    rows = stack[drawn // height, drawn % height].float().cpu()
    if orthonormal:
        gain = GAIN * low_rank_boost(rank, max(height, width)) / experts**0.5
        columns = _basis(columns) * (gain * torch.linalg.vector_norm(row_norms) / rank)
        rows = _basis(rows.T).T
    return columns.contiguous(), rows.contiguous()


def _basis(vectors: torch.Tensor) -> torch.Tensor:
    # Singular vectors give each strong direction an entry of U to itself, where Adam can normalise it.
    return torch.linalg.svd(vectors, full_matrices=False).U

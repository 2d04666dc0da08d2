"""The model that an adapter was trained on: telling it from any other."""

import hashlib
from collections.abc import Callable

import torch

from chunk_trl.errors import InputError
from chunk_trl.model_folder.source import Base

SAMPLE = 1024
"""How many leading values of each weight identify it."""


def mark(values: torch.Tensor) -> str:
    """A short hash of a weight's leading values."""
    return hashlib.sha256(values.detach().flatten()[:SAMPLE].float().cpu().numpy().tobytes()).hexdigest()[:8]


def differing(marks: dict[str, str], sample: Callable[[str], torch.Tensor | None]) -> list[str]:
    """The marked weights that `sample` gives other values for, in whichever dtype training had loaded them."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return [
        name
        for name, expected in marks.items()
        if (values := sample(name)) is not None and all(mark(values.to(dtype)) != expected for dtype in dtypes)
    ]


def wrong_base(base: Base, trained_on: str, reason: str) -> InputError:
    return InputError(
        f"{base} is not the model that this adapter was trained on: {reason}. The adapter was trained on "
        f"{trained_on}; give that model, as it was then, to `chunk-trl merge` with --base and --revision."
    )

"""Give each source of a mixture its fraction of the training rows."""

from collections.abc import Sequence

import numpy as np

MOST_REPEATS = 10


def times_trained(source_of: np.ndarray, usable: np.ndarray, fractions: Sequence[float], seed: int) -> np.ndarray:
    """How often each row occurs in one epoch. Every source with a fraction must have a usable row.

    The mixture is the smallest that holds every usable row. Where that would repeat a source more than `MOST_REPEATS`
    times, it is only as large as that allows, and the larger sources are sampled.
    """
    members = [np.flatnonzero(usable & (source_of == source)) for source in range(len(fractions))]
    sizes = [len(rows) / fraction for rows, fraction in zip(members, fractions, strict=True) if fraction]
    total = min(max(sizes), MOST_REPEATS * min(sizes))
    times, draw = np.zeros(len(usable), np.int64), np.random.default_rng(seed)
    for rows, fraction in zip(members, fractions, strict=True):
        if fraction:
            times[rows], more = divmod(max(1, round(fraction * total)), len(rows))
            times[draw.choice(rows, more, replace=False)] += 1
    return times

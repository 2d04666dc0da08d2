"""How long a row may be when no `max_length` is given. Rows then stay whole, and longer ones are dropped."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

USUAL_LENGTH = 1024  # TRL's max_length. No row within it is dropped, but for the model's own limit.
BEYOND_THE_MODEL = "too long for the model"
OUTLIER = "far longer than the other rows"
BEYOND_THE_PLAN = "too long for the memory"
BEYOND_THE_LIMIT = "longer than max_length"
TOO_LONG = (BEYOND_THE_MODEL, OUTLIER, BEYOND_THE_PLAN, BEYOND_THE_LIMIT)
_FEWEST_FOR_OUTLIERS = 10
_OUTLYING_SHARE = 0.01
_STEP = 128  # tokens between the lengths that are planned for


@dataclass(frozen=True)
class RowLimit:
    """What bounds the rows of `prepare_sft` or `prepare_dpo`, in place of a `max_length`.

    Args:
        positions: the most tokens that the model takes, if it says.
        fits: whether a run on these rows, of at most so many tokens, fits in memory.
        resumed: the limit that the run chose at its first start.
    """

    positions: int | None = None
    fits: Callable[[Dataset, int], bool] = lambda rows, length: True
    resumed: int | None = None

    def choose(
        self, lengths: np.ndarray, source_of: np.ndarray, within: Callable[[int], Dataset]
    ) -> tuple[int, dict[str, np.ndarray]]:
        """The limit, and by reason a mask of the rows beyond it. `within(n)` gives the rows of at most n tokens."""
        if self.resumed:
            return self.resumed, {BEYOND_THE_LIMIT: lengths > self.resumed}
        shortest_limit = min(USUAL_LENGTH, self.positions or USUAL_LENGTH)
        outliers = lengths > max(outlier_bound(lengths[source_of == source]) for source in np.unique(source_of))
        limit = max(shortest_limit, int(lengths[~outliers].max()))
        if limit > USUAL_LENGTH and not self.fits(within(limit), limit):
            # If half the rows would have to go, the plan's own advice is the better way.
            tried = range(max(USUAL_LENGTH, math.ceil(np.median(lengths))), limit, _STEP)
            if fitting := bisect_left(tried, True, key=lambda length: not self.fits(within(length), length)):
                limit = max(shortest_limit, int(lengths[lengths <= tried[fitting - 1]].max()))
        return limit, {OUTLIER: outliers, BEYOND_THE_PLAN: (lengths > limit) & ~outliers}


def outlier_bound(lengths: np.ndarray, least: int = USUAL_LENGTH) -> int:
    """Twice the length that 99% of a source's rows stay within, or all but one of a few. At least twice `least`."""
    rare = math.ceil(_OUTLYING_SHARE * len(lengths)) if len(lengths) >= _FEWEST_FOR_OUTLIERS else 0
    usual = np.sort(lengths)[-1 - rare]
    return 2 * max(least, int(usual))

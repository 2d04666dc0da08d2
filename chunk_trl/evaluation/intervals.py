"""95% confidence intervals for the difference between two models that were scored on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev, stdev

Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_FIRST_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447)


@dataclass(frozen=True)
class Estimate:
    """A figure, and how far each row pulls it from its value. The mean of the pulls is 0."""

    value: float
    pulls: list[float]

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 300))
        return Estimate(value, [value * pull for pull in self.pulls])


def per_token(rows: Sequence[tuple[float, int]]) -> Estimate:
    """Total loss over total tokens. The rows are the sample, since the tokens of one row are not independent."""
    tokens = fmean(count for _, count in rows)
    value = fmean(loss for loss, _ in rows) / tokens
    return Estimate(value, [(loss - value * count) / tokens for loss, count in rows])


def student(freedom: int) -> float:
    """The 97.5% quantile of Student's t: from a table, and then by Fisher's expansion."""
    if freedom <= len(_FIRST_T):
        return _FIRST_T[freedom - 1]
    z = _Z
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))


def estimate_interval(tuned: Estimate, base: Estimate) -> Interval | None:
    """A paired t interval, by the delta method. One row gives none."""
    pulls = [mine - theirs for mine, theirs in zip(tuned.pulls, base.pulls, strict=True)]
    if len(pulls) < 2:
        return None
    half = student(len(pulls) - 1) * stdev(pulls) / math.sqrt(len(pulls))
    return tuned.value - base.value - half, tuned.value - base.value + half


def share_interval(tuned: Sequence[float], base: Sequence[float]) -> Interval:
    """Bonett and Price's interval for paired scores from 0 to 1: one win and one loss are added to the rows.

    Without them, three wins of three would have no spread, and pass for proof.
    """
    differences = [*(mine - theirs for mine, theirs in zip(tuned, base, strict=True)), 1.0, -1.0]
    middle, half = fmean(differences), _Z * pstdev(differences) / math.sqrt(len(differences))
    return max(middle - half, -1.0), min(middle + half, 1.0)

import numpy as np
import pytest
from scipy import stats

from chunk_trl.evaluation.scores import estimate_interval, per_token, share_interval, student


@pytest.mark.parametrize("freedom", [1, 2, 6, 7, 11, 500])
def test_the_quantile_is_scipys(freedom):
    assert student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-3)


def test_rows_of_one_length_give_the_paired_t_interval():
    tuned, base = np.random.default_rng(0).normal(2, 1, (2, 12))
    found = estimate_interval(*(per_token([(7 * loss, 7) for loss in side]) for side in (tuned, base)))
    assert found == pytest.approx(tuple(stats.ttest_rel(tuned, base).confidence_interval()), rel=1e-3)


def test_on_twenty_rows_the_intervals_cover_the_truth_19_times_in_20():
    random, losses, shares = np.random.default_rng(0), [], []
    for _ in range(500):
        counts = random.integers(5, 100, 20).tolist()
        sides = (per_token([(n * random.normal(mean, 0.3), n) for n in counts]) for mean in (1.8, 2.0))
        low, high = estimate_interval(*sides)
        losses.append(low <= -0.2 <= high)
        low, high = share_interval(*((random.random(20) < rate).astype(float).tolist() for rate in (0.15, 0.05)))
        shares.append(low <= 0.1 <= high)
    assert 0.91 < np.mean(losses) < 0.98 and 0.93 < np.mean(shares) < 0.995

import pytest

from chunk_trl.trainers.callbacks.held_out import held_out_interval


@pytest.mark.parametrize(
    "steps, rows_per_step, epochs, held_out_rows, interval",
    [(32, 2, 1, 500, 32), (1000, 8, 1, 100, 100), (1000, 8, 1, 800, 250), (30, 2, 3, 500, 10), (100, 2, 50, 500, 20)],
)
def test_checks_are_as_frequent_as_is_cheap_and_at_least_once_an_early_epoch(
    steps, rows_per_step, epochs, held_out_rows, interval
):
    assert held_out_interval(steps, rows_per_step, epochs, held_out_rows) == interval

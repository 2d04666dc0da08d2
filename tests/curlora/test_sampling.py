import pytest
import torch

from chunk_trl.curlora.layer import GAIN, draw_factors, draw_indices, layer_generator, low_rank_boost
from tests.curlora.adapted import adapted, named
from tests.tiny import tiny_model


def random_weight(rows, columns, scale=1.0):
    return scale * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def test_column_and_row_frequencies_fit_the_formula():
    # Shares on both sides of 0.001, so that the constant matters as much as the inverse.
    column_shares = torch.tensor([0.0002, 0.001, 0.003, 0.01, 0.9858])
    row_shares = torch.tensor([0.9895, 0.008, 0.002, 0.0005])
    weight = torch.outer(row_shares, column_shares).sqrt()
    generator, draws = layer_generator(0, "layer"), 4000
    column_counts, row_counts = torch.zeros(5), torch.zeros(4)
    for _ in range(draws):
        columns, rows = draw_factors(weight, 1, generator, orthonormal=False)
        column_counts += (weight == columns).all(0)
        row_counts += (weight == rows).all(1)
    for counts, shares in ((column_counts, column_shares), (row_counts, row_shares)):
        expected = draws / (shares + 0.001) / (1 / (shares + 0.001)).sum()
        assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees, p = 0.001


def test_no_index_is_drawn_twice_even_when_one_is_far_likelier():
    norms = torch.tensor([0.0, *[1.0] * 9])
    assert sorted(draw_indices(norms, 10, layer_generator(0, "layer")).tolist()) == list(range(10))


def test_the_draw_follows_the_seed_and_the_layer_name():
    def draw(seed, name):
        return draw_indices(torch.ones(100), 8, layer_generator(seed, name)).tolist()

    assert draw(0, "a") == draw(0, "a")
    assert draw(1, "a") != draw(0, "a") != draw(0, "b")


def test_a_layers_draw_ignores_the_global_seed_and_the_other_targets():
    everything = named(adapted(), "curlora_R")
    base = tiny_model()
    torch.manual_seed(99)
    state = torch.get_rng_state()
    for name, rows in named(adapted(base=base, target_modules=["down_proj"]), "curlora_R").items():
        assert torch.equal(rows, everything[name])
    assert torch.equal(torch.get_rng_state(), state)


def test_orthonormal_factors_span_the_drawn_columns_and_rows():
    weight = random_weight(30, 20)
    columns, rows = draw_factors(weight, 6, layer_generator(0, "a"), orthonormal=False)
    left, right = draw_factors(weight, 6, layer_generator(0, "a"), orthonormal=True)
    torch.testing.assert_close(right @ right.T, torch.eye(6))
    torch.testing.assert_close(rows @ right.T @ right, rows)
    torch.testing.assert_close(left @ torch.linalg.pinv(left) @ columns, columns)


@pytest.mark.parametrize(("rank", "boost"), [(1, 4), (16, 4), (32, 2), (64, 1), (128, 1)])
@pytest.mark.parametrize(("shape", "scale"), [((512, 512), 0.02), ((600, 130), 0.2), ((130, 600), 3.0)])
def test_one_adam_step_changes_the_same_share_of_any_weight_and_more_at_low_ranks(rank, boost, shape, scale):
    weight = random_weight(*shape, scale)
    columns, rows = draw_factors(weight, rank, layer_generator(0, "a"), orthonormal=True)
    step = 1e-4 * random_weight(rank, rank).sign()
    assert ((columns @ step @ rows).norm() / weight.norm()).item() == pytest.approx(boost * GAIN * 1e-4, rel=1e-4)


def test_a_rank_that_is_a_good_part_of_a_small_layer_gets_no_boost():
    assert low_rank_boost(4, 32) == low_rank_boost(16, 16) == 1


def test_a_weight_of_lower_rank_still_gives_a_full_basis():
    columns, rows = draw_factors(torch.ones(12, 10), 4, layer_generator(0, "a"), orthonormal=True)
    assert torch.linalg.matrix_rank(columns) == torch.linalg.matrix_rank(rows) == 4

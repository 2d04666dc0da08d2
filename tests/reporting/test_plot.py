import math

from chunk_trl.reporting.report import draw_losses


def test_the_plot_has_both_losses_and_a_mark_at_each_cycles_end():
    train = [(step, 1 + 1 / step) for step in range(1, 51)]
    held_out = [(0, 2.5), (25, 1.2), (50, 1.1)]
    [axes] = draw_losses(train, held_out, 16, "Converged").axes
    lines = {line.get_label(): [tuple(point) for point in line.get_xydata()] for line in axes.lines}
    assert (lines["training"], lines["held-out"]) == (train, held_out)
    assert [segment[0, 0] for segment in axes.collections[0].get_segments()] == [16, 32, 48]


def test_a_long_run_is_thinned_and_its_marks_stay_apart():
    [axes] = draw_losses([(step, 1.0) for step in range(1, 100_001)], [], 10, "").axes
    assert len(axes.lines[0].get_xydata()) == 2000
    assert (len(axes.collections[0].get_segments()), axes.collections[0].get_label()) == (40, "every 250 cycles")


def test_losses_that_are_not_numbers_are_left_out(tmp_path):
    figure = draw_losses([(1, 2.0), (2, math.inf), (3, math.nan)], [(0, math.nan)], None, "")
    figure.savefig(tmp_path / "plot.png")
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 2.0]]]

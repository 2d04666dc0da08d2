"""Draw training_loss.png."""

import math
from statistics import fmean

# A bare Figure needs no screen, and leaves pyplot's global state to the user.
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from chunk_trl.reporting.verdict import Curve

_MOST_CYCLE_MARKS = 40
_MOST_POINTS = 2000


def draw_losses(train: Curve, held_out: Curve, cycle_steps: int | None, title: str, name: str = "loss") -> Figure:
    """Training loss with its moving mean, held-out loss, and a line where each cycle through the chunks ends."""
    train, held_out = ([point for point in curve if math.isfinite(point[1])] for curve in (train, held_out))
    steps = max((step for step, _ in (*train, *held_out)), default=1)
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()

    points = _thin(train)
    if len(points) >= 20:
        axes.plot(*zip(*points, strict=True), color="tab:blue", alpha=0.25, linewidth=0.8, label="training")
        axes.plot(*zip(*_smooth(points), strict=True), color="tab:blue", label="training, moving mean")
    elif points:
        axes.plot(*zip(*points, strict=True), color="tab:blue", marker=".", label="training")
    if held_out:
        # Two points say nothing about the path between them.
        style = "-" if len(held_out) > 2 else ":"
        axes.plot(*zip(*held_out, strict=True), color="tab:orange", marker="o", linestyle=style, label="held-out")

    if cycle_steps and cycle_steps <= steps:
        every = math.ceil(steps // cycle_steps / _MOST_CYCLE_MARKS)
        label = "end of a cycle" if every == 1 else f"every {every} cycles"
        ends = range(cycle_steps * every, steps + 1, cycle_steps * every)
        axes.vlines(
            ends, 0, 1, transform=axes.get_xaxis_transform(), colors="0.6", linestyles="--", lw=0.8, label=label
        )

    losses = [loss for _, loss in (*points, *held_out)]
    if losses and min(losses) > 0 and max(losses) > 30 * min(losses):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(losses) < 1e4 * min(losses) else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set(xlabel="step", ylabel=name, title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if losses:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _thin(curve: Curve) -> Curve:
    size = max(1, math.ceil(len(curve) / _MOST_POINTS))
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(group[-1][0], fmean(loss for _, loss in group)) for group in groups]


def _smooth(curve: Curve) -> Curve:
    """A centred mean, which narrows at the start so as not to hide the first steep fall."""
    radius = max(2, len(curve) // 30)
    windows = (curve[i - min(i, radius) : i + min(i, radius) + 1] for i in range(len(curve)))
    return [(step, fmean(loss for _, loss in window)) for (step, _), window in zip(curve, windows, strict=True)]

"""Answer "did it converge?" from a run's loss curves. docs/reading-a-run.md states the rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

Curve = Sequence[tuple[int, float]]

_BLOWN_UP = 0.10  # a loss this far above its start
_OVERFIT = 0.03  # a held-out loss this far above its lowest
_FLAT = 0.02  # a smaller change is no change
_NEAR_ZERO = 0.25  # a loss heading for 0 always falls by a large share, so shares are of at least this much of its start


@dataclass(frozen=True)
class Verdict:
    """`outcome` is converged, still improving, overfitting since step N, diverged, or not learning."""

    outcome: str
    reason: str
    advice: str
    figures: dict[str, float]


@dataclass(frozen=True)
class _Level:
    """The mean of some losses, and its standard error."""

    mean: float
    error: float

    def above(self, other: "_Level", share: float = _FLAT) -> bool:
        """Whether this is higher than `other` by more than `share`, and by more than noise explains."""
        gap = self.mean - other.mean
        return gap > share * abs(other.mean) and gap > 2 * math.hypot(self.error, other.error)


def judge(train: Curve, held_out: Curve, learning_rate: float, coverage: float = 1.0) -> Verdict:
    """Judge `(step, loss)` curves. `held_out` may be empty; if not, its first point should be from before training."""
    lower, higher = f"--learning_rate {learning_rate / 10:.3g}", f"--learning_rate {learning_rate * 10:.3g}"
    if not all(math.isfinite(curve[-1][1]) for curve in (train, held_out) if curve):
        return Verdict("diverged", "The last loss is NaN or infinite.", f"Start again with {lower}.", {})
    train, held_out = ([point for point in curve if math.isfinite(point[1])] for curve in (train, held_out))
    held_out = held_out if len(held_out) > 1 else []
    if not train:
        return Verdict("not learning", "No training loss was recorded.", "Run again with logging on.", {})

    steps = train[-1][0]
    # Only the first few steps show where the run began, since the loss may fall fast.
    start, end = _level(train, 0, min(steps / 5, 8)), _level(train, steps * 5 / 6, steps)
    figures = {"train_loss_start": start.mean, "train_loss_end": end.mean}
    story = f"Training loss went from {start.mean:.3f} to {end.mean:.3f}"
    if held_out:
        first, last = held_out[0][1], held_out[-1][1]
        best_step, best = min(held_out, key=lambda point: point[1])
        figures |= {"eval_loss_start": first, "eval_loss_end": last, "eval_loss_best": best, "eval_best_step": best_step}
        story += f", and held-out loss from {first:.3f} to {last:.3f}"

    def verdict(outcome: str, detail: str, advice: str) -> Verdict:
        if coverage < 1:
            advice += f" Only {coverage:.0%} of the weights had a turn: leave --chunk_update_interval at auto."
        return Verdict(outcome, f"{story}. {detail}".strip(), advice, figures)

    tenths = (_level(train, steps * i / 10, steps * (i + 1) / 10) for i in range(10))
    lowest = min(tenths, key=lambda level: level.mean) if len(train) >= 30 else start
    gave_back_half = end.above(lowest, 0.5) and end.mean - lowest.mean > (start.mean - lowest.mean) / 2
    held_out_blew_up = bool(held_out) and last > first * (1 + _BLOWN_UP) and not start.above(end)
    # Batches differ, so a held-out loss that fell overrules a training loss that seems to have risen.
    train_blew_up = end.above(start, _BLOWN_UP) and not (held_out and last < first)
    if train_blew_up or held_out_blew_up or (gave_back_half and not (held_out and last <= best)):
        detail = f"At its lowest, training loss was {lowest.mean:.3f}." if gave_back_half else ""
        return verdict("diverged", detail, f"Start again with {lower}, and add --warmup_steps 0.05.")

    if held_out:
        at_best = _level(train, best_step - steps / 12, best_step + steps / 12) if best_step else start
        rose = last - best > _OVERFIT * max(best, _NEAR_ZERO * first)
        memorised = last > first * (1 - _FLAT) and start.above(end, 0.25)
        if (rose and at_best.above(end)) or memorised:
            detail = f"Held-out loss was lowest, {best:.3f}, at step {best_step}; only training loss fell after that."
            advice = f"Train for about {best_step} steps (--max_steps {best_step}), or add data."
            if best_step == 0:
                advice = "Check that the held-out data resembles the training data; add data, or train for fewer steps."
            return verdict(f"overfitting since step {best_step}", detail, advice)

    if (last > first * (1 - _FLAT)) if held_out else not start.above(end):
        unsure = not held_out and 2 * math.hypot(start.error, end.error) > 5 * _FLAT * start.mean
        detail = "The run is too short or noisy to show a gain." if unsure else "That is no gain beyond 2% and noise."
        advice = f"Try {higher}, and see with `chunk-trl inspect` that the answers carry the loss."
        if unsure:
            advice = "Train for more steps, or give held-out data (--eval_dataset_name), which has no batch noise."
        elif max(loss for _, loss in train) > 2 * start.mean or (held_out and last > first * (1 + _FLAT)):
            advice = f"The loss rose along the way, so the rate is likely too high: try {lower}."
        return verdict("not learning", detail, advice)

    fall, error, source = _last_third(train, held_out)
    scale = max(last, _NEAR_ZERO * first) if source == "held-out" else max(end.mean, _NEAR_ZERO * start.mean)
    figures["fall_in_last_third"] = fall
    detail = f"In the last third of the run, {source} loss {'fell' if fall >= 0 else 'rose'} by {abs(fall):.3f}"
    longer = "Train longer: double --max_steps or --num_train_epochs."
    if fall > _FLAT * scale and fall > 2 * error:
        return verdict("still improving", f"{detail}.", longer)
    if 2 * error > 5 * _FLAT * scale or len(train) < 12:
        return verdict("still improving", f"{detail}, but the run is too short or noisy to show a plateau.", longer)
    advice = "More steps at these settings will gain little. Try the model: `chunk-trl check MODEL_DIR`."
    if not held_out:
        advice += " Without held-out data, overfitting cannot be seen."
    return verdict("converged", f"{detail}.", advice)


def _last_third(train: Curve, held_out: Curve) -> tuple[float, float, str]:
    """How far the loss fell in the last third of the run, the standard error of that, and which loss it is."""
    steps = train[-1][0]
    late = [point for point in held_out[:-1] if steps / 2 <= point[0] < steps]
    if late:
        step, loss = min(late, key=lambda point: abs(point[0] - steps * 2 / 3))
        return (loss - held_out[-1][1]) * (steps / 3) / (steps - step), 0.0, "held-out"
    before, end = _level(train, steps / 2, steps * 2 / 3), _level(train, steps * 5 / 6, steps)
    return before.mean - end.mean, math.hypot(before.error, end.error), "training"


def _level(curve: Curve, after: float, until: float) -> _Level:
    """The level of the losses in a range of steps, or of the nearest loss if the range has none."""
    inside = [index for index, (step, _) in enumerate(curve) if after < step <= until]
    inside = inside or [min(range(len(curve)), key=lambda index: abs(curve[index][0] - until))]
    # Noise is read from the differences of neighbours, which a trend hardly touches, over at least a dozen points.
    pad = max(0, 12 - len(inside))
    around = [loss for _, loss in curve[max(0, inside[0] - pad) : inside[-1] + 1 + pad]]
    variance = fmean((a - b) ** 2 for a, b in pairwise(around)) / 2 if len(around) > 1 else 0.0
    return _Level(fmean(curve[index][1] for index in inside), math.sqrt(variance / len(inside)))

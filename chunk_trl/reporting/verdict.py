"""Answer "did it converge?" from a run's loss curves. docs/evaluation.md sums up the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from statistics import fmean

Curve = Sequence[tuple[int, float]]

_BLOWN_UP = 0.10  # a loss this far above its start
_OVERFIT = 0.03  # a held-out loss this far above its lowest
_FLAT = 0.02  # a smaller change is no change
_UNSURE = 0.10  # noise of this share of the loss hides any trend
_LATE_GAIN = 0.25  # of the whole gain; a run that made more of it late is only slow
# A loss heading for 0 always changes by a large share, so shares are of at least this much of its start.
_NEAR_ZERO_RISE, _NEAR_ZERO_FALL = 0.25, 0.02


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


@dataclass(frozen=True)
class _Run:
    """Finite curves, with the levels that every rule reads. `held_out` has two points or more, or none."""

    train: Curve
    held_out: Curve
    learning_rate: float
    rates: Curve
    epochs: float | None

    @property
    def steps(self) -> int:
        return self.train[-1][0]

    @property
    def ceiling(self) -> float:
        """Further above the first loss than batches differ from each other."""
        return max(2 * self.train[0][1], self.train[0][1] + 3)

    @property
    def start(self) -> _Level:
        """The first few steps, up to the first that an update has already thrown off."""
        calm = list(takewhile(lambda point: point[1] <= self.ceiling, self.train))
        return level(calm, 0, min(self.steps / 5, 8))

    @property
    def end(self) -> _Level:
        return level(self.train, self.steps * 5 / 6, self.steps)

    @property
    def halfway(self) -> float:
        """The step by which the rate had added up to half of its sum over the run: 29% of it, with linear decay."""
        rates = self.rates or [(step, self.steps + 1 - step) for step in range(1, self.steps + 1)]
        sums = list(accumulate((step - before) * rate for (before, _), (step, rate) in pairwise([(0, 0.0), *rates])))
        return next(step for (step, _), so_far in zip(rates, sums, strict=True) if so_far >= sums[-1] / 2)

    @property
    def spiked(self) -> bool:
        return any(min(a, b) > self.ceiling for (_, a), (_, b) in pairwise(self.train))

    @property
    def held_out_change(self) -> float:
        """As a share of the first held-out loss; 0 without any."""
        return self.held_out[-1][1] / max(self.held_out[0][1], 1e-9) - 1 if self.held_out else 0.0

    @property
    def best(self) -> tuple[int, float]:
        return min(self.held_out, key=lambda point: point[1])

    def rate(self, factor: float) -> str:
        return f"--learning_rate {self.learning_rate * factor:.3g}"


_Finding = tuple[str, str, str]  # the outcome, the evidence, the advice


def judge(
    train: Curve,
    held_out: Curve,
    learning_rate: float,
    coverage: float = 1.0,
    *,
    rates: Curve = (),
    epochs: float | None = 1.0,
    **_: float,
) -> Verdict:
    """Judge `(step, loss)` curves. `held_out` may be empty; if not, its first point should be from before training.

    `rates` are the logged learning rates; without any, the rate is taken to decay linearly. `epochs` is None for a
    stream, whose size is not known.
    """
    finite_train, finite_held_out = ([point for point in c if math.isfinite(point[1])] for c in (train, held_out))
    run = _Run(finite_train, finite_held_out if len(finite_held_out) > 1 else [], learning_rate, rates, epochs)
    if not all(math.isfinite(curve[-1][1]) for curve in (train, held_out) if curve):
        return Verdict("diverged", "The last loss is NaN or infinite.", f"Start again with {run.rate(0.1)}.", {})
    if not train:
        return Verdict("not learning", "No training loss was recorded.", "Run again with logging on.", {})

    figures = {"train_loss_start": run.start.mean, "train_loss_end": run.end.mean}
    story = f"Training loss averaged {run.start.mean:.3f} over the first steps and {run.end.mean:.3f} over the last"
    if run.held_out:
        first, last, (best_step, best) = run.held_out[0][1], run.held_out[-1][1], run.best
        figures |= {"eval_loss_start": first, "eval_loss_end": last, "eval_loss_best": best, "best_step": best_step}
        story += f"; held-out loss went from {first:.3f} to {last:.3f}"
    outcome, evidence, advice = _diverged(run) or _overfitting(run) or _not_learning(run) or _learning(run)
    if coverage < 1:
        advice += f" Only {coverage:.0%} of the weights had a turn: leave --chunk_update_interval at auto."
    return Verdict(outcome, f"{story}. {evidence}".strip(), advice, figures)


def _diverged(run: _Run) -> _Finding | None:
    start, end = run.start, run.end
    advice = f"Start again with {run.rate(0.1)}, and add --warmup_steps 0.05."
    # Batches differ, so a held-out loss that fell overrules a training loss that seems to have risen.
    if (end.above(start, _BLOWN_UP) or end.mean > run.ceiling) and run.held_out_change >= 0:
        return "diverged", "", advice
    if run.held_out_change > _BLOWN_UP and not start.above(end):
        return "diverged", "", advice
    if len(run.train) >= 30 and not (run.held_out and run.held_out[-1] == run.best):
        tenths = (level(run.train, run.steps * i / 10, run.steps * (i + 1) / 10) for i in range(10))
        lowest = min(tenths, key=lambda level: level.mean)
        if end.above(lowest, 0.5) and end.mean - lowest.mean > (start.mean - lowest.mean) / 2:
            return "diverged", f"At its lowest, training loss was {lowest.mean:.3f}.", advice
    return None


def _overfitting(run: _Run) -> _Finding | None:
    if not run.held_out:
        return None
    step, best = run.best
    at_best = level(run.train, step - run.steps / 12, step + run.steps / 12) if step else run.start
    rose = run.held_out[-1][1] - best > _OVERFIT * max(best, _NEAR_ZERO_RISE * run.held_out[0][1])
    memorised = run.held_out_change > -_FLAT and run.start.above(run.end, 0.25)
    if not (memorised or (rose and at_best.above(run.end))):
        return None
    evidence = f"Held-out loss was lowest, {best:.3f}, at step {step}; only training loss fell after that."
    advice = f"Train for about {step} steps (--max_steps {step}), or add data."
    if step == 0:
        advice = "Check that the held-out data resembles the training data; add data, or train for fewer steps."
    return f"overfitting since step {step}", evidence, advice


def _not_learning(run: _Run) -> _Finding | None:
    start, end = run.start, run.end
    if run.held_out_change < -_FLAT if run.held_out else start.above(end):
        return None
    if run.spiked or run.held_out_change > _FLAT:
        return "not learning", "The loss rose along the way.", f"The rate is likely too high: try {run.rate(0.1)}."
    if not run.held_out and (len(run.train) < 12 or 2 * math.hypot(start.error, end.error) > _UNSURE * start.mean):
        advice = "Train for more steps, or give held-out data (--eval_dataset_name), which has no batch noise."
        return "not learning", "The run is too short or noisy to show a gain.", advice
    advice = f"Try {run.rate(10)}, and see with `chunk-trl inspect` that the answers carry the loss."
    return "not learning", f"That is no gain beyond {_FLAT:.0%} and noise.", advice


def _learning(run: _Run) -> _Finding:
    """Tell converged from still improving.

    A rate that decays flattens the end of any curve, so time is counted in the sum of the rate. The second half of
    that sum is the last doubling of the run, and each further doubling gains less.
    """
    halfway, caveat = run.halfway, ""
    early = [step for step, _ in run.held_out[1:-1] if step <= 1.1 * halfway]
    if early:
        late = [loss for step, loss in run.held_out if step >= max(early)]
        source, since, first, last = "held-out", max(early), run.held_out[0][1], late[-1]
        fall, error = max(late[0], fmean(late[:-1])) - last, 0.0  # One check may be low by chance.
    else:
        before = level(run.train, halfway - run.steps / 12, halfway + run.steps / 12)
        source, since, first, last = "training", round(halfway), run.start.mean, run.end.mean
        fall, error = before.mean - last, math.hypot(before.error, run.end.error)
        if not run.held_out:
            caveat = " Without held-out data, overfitting cannot be seen."
        elif _Level(run.held_out[-1][1], 0.0).above(run.end, 0.5):
            caveat = " Held-out loss is far above training loss: pass --eval_steps 0.1 to see if it is overfitting."
    if run.spiked:
        caveat += f" The loss spiked on the way, which erases what a model knew: try {run.rate(0.1)}."

    flat = min(_FLAT * max(last, _NEAR_ZERO_FALL * first), _LATE_GAIN * (first - last))
    evidence = f"Since step {since}, {source} loss {'fell' if fall >= 0 else 'rose'} by about {abs(fall):.3f}"
    longer = f"Train longer: double --max_steps or --num_train_epochs.{caveat}"
    if fall > max(flat, 2 * error):
        return "still improving", f"{evidence}.", longer
    if run.epochs is None or run.epochs < 1:  # A loss may rest for long, as at the words' frequencies, and fall again.
        seen = "part of a stream" if run.epochs is None else f"only {math.floor(100 * run.epochs)}% of its data"
        return "still improving", f"{evidence}, but the run has seen {seen}.", longer
    if len(run.train) < 12 or max(fall, 2 * error) > flat:
        return "still improving", f"{evidence}, but the run is too short or noisy to show a plateau.", longer
    advice = f"More steps at these settings will gain little. Try the model: `chunk-trl check MODEL_DIR`.{caveat}"
    return "converged", f"{evidence}.", advice


def level(curve: Curve, after: float, until: float) -> _Level:
    """The level of the losses in a range of steps, or of the nearest loss if the range has none."""
    inside = [index for index, (step, _) in enumerate(curve) if after < step <= until]
    inside = inside or [min(range(len(curve)), key=lambda index: abs(curve[index][0] - until))]
    # Noise is read from the differences of neighbours, which a trend hardly touches, over at least a dozen points.
    pad = max(0, 12 - len(inside))
    around = [loss for _, loss in curve[max(0, inside[0] - pad) : inside[-1] + 1 + pad]]
    variance = fmean((a - b) ** 2 for a, b in pairwise(around)) / 2 if len(around) > 1 else 0.0
    return _Level(fmean(curve[index][1] for index in inside), math.sqrt(variance / len(inside)))

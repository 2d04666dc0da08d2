"""Answer "did it learn?" from a run's rewards. docs/rl.md sums up the rules."""

import math
from typing import Any

from chunk_trl.reporting.verdict import Curve, Verdict, level

_LATE_GAIN = 0.1  # of the whole gain; a run that made less of it in its last third has levelled off


def judge_reward(
    train: Curve, held_out: Curve, learning_rate: float, *_: Any, error: float = 0.0, **__: Any
) -> Verdict:
    """Judge `(step, mean reward)` curves. `error` is the standard error of a held-out mean."""
    train, held_out = ([point for point in curve if math.isfinite(point[1])] for curve in (train, held_out))
    if not train:
        return Verdict("not learning", "No reward was recorded.", "Run again with logging on.", {})
    steps = train[-1][0]
    start, middle, end = (
        level(train, steps * low, steps * high) for low, high in ((0, 1 / 6), (1 / 2, 2 / 3), (5 / 6, 1))
    )
    figures = {"train_reward_start": start.mean, "train_reward_end": end.mean}
    story = f"Training reward averaged {start.mean:.3f} over the first steps and {end.mean:.3f} over the last"
    rose, fell, peaked = end.above(start, 0), start.above(end, 0), middle.above(end, 0)
    still_rises = end.above(middle, 0) or end.mean - middle.mean > _LATE_GAIN * (end.mean - start.mean)
    lower = f"Start again with --learning_rate {learning_rate / 3:.3g}, or with more prompts in a step."
    outcome, advice = "", ""
    if len(held_out) > 1:
        first, last, (best_step, best) = held_out[0][1], held_out[-1][1], max(held_out, key=lambda point: point[1])
        figures |= {
            "eval_reward_start": first,
            "eval_reward_end": last,
            "eval_reward_best": best,
            "best_step": best_step,
        }
        story += f"; held-out reward went from {first:.3f} to {last:.3f}"
        noise = 2 * math.sqrt(2) * error
        if best - last > noise and rose and not peaked:
            outcome = f"overfitting since step {best_step}"
            advice = "Only the training reward rose after that. Add prompts, or use --early_stopping_patience 3."
        # A small gain on held-out prompts counts if training shows one too.
        rose, fell = last - first > noise or (last > first and rose), first - last > noise or (last <= first and fell)
        peaked = peaked and best - last > noise
        late = [reward for step, reward in held_out if step <= steps * 2 / 3][-1:] or [first]
        still_rises = still_rises or last - late[0] > _LATE_GAIN * (last - first)
    if outcome:
        pass
    elif fell or (peaked and not rose):
        outcome, advice = "diverged", lower
    elif not rose:
        outcome = "not learning"
        advice = (
            "That is no gain beyond noise. Read answers.jsonl to see that better answers get higher rewards. Then "
            f"train longer, raise --gradient_accumulation_steps, or try --learning_rate {learning_rate * 3:.3g}."
        )
    elif still_rises:
        outcome, advice = "still improving", "Train longer. Read answers.jsonl: a model can game its reward."
    else:
        outcome, advice = "converged", "More steps will gain little. Read answers.jsonl: a model can game its reward."
    return Verdict(outcome, f"{story}.", advice, figures)

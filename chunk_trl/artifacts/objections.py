"""What a run holds against publishing its model, and how that follows each of the run's folders.

The check proves a model whole, not good. Each objection is a clause in our own words, fit for an error and for a card.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from chunk_trl.criterion import REWARD, Criterion
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files

ONE_ANSWER = "held-out rows got the same answer"
"""How a task recipe's warning says it. Reports store these words, so they must not change."""
WORSE = "the model is worse than its base on held-out data"
_LEAST_GAIN = 0.02  # as a share of the base's figure; the verdict asks for as much


def objections(report: dict[str, Any]) -> list[str]:
    """Those that the report.json of any objective can show."""
    found, verdict = [], report.get("verdict")
    criterion = Criterion.read(report)
    before, after = report.get(f"{criterion.held_out}_before"), report.get(f"{criterion.held_out}_after")
    gain = 0.0
    if isinstance(before, int | float) and isinstance(after, int | float):
        gain = after - before if criterion.higher_is_better else before - after
        saved_earlier = report.get("saved_step") not in (None, report.get("steps"))
        if saved_earlier and gain > _LEAST_GAIN * abs(before):
            verdict = None  # it tells of steps that the saved model did not take
    if verdict == "not learning":
        found.append('the verdict of the run is "not learning"')
    if gain < 0:
        found.append(f"{WORSE} ({criterion.name} {before:.5g} before, {after:.5g} after)")
    if f"{criterion.held_out}_before" in report and before is None and after is not None:
        found.append("the model could not be compared with its base, as a resume changed the held-out data")
    if ONE_ANSWER in str(report.get("warnings")):
        found.append(f"all {ONE_ANSWER}")
    if verdict == "diverged":
        found.append("the run diverged")
    return found


def prefers_no_chosen_answer(report: dict[str, Any]) -> list[str]:
    metrics = report.get("metrics")
    if isinstance(metrics, dict) and metrics.get("reward_accuracy") == 0:
        return ["the model prefers the chosen answer in no held-out pair (reward accuracy 0)"]
    return []


def objections_to(folder: Path) -> list[str]:
    """For a run's output, one of its checkpoints, or a merge or a download of either."""
    if record := files.read_record(folder / files.OBJECTIONS):
        return list(record["objections"])
    if (folder / files.REPORT).is_file():  # An earlier release left only this.
        report = files.read_json(folder / files.REPORT)
        return objections(report) + prefers_no_chosen_answer(report)
    if not (folder / files.TRAINER_STATE).is_file():
        return []
    # A checkpoint of a run that was stopped, of a Python trainer, or of a release that wrote no objections into it.
    state, run = files.read_json(folder / files.TRAINER_STATE), folder.resolve().parent
    criterion = _criterion_of(folder, history := state.get("log_history", []))
    scores = [entry for entry in history if criterion.held_out in entry]
    if scores and scores[0]["step"] == 0 < scores[-1]["step"]:
        key = criterion.held_out
        if found := objections({f"{key}_before": scores[0][key], f"{key}_after": scores[-1][key]} | criterion.stored()):
            return found
    with suppress(InputError):  # its folder is not that of a recipe's finished run
        if folder.resolve().name.startswith("checkpoint-") and files.read_json(run / files.RUN_RECORD).get("finished"):
            report = files.read_json(run / files.REPORT)
            judged_step = report.get("saved_step") or report.get("steps")
            return for_checkpoint(objections_to(run), state.get("global_step"), judged_step)
    return []


def _criterion_of(checkpoint: Path, history: list[dict[str, Any]]) -> Criterion:
    if any(REWARD.held_out in entry for entry in history):  # TRL's own GRPO too, whose loss says nothing of the model
        return REWARD
    manifest = files.read_json(path) if (path := checkpoint / files.MANIFEST).is_file() else {}
    return Criterion.read(manifest.get("run", {}).get("settings", {}))


def for_checkpoint(found: Sequence[str], step: int | None, judged_step: int | None) -> list[str]:
    """Objections to the model of `judged_step`, as they stand against another step of its run."""
    if step == judged_step:
        return list(found)
    return [each if each.startswith("at step ") else f"at step {judged_step} of this run, {each}" for each in found]


def leave_objections(folder: Path, found: Sequence[str]) -> None:
    if found:
        files.write_json(folder / files.OBJECTIONS, {"format_version": files.FORMAT_VERSION, "objections": [*found]})
    else:
        (folder / files.OBJECTIONS).unlink(missing_ok=True)

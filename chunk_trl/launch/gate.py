"""Keeps a poor model back from the Hub, for the recipes and for `MergeAndPushCallback`."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from chunk_trl.artifacts.objections import WORSE, for_checkpoint, leave_objections, objections, objections_to
from chunk_trl.errors import RunError
from chunk_trl.objectives import Objective
from chunk_trl.trainers.checkpoints.files import list_checkpoints, step_of


class Gate(TrainerCallback):
    """Judges a run, and leaves its objections in the checkpoints, since any of them can be pushed by hand.

    A model that was worse than its base when it was `resumed` counts as that until it is compared with the base again.
    """

    def __init__(self, objective: Objective, resumed: Path | None) -> None:
        self._objective, self._criterion = objective, objective.criterion
        self._inherited = [each for each in objections_to(resumed) if WORSE in each] if resumed else []
        self._first_step = 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._first_step = state.global_step

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        scored = [entry["step"] for entry in state.log_history if self._criterion.held_out in entry]
        compared = 0 in scored and scored[-1] > self._first_step
        checkpoint = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        if args.should_save and not compared and checkpoint.is_dir():
            leave_objections(checkpoint, for_checkpoint(self._inherited, state.global_step, self._first_step))

    def judge(self, report: dict[str, Any], model: Path, output_dir: Path) -> None:
        """`model` is the folder that the model of this report is saved in."""
        criterion, step = self._criterion, report.get("saved_step") or report["steps"]
        found = objections(report, criterion.name, criterion.higher_is_better) + self._objective.objections(report)
        if report.get(f"{criterion.held_out}_before") is None:
            found += for_checkpoint(self._inherited, step, self._first_step)
        leave_objections(model, found)
        for checkpoint in list_checkpoints(output_dir):
            if self._first_step < step_of(checkpoint) <= report["steps"]:
                leave_objections(checkpoint, for_checkpoint(found, step_of(checkpoint), step))


def keep_back_if_poor(folder: Path, command: str) -> None:
    """`command` pushes the folder by hand."""
    if found := objections_to(folder):
        raise RunError(
            f"{', and '.join(found)}, so nothing was pushed. The model is in {folder}. To publish it all the same, "
            f"with that at the top of its card, run `{command}`."
        )

"""The gate to the Hub: it keeps a poor model back, in a recipe and, as `MergeAndPushCallback`, in any trainer."""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from chunk_trl import objectives
from chunk_trl.artifacts.check.check_model import MAX_NEW_TOKENS, Sampling
from chunk_trl.artifacts.merge.merge_adapter import parse_dtype
from chunk_trl.artifacts.objections import WORSE, for_checkpoint, leave_objections, objections, objections_to
from chunk_trl.artifacts.saving import mend_generation_config, require_base_survives, require_mergeable
from chunk_trl.criterion import LOSS
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.access import check_access, validate_id
from chunk_trl.hub.publish import PublishResult, publish, push_command
from chunk_trl.model_folder.files import forget_earlier_model
from chunk_trl.model_folder.source import loaded_base
from chunk_trl.models.adapted import active_config
from chunk_trl.models.carry_over import cache_restored, carry_over
from chunk_trl.planner.objective import objective_of
from chunk_trl.trainers.callbacks.engine_steps import samples_answers
from chunk_trl.trainers.checkpoints.digests import digest_rows
from chunk_trl.trainers.checkpoints.files import list_checkpoints, step_of
from chunk_trl.trainers.fingerprinting import Fingerprinter

_LEAST_STEPS_JUDGED = 12  # without held-out data, fewer cannot show that a run learns nothing


class Gate(TrainerCallback):
    """Judges a run, and leaves its objections in the checkpoints, since any of them can be pushed by hand.

    A model that was worse than its base when it was `resumed` counts as that until it is compared with the base again.
    """

    def __init__(self, args: TrainingArguments, resumed: Path | None) -> None:
        self._objective, self._criterion = objectives.of(args), objective_of(args).criterion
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
        found = objections(report) + self._objective.objections(report)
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


class MergeAndPushCallback(TrainerCallback):
    """Test the token before training; after it, save to `output_dir`, merge, check, and push if the check passes.

    A poor run is kept back, as a recipe's is. For that, the `eval_dataset` is scored before and after training.
    Leave the trainer's own `push_to_hub` off. `repo_id`, `private`, `revision` and `token` default to the training
    arguments' `hub_*` values; the rest are as in `publish`. Its result is kept in `result`.

    Example:
        >>> SFTTrainer(model, train_dataset=data, peft_config=config, callbacks=[MergeAndPushCallback("me/my-model")])
    """

    def __init__(
        self,
        repo_id: str | None = None,
        *,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
        dtype: str | None = None,
        prompts: Sequence[str] = (),
        system: str | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        old_exports: str | None = None,
        force: bool = False,
    ) -> None:
        self._repo_id, self._private, self._revision, self._token = repo_id, private, revision, token
        self._dtype, self._old_exports, self._force = parse_dtype(dtype), old_exports, force
        self._sampling = Sampling(prompts, system, max_new_tokens)
        self._fingerprinter = Fingerprinter(required=True)
        self.result: PublishResult | None = None

    def _destination(self, args: TrainingArguments) -> dict[str, Any]:
        return {
            "repo_id": validate_id(self._repo_id or args.hub_model_id),
            "token": self._token or args.hub_token,
            "private": args.hub_private_repo if self._private is None else self._private,
            "revision": self._revision or args.hub_revision,
            "old_exports": self._old_exports,
        }

    def _prepare(
        self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        if args.push_to_hub:
            raise InputError("With push_to_hub=True the trainer uploads unchecked at every save; set it to False.")
        if args.fsdp or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3:
            raise InputError("MergeAndPushCallback cannot save sharded weights; call save_model(), then publish().")
        if tokenizer is None:
            raise InputError("MergeAndPushCallback needs the tokenizer; give it to the trainer as processing_class.")
        if self._dtype and not hasattr(model, "peft_config"):
            raise InputError("MergeAndPushCallback's dtype is for merging an adapter, and there is none; leave it out.")
        require_mergeable(model)
        require_base_survives(model, Path(args.output_dir))
        mend_generation_config(model)
        if state.is_world_process_zero and self._fingerprinter.baseline is None:
            check_access(**self._destination(args))
            self._fingerprinter.probe_base(model, tokenizer, args, untrained=state.global_step == 0)
            commit = self._fingerprinter.baseline and self._fingerprinter.baseline.revision
            self._base = None if active_config(model) else loaded_base(model.name_or_path, commit)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # By on_train_begin a resumed run has loaded its checkpoint, and the base is gone.
        self._prepare(args, state, kwargs["model"], kwargs["processing_class"])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._prepare(args, state, kwargs["model"], kwargs["processing_class"])
        self._trainer = _calling_trainer(state)
        self._curves = _Curves(self._trainer)
        resumed = Path(args.output_dir, f"checkpoint-{state.global_step}") if state.global_step else None
        self._gate = Gate(args, resumed)
        self._gate.on_train_begin(args, state, control)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._curves.end_step()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._gate.on_save(args, state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        folder = Path(args.output_dir)
        if state.is_world_process_zero:
            self._save(kwargs["model"], folder)
        report = self._curves.finish()  # every process takes part in the scoring
        if not state.is_world_process_zero:
            return
        self._gate.judge(report, folder, folder)
        destination = self._destination(args)
        if not self._force:
            flags = {name: value for name, value in destination.items() if name != "token"}
            keep_back_if_poor(folder, push_command(folder, dtype=self._dtype, **flags))
        self.result = publish(folder, **destination, dtype=self._dtype, force=self._force, **vars(self._sampling))

    def _save(self, model: PreTrainedModel, folder: Path) -> None:
        forget_earlier_model(folder)
        with cache_restored(model):
            model.save_pretrained(folder)
        self._trainer.processing_class.save_pretrained(folder)
        if self._base:
            carry_over(model, self._base, folder)
        self._fingerprinter.record(self._trainer, folder)


def _calling_trainer(state: TrainerState) -> Trainer:
    """transformers hands a callback neither its trainer nor the held-out data, so the call stack is asked."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(owner for owner in owners if isinstance(owner, Trainer) and owner.state is state)


class _Curves:
    """Gathers from one `train()` of any trainer what a recipe's report would hold against the run."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, held_out = trainer, trainer.eval_dataset
        self._curve: list[tuple[int, float]] = []
        self._step_loss: Any = 0.0
        self._criterion = criterion = objective_of(trainer.args).criterion
        # The loss of a trainer such as TRL's RLOO is near 0 by design, and says nothing of the model.
        self._judges = criterion != LOSS or not samples_answers(trainer.args)
        part = f"{next(iter(held_out))}_" if isinstance(held_out, Mapping) else ""
        self._key = f"eval_{part}{criterion.name}"
        self._held_out = digest_rows(held_out)
        self._asked_on_start = trainer.args.eval_on_start
        if self._judges and held_out is not None and trainer.state.global_step == 0:
            trainer.args.eval_on_start = True
        # The log would not do: it has a loss only every `logging_steps`, and hides a NaN.
        self._training_step = getattr(trainer.training_step, "unwatched", trainer.training_step)

        def training_step(*args: Any, **kwargs: Any) -> Any:
            loss = self._training_step(*args, **kwargs)
            self._step_loss = self._step_loss + loss.detach().float()
            return loss

        training_step.unwatched = self._training_step  # type: ignore[attr-defined]
        trainer.training_step = training_step

    def end_step(self) -> None:
        if not self._curve:
            for entry in self._scores():
                entry.setdefault("held_out", self._held_out)  # by which a resume knows whether the score still compares
        self._curve.append((self._trainer.state.global_step, float(self._step_loss)))
        self._step_loss = 0.0

    def finish(self) -> dict[str, Any]:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        trainer.training_step, args.eval_on_start = self._training_step, self._asked_on_start
        report: dict[str, Any] = {"steps": state.global_step, **self._criterion.stored()}
        name, figure = self._criterion.name, self._criterion.held_out
        if not self._judges:
            return report
        logged = self._scores() if trainer.eval_dataset is not None else []
        comparable = (entry for entry in logged if entry.get("held_out", self._held_out) == self._held_out)
        held_out = [(entry["step"], entry[self._key]) for entry in comparable]
        if logged and logged[0]["step"] == 0:
            last = trainer.evaluate()
            before = held_out[0][1] if held_out and held_out[0][0] == 0 else None
            metrics = {"reward_accuracy": last.get("eval_reward_accuracy", last.get("eval_rewards/accuracies"))}
            report |= {f"{figure}_before": before, f"{figure}_after": last[self._key], "metrics": metrics}
            if args.load_best_model_at_end and state.best_model_checkpoint:
                report["saved_step"] = state.best_global_step
            else:
                held_out = [
                    *(point for point in held_out if point[0] < state.global_step),
                    (state.global_step, last[self._key]),
                ]
        if report.get(f"{figure}_before") is None:
            held_out = []
        watched = self._curve if self._criterion == LOSS else []
        first = watched[0][0] if watched else state.global_step + 1
        earlier = (entry for entry in state.log_history if entry.get(name) is not None and entry["step"] < first)
        train = [*((entry["step"], entry[name]) for entry in earlier), *watched]
        verdict = objectives.of(args).judge(train, held_out, args.learning_rate).outcome
        too_short = verdict == "not learning" and not held_out and len(train) < _LEAST_STEPS_JUDGED
        return report if too_short else report | {"verdict": verdict}

    def _scores(self) -> list[dict[str, Any]]:
        return [entry for entry in self._trainer.state.log_history if self._key in entry]

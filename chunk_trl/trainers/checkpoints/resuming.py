"""`Resuming`: a resume takes a whole checkpoint, and either is the run that was saved or says how it differs."""

import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import ADAPTER_CONFIG, TRAINER_STATE
from chunk_trl.model_folder.shards import weight_files
from chunk_trl.trainers.checkpoints.digests import digest_rows
from chunk_trl.trainers.checkpoints.files import (
    abandon_after,
    find_damage,
    find_edits,
    list_checkpoints,
    newest_whole,
    read_json,
    require_same_model,
    saved_run,
)
from chunk_trl.trainers.checkpoints.record import RunRecord, find_differences, record_run
from chunk_trl.trainers.checkpoints.restoring import (
    Groups,
    group_settings,
    load_projected_prefix,
    load_prompt_encoder,
    load_weights,
    reapply,
    require_prompt_encoder,
    require_same_weights,
    scheduled_peak,
)
from chunk_trl.trainers.distributed.deepspeed_config import fill_learning_rate
from chunk_trl.trainers.distributed.parallel import from_first_process
from chunk_trl.trainers.stock_hooks import StockHooks

_NEW_RUN = "start a new run with the checkpoint as its model"


class Resuming(StockHooks):
    """A resume that is refused has changed neither the model nor a file."""

    optimizer: Any
    _record: RunRecord | None = None
    _changed: frozenset[str] = frozenset()  # the arguments that differ from the checkpoint's
    _fresh_groups: Groups
    _has_same_files = False  # a recipe knows that an earlier release's checkpoint read the very files that it reads
    _needs_base_score = False  # a recipe judges its run by it
    _base_scores: Sequence[dict[str, Any]] = ()  # log entries

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(*args, **kwargs)
        if hasattr(self.optimizer, "param_groups"):  # DeepSpeed asks once before it has built its optimizer
            self._fresh_groups = group_settings(self.optimizer)
        return scheduler

    def _choose_checkpoint(self, asked: Any) -> Path | None:
        """What `resume_from_checkpoint` means. True is the newest one that is whole."""
        if not asked:
            return None
        folder = Path(self.args.output_dir)
        if asked is not True:
            if not Path(asked).is_dir():
                raise InputError(f"resume_from_checkpoint is {asked}, and there is no such folder.")
            if damage := from_first_process(self, partial(find_damage, Path(asked))):
                raise _damaged(Path(asked), damage)
            return Path(asked)
        checkpoint, skipped = from_first_process(self, partial(newest_whole, folder, find_damage))
        if checkpoint is None:
            raise InputError(" ".join([f"No valid checkpoint found in output directory ({folder}).", *skipped]))
        for note in skipped:
            self._note(note)
        return checkpoint

    def _begin_record(self, checkpoint: Path | None) -> None:
        """Record what this run is made of, and hold it against the checkpoint's."""
        stored = saved_run(checkpoint) if checkpoint else None
        then = RunRecord.read(stored) if stored else None
        if checkpoint:
            self._require_same_tensors(checkpoint)
            rate = then.settings["learning_rate"] if then else scheduled_peak(checkpoint)
            self._keep_derived_rate(rate)
        # A trainer that has trained no longer holds the weights that it started from.
        base = self._record.base if checkpoint and self._record else None
        now = from_first_process(self, partial(record_run, self, base))
        holds_base = self._record is None and not (checkpoint and _loaded_from(self.model, checkpoint.parent))
        if checkpoint and then:
            holds_base = holds_base and (then.base == now.base or then.base_form != now.base_form)
            if now.adapter is None and _loaded_from(self.model, checkpoint.parent):
                now = replace(now, base=then.base)
            self._compare(checkpoint, then, now)
            self._changed = frozenset(name for name, value in now.settings.items() if then.settings.get(name) != value)
            if now.adapter is None:  # the checkpoint's weights go on, whatever the model holds now
                now = replace(now, base=then.base, base_form=then.base_form)
        elif checkpoint:
            self._go_on_unrecorded(checkpoint, rate)
        self._record, self._base_scores = now, ()
        if checkpoint and holds_base:
            self._score_base_again(checkpoint, held_out_changed=bool(then and then.held_out != now.held_out))

    def _score_base_again(self, checkpoint: Path, *, held_out_changed: bool) -> None:
        """Now, since the checkpoint's weights are about to replace the base's. A sharding engine is not up yet."""
        if self.eval_dataset is None or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return
        log = read_json(checkpoint / TRAINER_STATE).get("log_history", [])
        was_scored = any(_is_score(entry) and entry["step"] == 0 for entry in log)
        if held_out_changed if was_scored else self._needs_base_score:
            known = len(self.state.log_history)
            self.evaluate()
            self._base_scores = self.state.log_history[known:]

    def _require_same_tensors(self, checkpoint: Path) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:  # these check what they load
            return
        if files := self._whole_model_files(checkpoint):
            require_same_weights(self.model, files)
        elif hasattr(self.model, "config") and (checkpoint / ADAPTER_CONFIG).is_file():
            require_same_model(checkpoint, self.model)
            require_prompt_encoder(self, checkpoint)
        if getattr(self.optimizer, "optimizer", None) is self._own_optimizer:
            self.optimizer = None  # that of an earlier `train()` has that run's rate

    def _keep_derived_rate(self, rate: float | None) -> None:
        if rate is not None and self.args.learning_rate_is_derived:
            self.args.use_derived_rate(rate)
            fill_learning_rate(self)

    def _compare(self, checkpoint: Path, then: RunRecord, now: RunRecord) -> None:
        if then.trainable != now.trainable:
            raise InputError(
                f"{checkpoint} was trained with other weights than this model's trainable ones. Resume with the same "
                f"model, adapter and frozen layers, or {_NEW_RUN}."
            )
        before, after = (run.settings["optim"] for run in (then, now))
        if before.removesuffix("_fused") != after.removesuffix("_fused"):
            raise InputError(
                f"{checkpoint} holds the state of optim={before}, which optim={after} cannot use. Resume with "
                f"optim={before}, or {_NEW_RUN}."
            )
        if self._has_same_files and (then.data, then.template) != (now.data, now.template):
            self._note(
                f"This release reads the data otherwise than {checkpoint.name} did, and goes on with its own rows."
            )
            now = replace(now, data=then.data, template=then.template)
        added = from_first_process(self, partial(self._only_added_rows, checkpoint, then, now))
        differences = list(dict.fromkeys(find_differences(then, now, only_added_rows=added)))
        unsound = [difference.text for difference in differences if difference.consequence is None]
        if unsound and not self.args.resume_anyway:
            raise InputError(
                f"{checkpoint} is of another run: {'; '.join(unsound)}. Undo that, or {_NEW_RUN}, or pass "
                "--resume_anyway (resume_anyway=True in Python) to go on regardless."
            )
        for difference in differences:
            consequence = difference.consequence or "The run goes on regardless, as resume_anyway is set"
            self._note(f"Compared with {checkpoint.name}, {difference.text}. {consequence}.")
        if edited := find_edits(checkpoint):
            self._note(f"In {checkpoint.name}, {', '.join(edited)} changed after the save. The weights did not.")

    def _only_added_rows(self, checkpoint: Path, then: RunRecord, now: RunRecord) -> bool:
        in_order = then.settings["train_sampling_strategy"] == "sequential"
        first_pass = (read_json(checkpoint / TRAINER_STATE).get("epoch") or 0) < 1
        grown = in_order and first_pass and 0 < (then.rows or 0) < (now.rows or 0)
        return grown and digest_rows(self.train_dataset, then.rows) == then.data

    def _go_on_unrecorded(self, checkpoint: Path, rate: float | None) -> None:
        self._note(
            f"{checkpoint.name} has no record of its run and no checksums, so a change to the data, the settings, the "
            "base model or its own weights would go unnoticed."
        )
        self._changed = frozenset({"weight_decay"})
        if rate != self.args.learning_rate and not self.args.learning_rate_is_derived:
            self._changed |= {"learning_rate"}
            self._note_new_value("learning_rate", "unknown" if rate is None else rate, checkpoint)

    def _after_resuming(self, checkpoint: Path) -> None:
        stored, state = saved_run(checkpoint), self.state
        before = stored["settings"] if stored else {"learning_rate": scheduled_peak(checkpoint)}
        if not stored:
            before["weight_decay"] = _largest_decay(self.optimizer.param_groups)
            if before["weight_decay"] != _largest_decay(self._fresh_groups):
                self._note_new_value("weight_decay", before["weight_decay"], checkpoint)
        elif self._record and stored["held_out"] != self._record.held_out:
            # Or a report would set the last score beside a first one of other rows, and the push would go by that.
            state.log_history = [entry for entry in state.log_history if not _is_score(entry)]
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.log_history[:0] = self._base_scores
        if stored and TRAINER_STATE not in find_edits(checkpoint):
            state.compute_steps(self.args, state.max_steps)  # `Trainer` would log, score and save as the checkpoint did
        if self.state.global_step < self.state.max_steps:
            reapply(self.optimizer, self.lr_scheduler, self._fresh_groups, self._changed)
            if "learning_rate" in self._changed:
                self._after_new_rate()
        else:  # what reports on the run reads the arguments
            for name in sorted(self._changed & {"learning_rate", "weight_decay"}):
                if before[name] not in (None, getattr(self.args, name)):
                    setattr(self.args, name, before[name])
                    self._note(f"No step is left, so {name} stays {before[name]}. Raise max_steps to train on.")
        if self.args.should_save and (
            left := abandon_after(checkpoint, self.state.global_step, Path(self.args.output_dir))
        ):
            names = ", ".join(path.name for path in reversed(left))
            self._note(f"The run goes back to {checkpoint.name}, so a later resume takes {names} only by path.")

    def _after_new_rate(self) -> None:
        """A resumed optimizer has taken another rate than the checkpoint's."""

    def _load_weights(self, checkpoint: Path) -> bool:
        if files := self._whole_model_files(checkpoint):
            load_weights(self.model, files)
        return bool(files) or load_projected_prefix(self, checkpoint)

    def _whole_model_files(self, checkpoint: Path) -> list[Path]:
        names = weight_files(checkpoint) if isinstance(self.model, PreTrainedModel) else []
        return [checkpoint / name for name in names]

    def _after_stock_loading(self, checkpoint: Path) -> None:
        load_prompt_encoder(self, checkpoint)

    @contextmanager
    def _loading_optimizer(self, checkpoint: Path) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError as error:
            raise _damaged(checkpoint, "its optimizer or scheduler file holds more than tensors and numbers") from error

    def _note_new_value(self, name: str, before: object, checkpoint: Path) -> None:
        change = f"{name} was {before} and is now {getattr(self.args, name)}"
        self._note(f"Compared with {checkpoint.name}, {change}. The run goes on with the new value.")

    def _note(self, text: str) -> None:
        if self.args.should_save:
            warnings.warn(text, stacklevel=1)


@contextmanager
def without_stock_comparison(checkpoint: Path | None) -> Iterator[None]:
    """`Trainer` warns that the intervals or the batch size are not the checkpoint's. Ours are compared and applied."""

    def is_other(record: logging.LogRecord) -> bool:
        return "do not match the ones in the `trainer_state.json`" not in record.getMessage()

    logger = logging.getLogger("transformers.trainer_utils")
    if checkpoint and saved_run(checkpoint):
        logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _is_score(log_entry: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") for key in log_entry)


def _largest_decay(groups: Groups) -> float:
    return max(group.get("weight_decay", 0.0) for group in groups)


def _loaded_from(model: Any, output_dir: Path) -> bool:
    """Whether the model is one of the run's own checkpoints, whose weights are not expected to be the base's."""
    name = getattr(model, "name_or_path", None)
    return bool(name) and Path(str(name)).resolve() in map(Path.resolve, list_checkpoints(output_dir))


def _damaged(checkpoint: Path, damage: str) -> InputError:
    return InputError(f"{checkpoint} is damaged or incomplete ({damage}); resume from an earlier checkpoint.")

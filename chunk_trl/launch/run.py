"""One run of a recipe, from the checks before anything loads to the push."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from transformers import PreTrainedTokenizerBase, PrinterCallback, Trainer, TrainerCallback
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from chunk_trl import objectives
from chunk_trl.artifacts.saving import require_mergeable
from chunk_trl.data import PreparedData
from chunk_trl.data.image_batches import image_files
from chunk_trl.data.replay_rows import read_replay_rows
from chunk_trl.errors import InputError, RunError
from chunk_trl.hub.access import check_access
from chunk_trl.hub.publish import publish, push_command
from chunk_trl.launch.adapter import adapter_config, adjust_loss, adjust_trainer
from chunk_trl.launch.device import claim_device, device_warnings, free_optimizer, limit_fragmentation, release_memory
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.gate import Gate, keep_back_if_poor
from chunk_trl.launch.output.folder import OutputFolder, Start
from chunk_trl.launch.rows import read_rows
from chunk_trl.launch.sizing import follow_checkpoint, follow_plan, settle
from chunk_trl.models.unasked import unused_packages_quiet
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.job import gib
from chunk_trl.planner.objective import objective_of
from chunk_trl.planner.plan import Plan
from chunk_trl.planner.trace import TraceError
from chunk_trl.reporting.failures import explain, resume_hint
from chunk_trl.reporting.meter import Meter
from chunk_trl.reporting.progress import Progress, banner, summary
from chunk_trl.reporting.report import SCORES, last_scores, write_report, write_scores
from chunk_trl.trainers.callbacks.held_out import HeldOutChecks
from chunk_trl.trainers.checkpoints.files import require_same_model, saved_settings
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.fingerprinting import Fingerprinter
from chunk_trl.trainers.replay.forgetting import measure_forgetting, take_probe
from chunk_trl.trainers.replay.samples import Samples

_PACKAGE = str(Path(__file__).parents[1])


class Run:
    """The part of a recipe that is the same in all of them. Building it checks all that needs no model or data.

    Args:
        flags: from `parse_flags`.
        trains: if false, `train` only scores the held-out data, and `save` writes only scores.json.

    Example:
        with Run(flags) as run:
            if not run.finished:
                trainer = ...
                run.train(trainer)
                run.save(trainer)
            run.push()
    """

    def __init__(self, flags: Flags, *, trains: bool = True) -> None:
        self.flags, self._trains = flags, trains
        self._objective, self._criterion = objectives.of(flags.training), objective_of(flags.training).criterion
        self.peft_config = adapter_config(flags)
        self._main = flags.training.should_save
        self._folder = OutputFolder(flags)
        self._start = self._folder.decide() if trains else Start()
        bar, every_log = not flags.given.get("disable_tqdm"), "logging_steps" in flags.given
        self._progress = Progress(self._criterion, bar, every_log)
        self._meter = Meter()
        self._gate = Gate(flags.training, self._start.checkpoint)
        self._warnings: list[str] = []
        self._began = False
        self._probe: Samples | None = None
        self._held_signals, self._quiet = ExitStack(), ExitStack()
        if not (flags.data.dataset_name or flags.mixture.datasets):
            raise InputError("--dataset_name is missing. Give a file, a folder or a Hub id.")
        if missing := set(flags.training.report_to) - set(get_available_reporting_integrations()):
            raise InputError(f"--report_to {missing.pop()} is unknown or not installed. Install it, or drop the flag.")
        if flags.hub:
            check_access(**vars(flags.hub))
        claim_device(flags.training)
        if self._start.checkpoint:
            follow_checkpoint(flags, self._start.checkpoint)
        for warning in device_warnings(flags.training, flags.dtype):
            self._warn(warning)
        for note in self._start.notes:
            self.say(note)
        if self.finished:
            self.say(f"{self._folder.path} already holds the result of this command, so nothing is trained again.")

    @property
    def finished(self) -> bool:
        """Whether an earlier start of the same command has already trained and saved the model."""
        return self._start.finished

    def say(self, text: str) -> None:
        """Print, from the main process only."""
        if self._main:
            print(text, flush=True)

    def read_data(
        self, prepare: Callable[..., PreparedData], tokenizer: PreTrainedTokenizerBase, **settings: Any
    ) -> PreparedData:
        """Read the data with `prepare`, such as `prepare_sft`, and print what became of it.

        An unset `--max_length` becomes that of the longest row that the model and the memory allow.
        """

        def plan(rows: Any) -> Choice:
            return settle(self.flags, rows, rows, None, None, self.peft_config)[0]

        checkpoint = self._start.checkpoint
        if (replayed := getattr(self.flags.training, "replay_dataset_name", None)) and not checkpoint:
            read_replay_rows(replayed, 0)  # so that a fault in it shows before the weights load
        data = read_rows(
            self.flags, prepare, tokenizer, settings, plan=plan if self._trains else None, checkpoint=checkpoint
        )
        self.say(data.inspection.summary())
        if self._main:
            self._folder.add_images(image_files(data.train, data.eval))
        return data

    def plan(self, train: Any, held_out: Any, *, auto_class: Any = None, config: Any = None) -> Plan | None:
        """Print and return the plan, whose choices `flags.training` takes. Call it before the weights are loaded.

        `train` and `held_out` are tokenized. `auto_class` is for a model that is not a causal one, and `config` for
        one that is built from scratch. A resume keeps its checkpoint's choices, and so has no plan; nor has a model
        that cannot be traced.
        """
        if self._start.checkpoint or not self._trains:
            return None
        try:
            choice, plan = settle(self.flags, train, held_out, auto_class, config, self.peft_config)
        except TraceError as error:
            self.say(f"\nplan       none, as this model cannot be traced ({error})")
            return None
        self.say(f"\n{plan.table()}")
        if not plan.fits and choice.has_room:
            raise InputError(
                f"{plan.problem}. Train for at least {plan.chunk_num} steps (--max_steps, more epochs or a smaller "
                f"batch){', or lower --chunk_num' * bool(choice.job.chunk_num)}."
            )
        if not plan.fits and plan.engine in ("single", "ddp"):
            raise RunError(f"{plan.verdict()}\nTo try all the same, claim more with --gpu_memory or --host_memory.")
        if not plan.fits:  # only an estimate, which knows nothing of offloading
            self._warn(f"By the plan's estimate {plan.problem}.")
        if plan.disk_bytes > (free := self._folder.free_bytes()):
            self._warn(
                f"The run may write {gib(plan.disk_bytes)}, and {self._folder.path} has {gib(free)} free. "
                "Free some space, or lower --save_total_limit."
            )
        follow_plan(self.flags, choice)
        return plan

    def train(self, trainer: Trainer) -> None:
        """Train or resume, with the banner, the progress bar, and the held-out score before, during and after."""
        trainer.remove_callback(DEFAULT_PROGRESS_CALLBACK)
        trainer.remove_callback(PrinterCallback)
        if not self._trains:
            self._score(trainer)
            return
        adjust_trainer(trainer, self.flags)
        datasets = [source.path for source in self.flags.mixture.datasets] or [self.flags.data.dataset_name]
        trainer.fingerprinter = Fingerprinter(
            required=True, revision=self.flags.model.model_revision, datasets=datasets
        )
        trainer._needs_base_score = True
        trainer.create_model_card = lambda *_, **__: None  # at each checkpoint, TRL's draft would replace the user's
        args, checkpoint = trainer.args, self._start.checkpoint
        limit_fragmentation(trainer.model, args.device)
        if self._main:
            self._folder.lock()
            self._folder.decide()  # another run may have filled the folder while this one was loading
        if checkpoint:
            require_same_model(checkpoint, trainer.model)
            is_older = "row_limit" not in saved_settings(checkpoint)  # than 0.3.0, which changed how rows are read
            trainer._has_same_files = is_older and self._folder.reads_same_files(checkpoint)
        if self.flags.hub:
            require_mergeable(trainer.model)

        held_out = trainer.eval_dataset
        args.eval_on_start = held_out is not None and checkpoint is None
        trainer.add_callback(_OnTrainBegin(lambda: self._begin(trainer)))
        if isinstance(held_out, Sized) and "eval_strategy" not in self.flags.given and args.eval_strategy == "no":
            trainer.add_callback(HeldOutChecks(held_out))
        trainer.add_callback(self._gate)
        trainer.add_callback(self._progress)
        self._meter.enclose(trainer.callback_handler.callbacks)
        self._held_signals.enter_context(trainer._until_saved())  # until the push: a recipe may save in several calls
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if trainer.state.global_step == 0:
            raise InputError(
                "the data gave not one batch, so there is nothing to train. "
                "Give more rows, lower the batch size, or drop --dataloader_drop_last."
            )
        free_optimizer(trainer)  # scoring and the fingerprint need the room
        scored = [entry["step"] for entry in trainer.state.log_history if self._criterion.held_out in entry]
        if held_out is not None and (trainer.state.global_step not in scored or args.load_best_model_at_end):
            trainer.evaluate()

    def save(
        self, trainer: Trainer, stop_token_ids: Sequence[int] = (), metrics: dict[str, float] | None = None
    ) -> dict[str, Any]:
        """Write the model, its fingerprint, the plot and report.json; print the verdict. `metrics` join the report."""
        if not self._trains:
            self._save_scores(trainer, last_scores(trainer) | (metrics or {}))
            return {}
        report, trainer.fingerprinter.stop_token_ids = {}, stop_token_ids
        forgetting = measure_forgetting(trainer, self._probe) if self._probe else None
        with self._folder.staging(self._main) as staging:
            trainer.save_model(str(staging))
            if self._main:
                trainer.state.save_to_json(str(staging / "trainer_state.json"))
                report = write_report(
                    staging, trainer, self._meter, metrics or {}, self._warnings, self._objective.judge, forgetting
                )
                self._gate.judge(report, staging, self._folder.path)
        if self._main:
            self.say(f"\n{summary(report, self._criterion)}")
            self.say(f"saved      {self._folder.path} (see report.json and training_loss.png)")
            for warning in report["warnings"][len(self._warnings) :]:
                self._warn(warning)
        trainer.end()
        return report

    def push(self) -> None:
        """With `--push_to_hub`: merge if needed, check by inference, and upload."""
        self._held_signals.close()
        hub, folder = self.flags.hub, self._folder.path
        if hub is None or not self._main:
            return
        command = push_command(
            folder, hub.repo_id, private=hub.private, revision=hub.revision, old_exports=hub.old_exports
        )
        keep_back_if_poor(folder, command)
        release_memory()  # the check loads the model in another process
        publish(folder, **vars(hub))
        self._folder.record(finished=True, pushed=True)

    def __enter__(self) -> Self:
        quantized = self.flags.model.load_in_4bit or self.flags.model.load_in_8bit
        self._quiet.enter_context(unused_packages_quiet(uses_bitsandbytes=quantized))
        self._show_elsewhere, warnings.showwarning = warnings.showwarning, self._show_warning
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        warnings.showwarning = self._show_elsewhere
        self._quiet.close()
        self._progress.close()
        self._folder.unlock()
        self._held_signals.__exit__(None if error is None else type(error), error, traceback)
        if (
            isinstance(error, KeyboardInterrupt | SystemExit)
            and self._began
            and (hint := resume_hint(self._folder.path))
        ):
            self.say(hint.strip())
        if error is not None and (plain := explain(error, self._folder.path, self._began)):
            raise plain from error

    def _score(self, trainer: Trainer) -> None:
        adjust_loss(trainer)
        if trainer.eval_dataset is not None and self.flags.given.get("do_eval") is not False:
            trainer.evaluate()
        elif not self.flags.training.do_predict:
            raise InputError("--do_train false leaves only scoring, and nothing is held out. Give --eval_dataset_name.")

    def _save_scores(self, trainer: Trainer, scores: dict[str, float]) -> None:
        if scores and self._main:
            write_scores(self._folder.path, scores)
            name = self._criterion.name
            self.say(f"held-out   {name} {scores.get(name, math.nan):.4f}\nsaved      {self._folder.path / SCORES}")
        trainer.end()

    def _begin(self, trainer: Trainer) -> None:
        self._began = True
        self._probe = take_probe(trainer, self._start.checkpoint)
        if splits_weights(trainer) and trainer.state.global_step == 0:
            trainer.fingerprinter.probe_base(trainer.model, trainer.processing_class, trainer.args)
        if self._main:
            self._folder.begin(self._start)
        self.say(f"\n{banner(trainer, str(self.flags.model.model_name_or_path))}\n")
        if 0 < trainer.state.max_steps <= trainer.state.global_step:
            self.say(f"{self._start.checkpoint} has had all its steps, so it is saved as it is.")

    def _show_warning(
        self, message: Warning | str, category: type[Warning], filename: str, *where: Any, **named: Any
    ) -> None:
        """Our trainers' warnings are meant for the user: no file and line, and a place in the report."""
        if category is UserWarning and filename.startswith(_PACKAGE):
            self._warn(str(message))
        else:
            self._show_elsewhere(message, category, filename, *where, **named)

    def _warn(self, text: str) -> None:
        self._warnings.append(text)
        if self._main:
            print(f"Warning: {text}", file=sys.stderr, flush=True)


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()

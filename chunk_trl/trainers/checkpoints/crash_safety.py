"""`CrashSafety`: checkpoints that appear whole, a save on SIGTERM and Ctrl-C, and a save that is known to work."""

import errno
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from transformers import PreTrainedModel, Trainer
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.trainer_utils import sort_checkpoints

from chunk_trl.artifacts.saving import mend_generation_config, require_base_survives
from chunk_trl.errors import InputError, RunError
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.trainers.checkpoints.files import STAGING, commit, discard, is_abandoned, list_checkpoints, sweep
from chunk_trl.trainers.checkpoints.restoring import save_prompt_encoder
from chunk_trl.trainers.checkpoints.resuming import Resuming, without_stock_comparison
from chunk_trl.trainers.distributed.parallel import splits_weights

_PLANNED = (
    *("activation_checkpointing", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "answers_at_once", "stream_teacher"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and tokenizers pass the system's words on in errors of their own; torch.save has only its own words.
_NO_ROOM_WORDS = (*map(os.strerror, _NO_ROOM), "file write failed", "unexpected pos", "iostream error")


class StopSignals:
    """Inside the block a signal is only noted. A second Ctrl-C gets through at once. Blocks can be nested."""

    def __init__(self) -> None:
        self._noted = self._depth = 0
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            self._noted, self._process = 0, os.getpid()
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            if self._noted and kind is None:
                self.stop()
            self._restore()

    def arrived(self, device: torch.device, processes: int) -> bool:
        """Whether any process has had a signal. All must ask at the same point, and get the same answer."""
        if processes > 1 and dist.is_initialized():
            noted = torch.tensor(self._noted, device=device)
            dist.all_reduce(noted, dist.ReduceOp.MAX)
            if not (agreed := int(noted)):
                return False
            self._noted = agreed
        return bool(self._noted)

    def stop(self) -> NoReturn:
        """Do what the signal would have done: call the program's own handler, and end."""
        handler = self._handlers.get(self._noted)
        self._restore()
        if callable(handler):
            handler(self._noted, None)
        raise KeyboardInterrupt if self._noted == signal.SIGINT else SystemExit(128 + self._noted)

    def _note(self, number: int, _: Any) -> None:
        if os.getpid() != self._process:  # a forked data loader must outlive the step too
            return
        # A launcher passes on the Ctrl-C that its processes have had from the terminal already.
        if number == self._noted == signal.SIGINT and "LOCAL_RANK" not in os.environ:
            raise KeyboardInterrupt
        if not self._noted:
            again = " Press Ctrl-C again to stop without saving." * (number == signal.SIGINT)
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(
                    2,
                    f"\n{signal.Signals(number).name}: saving as soon as possible, then stopping.{again}\n".encode(),
                )
        self._noted = int(number)

    def _restore(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def is_disk_full(error: BaseException | None) -> bool:
    if error is None:
        return False
    return any(words in str(error) for words in _NO_ROOM_WORDS) or is_disk_full(error.__cause__)


class CrashSafety(Resuming):
    """However a run ends, every `checkpoint-N` in its folder is whole."""

    _saved_step: int | None = None
    _save_follows = False

    @cached_property
    def _signals(self) -> StopSignals:
        return StopSignals()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._choose_checkpoint(resume_from_checkpoint)
        folder = Path(self.args.output_dir)
        # A whole model may be loaded from the checkpoint that it resumes, which then is no longer needed.
        base_is_spent = checkpoint and not active_config(self.model)
        require_base_survives(self.model, folder, [] if base_is_spent else list_checkpoints(folder))
        self._begin_record(checkpoint)
        self._prove_saving()
        self._saved_step = None
        with self._signals, without_stock_comparison(checkpoint):
            output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
            if not self._save_follows and self._signals.arrived(self.args.device, self.args.world_size):
                self._rescue()
        return output

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        mend_generation_config(self.model)
        with self._signals:
            super().save_model(*args, **kwargs)

    @contextmanager
    def _until_saved(self) -> Iterator[None]:
        """For a caller that trains and then saves: a signal after the last step waits for the block's end."""
        self._save_follows = True
        try:
            with self._signals:
                yield
        finally:
            self._save_follows = False

    def _prove_saving(self) -> None:
        mend_generation_config(self.model)
        if not self.args.should_save:
            return
        folder = Path(self.args.output_dir)
        try:
            rehearse_save(self, folder / STAGING / "rehearsal")
        except Exception as error:  # each library refuses in its own way
            problem = f"a trial save into {folder} failed: {' '.join(str(error).split())}"
            if not (self._save_follows or self.args.save_strategy != "no"):
                self._note(f"This model cannot be saved as it is, since {problem}")
            elif is_disk_full(error):
                raise RunError(f"the disk is full. Free some space for {folder}.") from error
            else:
                raise InputError(f"Nothing was trained, since the run could not be saved: {problem}") from error
        finally:
            shutil.rmtree(folder / STAGING, ignore_errors=True)

    def _rescue(self) -> None:
        """A signal came after the last step, and will end the program before it can save."""
        if self._saved_step != self.state.global_step:
            folder = Path(self.args.output_dir, f"model-{self.state.global_step}")
            self.save_model(str(folder), _internal_call=True)
            if self.args.should_save:
                print(f"Stopped after the last step. The model is saved in {folder}.", file=sys.stderr, flush=True)

    def _between_steps(self, checkpoint: Path, save: Callable[[], None]) -> None:
        if not self._signals.arrived(self.args.device, self.args.world_size):
            return
        step = self.state.global_step
        # A ruined checkpoint would be the one that a resume picks.
        healthy = all(math.isfinite(loss) for _, loss in self.loss_watch.curve[-1:])
        if self._saved_step != step and healthy:
            save()
        if self.args.should_save:
            saved = f"saved in {checkpoint}" if healthy else "not saved, as its loss is not finite"
            print(f"Stopped after step {step:,}, which is {saved}.", file=sys.stderr, flush=True)
        self._signals.stop()

    def _make_checkpoint(self, checkpoint: Path, write: Callable[[Path], None]) -> None:
        staged = checkpoint.parent / STAGING / checkpoint.name
        if self.args.local_process_index <= 0:
            sweep(checkpoint.parent)
        self.accelerator.wait_for_everyone()
        try:
            write(staged.parent)
            save_prompt_encoder(self, staged)
            self._name_best_checkpoint(checkpoint, staged)
            self.accelerator.wait_for_everyone()
            # Then the first process of each other machine, if its disk is not the same one.
            for writes in (self.args.process_index == 0, self.args.local_process_index <= 0):
                if writes and staged.is_dir():
                    commit(staged, checkpoint, self._settings_to_keep(), asdict(self._record) if self._record else {})
                self.accelerator.wait_for_everyone()
        except Exception as error:
            if is_disk_full(error):
                raise RunError(_no_room(checkpoint)) from error
            raise
        finally:
            if self.args.local_process_index <= 0:
                shutil.rmtree(staged.parent, ignore_errors=True)
        self._saved_step = self.state.global_step
        if self.args.should_save:
            self._rotate(checkpoint)

    def _name_best_checkpoint(self, checkpoint: Path, staged: Path) -> None:
        """The stock trainer has looked for the best one in the staging folder."""
        if not (step := self.state.best_global_step):
            return
        best = checkpoint.with_name(f"checkpoint-{step}")
        if best == checkpoint or best.is_dir():
            self.state.best_model_checkpoint = str(best)
            if self.args.should_save:
                self.state.save_to_json(str(staged / "trainer_state.json"))

    def _settings_to_keep(self) -> dict[str, Any]:
        dtype = str(getattr(self.model, "dtype", "")).removeprefix("torch.")
        limit = getattr(self.args, "row_limit", None)  # what an unset max_length came to, in a recipe
        planned = {name: getattr(self.args, name) for name in _PLANNED if hasattr(self.args, name)}
        return {"dtype": dtype, "row_limit": limit} | planned

    def _rotate(self, newest: Path) -> None:
        """As the stock trainer does, but a checkpoint loses its name before its first file."""
        if (limit := self.args.save_total_limit or 0) > 0:
            present = [Path(path) for path in sort_checkpoints(str(newest.parent), use_mtime=True)]
            spare = [path for path in present if path not in (newest, Path(self.state.best_model_checkpoint or ""))]
            spare.sort(key=is_abandoned, reverse=True)
            for path in spare[: max(0, len(present) - limit)]:
                discard(path)


def _no_room(target: Path) -> str:
    older = next((path for path in list_checkpoints(target.parent) if not is_abandoned(path)), None)
    then = f"and resume from {older}, which is intact" if older else "and start again"
    return f"the disk is full, so {target} was not saved. Free some space or lower save_total_limit, {then}."


def rehearse_save(trainer: Trainer, folder: Path) -> None:
    """Do into `folder` all that a save does, except writing the weights. Raises what the save would raise."""
    model = unwrapped(trainer.model)
    folder.mkdir(parents=True, exist_ok=True)
    parts = [active_config(trainer.model), trainer.processing_class]
    if isinstance(model, PreTrainedModel):
        parts += [model.generation_config] if model.can_generate() else []
        if model is trainer.model:
            parts.append(model.config)
            if not splits_weights(trainer):
                remove_tied_weights_from_state_dict(model.state_dict(), model)
    for part in parts:
        if part is not None:
            part.save_pretrained(folder)
    torch.save(trainer.args, folder / "training_args.bin")

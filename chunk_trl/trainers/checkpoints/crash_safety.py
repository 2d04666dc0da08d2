"""`CrashSafety`: atomic checkpoints, a save on SIGTERM and Ctrl-C, and a resume that checks what it loads."""

import errno
import math
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer_utils import get_last_checkpoint, sort_checkpoints

from chunk_trl.errors import InputError, RunError
from chunk_trl.trainers.checkpoints.files import STAGING, commit, discard, find_damage, sweep
from chunk_trl.trainers.checkpoints.prompt_encoder import load_prompt_encoder, save_prompt_encoder
from chunk_trl.trainers.checkpoints.stop_signals import StopSignals
from chunk_trl.trainers.checkpoints.weight_loading import load_weights, weight_files
from chunk_trl.trainers.stock_hooks import StockHooks

_PLANNED = (
    *("activation_checkpointing", "gradient_accumulation_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and tokenizers pass the system's words on in errors of their own; torch.save has only its own words.
_NO_ROOM_WORDS = (*map(os.strerror, _NO_ROOM), "file write failed", "unexpected pos")


def is_disk_full(error: BaseException | None) -> bool:
    if error is None:
        return False
    return any(words in str(error) for words in _NO_ROOM_WORDS) or is_disk_full(error.__cause__)


class CrashSafety(StockHooks):
    """However a run ends, every `checkpoint-N` in its folder is whole."""

    _signals: StopSignals | None = None
    _saved_step: int | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and Path(self.args.output_dir).is_dir():
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if isinstance(resume_from_checkpoint, str | Path) and (damage := find_damage(Path(resume_from_checkpoint))):
            raise _damaged(resume_from_checkpoint, damage)
        self._saved_step = None
        with StopSignals() as self._signals:
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _between_steps(self, checkpoint: Path, save: Callable[[], None]) -> None:
        if not (self._signals and self._signals.arrived(self.args.device, self.args.world_size)):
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
                    commit(staged, checkpoint, self._settings_to_keep())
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

    def _load_weights(self, checkpoint: Path) -> bool:
        if files := weight_files(checkpoint) if isinstance(self.model, PreTrainedModel) else []:
            load_weights(self.model, files)
        return bool(files)

    def _after_stock_loading(self, checkpoint: Path) -> None:
        load_prompt_encoder(self, checkpoint)

    @contextmanager
    def _loading_optimizer(self, checkpoint: Path) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError as error:
            raise _damaged(checkpoint, "its optimizer or scheduler file holds more than tensors and numbers") from error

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
        return {"dtype": dtype} | {name: getattr(self.args, name) for name in _PLANNED}

    def _rotate(self, newest: Path) -> None:
        """As the stock trainer does, but a checkpoint loses its name before its first file."""
        if (limit := self.args.save_total_limit or 0) > 0:
            present = [Path(path) for path in sort_checkpoints(str(newest.parent), use_mtime=True)]
            spare = [path for path in present if path not in (newest, Path(self.state.best_model_checkpoint or ""))]
            for path in spare[: max(0, len(present) - limit)]:
                discard(path)


def _damaged(checkpoint: object, damage: str) -> InputError:
    return InputError(f"{checkpoint} is damaged or incomplete ({damage}); resume from an earlier checkpoint.")


def _no_room(target: Path) -> str:
    older = get_last_checkpoint(str(target.parent)) if target.parent.is_dir() else None
    then = f"and resume from {older}, which is intact" if older else "and start again"
    return f"the disk is full, so {target} was not saved. Free some space or lower save_total_limit, {then}."

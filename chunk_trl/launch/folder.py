"""The output folder: who may write to it, where a run resumes, and how a finished model takes an older one's place."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.model_folder.files import run_files
from chunk_trl.trainers.checkpoints.files import discard, sweep
from chunk_trl.trainers.checkpoints.validation import find_flaw, find_weights_flaw, list_checkpoints, read_json

FORMAT_VERSION = 1
_RECORD, _LOCK, _STAGING = ".run.json", ".run.lock", ".saving"
_IDENTITY = ("model_name_or_path", "dataset_name", "datasets", "peft_type")
_NOT_TRAINING = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "hub_", "gpu_memory", "host_memory")


@dataclass(frozen=True)
class Start:
    """How a run starts: afresh, from a checkpoint, or not at all because the folder holds its result."""

    checkpoint: Path | None = None
    finished: bool = False
    notes: tuple[str, ...] = ()


class OutputFolder:
    """Changes nothing until `begin`, and keeps an older model until the new one is whole."""

    def __init__(self, flags: Flags) -> None:
        self.path = Path(flags.training.output_dir)
        self._flags = flags
        self._lock = FileLock(self.path / _LOCK, timeout=0)
        given = {name: value for name, value in flags.given.items() if not name.startswith(_NOT_TRAINING)}
        for name in ("model_name_or_path", "dataset_name", "eval_dataset_name"):
            if given.get(name) and os.path.exists(given[name]):
                given[name] = os.path.realpath(given[name])
        self._settings: dict[str, Any] = json.loads(json.dumps(given, default=str))

    def decide(self) -> Start:
        """Raise `InputError` if starting would lose something that the user did not ask to lose."""
        self._require_usable()
        resume, overwrite = self._flags.training.resume_from_checkpoint, self._flags.run.overwrite_output_dir
        resume = {"true": "auto", "auto": "auto", "false": None, "none": None}.get(str(resume).lower(), resume)
        record = read_json(self.path / _RECORD)
        push_is_due = not resume and self._flags.hub and not record.get("pushed")
        if (resume == "auto" or push_is_due) and not overwrite and self._holds_result(record):
            return Start(finished=True)
        if resume == "auto":
            return self._newest_checkpoint(record)
        if not resume:
            self._require_free()
            return Start()

        checkpoint = Path(resume).expanduser()
        if flaw := find_flaw(checkpoint) if checkpoint.is_dir() else "there is no such folder":
            raise InputError(
                f"--resume_from_checkpoint {resume}: {flaw}. Give a whole checkpoint-N folder, or `auto` for the "
                "newest one in --output_dir."
            )
        if not self._owns(checkpoint):
            self._require_free()
        return Start(checkpoint)

    def lock(self) -> None:
        """Keep out a second run, which would find the folder as empty as this one did."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"--output_dir {self.path} is in use by a running recipe. Name another folder.") from None
        except NotImplementedError:
            pass  # some network file systems have no locks

    def unlock(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            (self.path / _LOCK).unlink(missing_ok=True)

    def begin(self, start: Start) -> None:
        """Called once everything has loaded. An older run's checkpoints go now, or a resume could pick them."""
        if start.checkpoint is None or not self._owns(start.checkpoint):
            for checkpoint in list_checkpoints(self.path):
                discard(checkpoint)
        sweep(self.path)
        self.record(finished=False)

    @contextmanager
    def staging(self, main_process: bool) -> Iterator[Path]:
        """A folder to save into. If nothing goes wrong, its files then replace the older run's, report.json last."""
        staging = self.path / _STAGING
        try:
            yield staging
        except BaseException:
            if main_process:
                shutil.rmtree(staging, ignore_errors=True)
            raise
        if main_process:
            for stale in run_files(self.path):
                stale.unlink()
            for new in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == "report.json"):
                target = self.path / new.relative_to(staging)
                target.parent.mkdir(exist_ok=True)
                new.replace(target)
            shutil.rmtree(staging)
            self.record(finished=True)

    def record(self, finished: bool, pushed: bool = False) -> None:
        shutil.rmtree(self.path / _STAGING, ignore_errors=True)  # left by a run that was killed while saving
        record = {"format_version": FORMAT_VERSION, "flags": self._settings, "finished": finished, "pushed": pushed}
        draft = self.path / f"{_RECORD}.new"
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path / _RECORD)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest()).free

    def _newest_checkpoint(self, record: dict[str, Any]) -> Start:
        notes = []
        for checkpoint in list_checkpoints(self.path):
            if flaw := find_flaw(checkpoint):
                notes.append(f"{checkpoint} is skipped: {flaw}.")
                continue
            before = record.get("flags", self._settings)
            if changed := next((name for name in _IDENTITY if before.get(name) != self._settings.get(name)), None):
                raise InputError(
                    f"--output_dir {self.path} holds another run: its {changed} was {before.get(changed)}. Name "
                    f"another folder, or pass --resume_from_checkpoint {checkpoint} if it is the same run."
                )
            return Start(checkpoint, notes=tuple(notes))
        # An unfinished run of ours leaves only TRL's draft card and broken checkpoints, and those may go.
        same_run = record.get("flags") == self._settings and not self._flags.training.save_only_model
        ours = same_run or all(map(self._is_remnant, self._contents()))
        # So may a model that this run was killed while moving into place, which its report.json would have followed.
        half_moved = same_run and not record.get("finished") and (self.path / _STAGING / "report.json").is_file()
        if not ours or (find_weights_flaw(self.path) is None and not half_moved):
            self._require_free("It has no whole checkpoint to resume from. ")
        return Start(notes=(*notes, f"{self.path} has no checkpoint to resume from, so the run starts afresh."))

    def _is_remnant(self, path: Path) -> bool:
        if path.is_dir():
            return "global_step" not in read_json(path / "trainer_state.json")
        return path.name == "README.md" and (self.path / _RECORD).exists()

    def _holds_result(self, record: dict[str, Any]) -> bool:
        same = record.get("finished") and record.get("flags") == self._settings
        return bool(same) and (self.path / "report.json").is_file() and find_weights_flaw(self.path) is None

    def _owns(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.path.resolve()

    def _contents(self) -> list[Path]:
        return [*list_checkpoints(self.path), *run_files(self.path)]

    def _require_free(self, also: str = "") -> None:
        contents = [path.name for path in self._contents()]
        if contents and not self._flags.run.overwrite_output_dir:
            resume = "" if also else "pass --resume_from_checkpoint auto to continue it, or "
            raise InputError(
                f"--output_dir {self.path} already holds a run, or files that a run would replace "
                f"({', '.join(contents[:3])}{', ...' * (len(contents) > 3)}). {also}Name another folder, or "
                f"{resume}pass --overwrite_output_dir to replace it."
            )

    def _nearest(self) -> Path:
        return next(path for path in (self.path, *self.path.resolve().parents) if os.path.exists(path))

    def _require_usable(self) -> None:
        nearest = self._nearest()
        if not nearest.is_dir():
            raise InputError(f"--output_dir {self.path} cannot be a folder, since {nearest} is a file.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--output_dir {self.path} cannot be written: no permission on {nearest}.")
        model = Path(str(self._flags.model.model_name_or_path)).expanduser().resolve()
        if model.is_dir() and model in (self.path.resolve(), *map(Path.resolve, list_checkpoints(self.path))):
            raise InputError(
                f"--output_dir {self.path} holds the model that this run starts from. Name another folder."
            )

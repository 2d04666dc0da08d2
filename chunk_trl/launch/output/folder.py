"""The output folder: who may write to it, where a run resumes, and how a finished model takes an older one's place."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.output.inputs import (
    BASE,
    DATA,
    IMAGES,
    Input,
    checksums_of,
    find_inputs,
    images_as_input,
    require_inputs_survive,
)
from chunk_trl.model_folder.files import CARD, LICENCES, MODEL, REPORT, RUN_RECORD, run_files
from chunk_trl.trainers.checkpoints.files import (
    discard,
    find_flaw,
    find_weights_flaw,
    list_checkpoints,
    newest_whole,
    read_json,
    sweep,
)

FORMAT_VERSION = 1
_LOCK, _STAGING = ".run.lock", ".saving"
_IDENTITY = {"model_name_or_path": MODEL, "dataset_name": DATA, "datasets": None, "peft_type": None}
_NOT_TRAINING = ("output_dir", "overwrite_output_dir", "resume_", "hub_", "gpu_memory", "host_memory")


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
        self._inputs = find_inputs(flags)
        # Which images the rows name is known only once they are read, so until then the last run's list stands in.
        self._images: list[str] = read_json(self.path / RUN_RECORD).get("images", [])
        self._inputs += images_as_input(self._images)
        self._anyway = getattr(flags.training, "resume_anyway", False)
        self._trained_on: dict[str, str] | None = None
        self._replaces_card = False

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return checksums_of(self._inputs)

    def decide(self) -> Start:
        """Raise `InputError` if starting would lose something that the user did not ask to lose."""
        self._require_usable()
        resume, overwrite = self._flags.training.resume_from_checkpoint, self._flags.run.overwrite_output_dir
        resume = {"true": "auto", "auto": "auto", "false": None, "none": None}.get(str(resume).lower(), resume)
        record = read_json(self.path / RUN_RECORD)
        push_is_due = not resume and self._flags.hub and not record.get("pushed")
        if self._flags.training.should_save:
            self._trained_on = self._checksums  # as they are before anything reads them
        changed = ""
        if (resume == "auto" or push_is_due) and not overwrite and self._holds_result(record):
            if not (inputs := self._changed_inputs(record)):
                self._trained_on = record.get("inputs")
                return Start(finished=True, notes=self._not_compared(record))
            changed = f"Since that run, {_listed(inputs)} changed. "
        if resume == "auto":
            return self._newest_checkpoint(record, changed)
        if not resume:
            self._require_free(changed)
            return Start()

        checkpoint = Path(resume).expanduser()
        if flaw := find_flaw(checkpoint) if checkpoint.is_dir() else "there is no such folder":
            raise InputError(
                f"--resume_from_checkpoint {resume}: {flaw}. Give a whole checkpoint-N folder, or `auto` for the "
                "newest one in --output_dir."
            )
        if not self._owns(checkpoint):
            self._require_free()
        return Start(checkpoint, notes=self._compare_inputs(checkpoint))

    def add_images(self, files: list[str]) -> None:
        """The images that this run's rows name, once they have been read."""
        if files != self._images:
            self._inputs = [each for each in self._inputs if each.role != IMAGES] + images_as_input(files)
            self._images = files
            self._checksums.pop(IMAGES, None)
            self._checksums.update(checksums_of(images_as_input(files)))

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
            self._replaces_card = self._flags.run.overwrite_output_dir and (self.path / CARD).exists()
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
            # A card that is there by now is the user's, unless it is of a run that they asked to replace.
            spared = (*LICENCES, *([] if self._replaces_card else [CARD]))
            for stale in run_files(self.path):
                if stale.name != CARD or self._replaces_card:
                    stale.unlink()
            for new in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == REPORT):
                target = self.path / new.relative_to(staging)
                target.parent.mkdir(exist_ok=True)
                if not (target.name in spared and target.exists()):  # one that is still there is the user's
                    new.replace(target)
            shutil.rmtree(staging)
            self.record(finished=True)

    def record(self, finished: bool, pushed: bool = False) -> None:
        shutil.rmtree(self.path / _STAGING, ignore_errors=True)  # left by a run that was killed while saving
        record = {"format_version": FORMAT_VERSION, "flags": self._settings, "finished": finished, "pushed": pushed}
        record |= {"inputs": self._trained_on} | ({"images": self._images} if self._images else {})
        draft = self.path / f"{RUN_RECORD}.new"
        draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path / RUN_RECORD)

    def reads_same_files(self, checkpoint: Path) -> bool:
        """Whether the checkpoint's run had the same data flags, and no input is known to have changed since."""
        record = read_json(checkpoint.parent / RUN_RECORD)
        names = [each.name for group in (self._flags.data, self._flags.mixture) for each in fields(group)]
        # A row that an earlier release trained in part is now refused, with the advice to skip it.
        names = [*(name for name in names if name != "skip_bad_rows"), "chat_template_path"]
        same_flags = all(record.get("flags", {}).get(name) == self._settings.get(name) for name in names)
        return same_flags and bool(record.get("inputs")) and not self._changed_inputs(record)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest()).free

    def _newest_checkpoint(self, record: dict[str, Any], changed: str) -> Start:
        checkpoint, notes = newest_whole(self.path)
        if checkpoint:
            self._require_same_names(record, checkpoint)
            return Start(checkpoint, notes=(*notes, *self._compare_inputs(checkpoint)))
        # An unfinished run of ours leaves only broken checkpoints, which may go, and before 0.3.0 TRL's draft card.
        same_run = record.get("flags") == self._settings and not self._flags.training.save_only_model
        ours = same_run or all(map(self._is_remnant, self._contents()))
        # So may a model that this run was killed while moving into place, which its report.json would have followed.
        half_moved = same_run and not record.get("finished") and (self.path / _STAGING / REPORT).is_file()
        if not ours or (find_weights_flaw(self.path) is None and not half_moved):
            self._require_free(f"{changed}It has no whole checkpoint to resume from. ")
        return Start(notes=(*notes, f"{self.path} has no checkpoint to resume from, so the run starts afresh."))

    def _require_same_names(self, record: dict[str, Any], checkpoint: Path) -> None:
        """Under another name, the same content is still the same input."""
        before, checksums = record.get("flags", self._settings), record.get("inputs") or {}
        for name, role in _IDENTITY.items():
            if before.get(name) == self._settings.get(name) or self._anyway:
                continue
            if not (role and role in checksums and checksums[role] == self._checksums.get(role)):
                raise InputError(
                    f"--output_dir {self.path} holds another run: its {name} was {before.get(name)}. Name another "
                    f"folder, or pass --resume_from_checkpoint {checkpoint} if it is the same run."
                )

    def _compare_inputs(self, checkpoint: Path) -> tuple[str, ...]:
        """The trainer compares the rows and the weights that it is given. A stream's, it can read only in part."""
        record, flags = read_json(checkpoint.parent / RUN_RECORD), self._flags
        same_model = record.get("flags", {}).get("model_name_or_path") == self._settings.get("model_name_or_path")
        streams = flags.data.dataset_streaming or flags.mixture.streaming
        changed = self._changed_inputs(record)
        unsound = [
            each for each in changed if (same_model and each.role in (MODEL, BASE)) or (streams and DATA in each.role)
        ]
        if unsound and not self._anyway:
            raise InputError(
                f"{checkpoint} is of another run: {_listed(unsound)} changed since it began. Undo that, or start a new "
                "run with the checkpoint as its model, or pass --resume_anyway to go on regardless."
            )
        return (f"Since the run began, {_listed(changed)} changed.",) if changed else ()

    def _changed_inputs(self, record: dict[str, Any]) -> list[Input]:
        before = record.get("inputs") or {}
        known = [each for each in self._inputs if each.role in before]
        return [each for each in known if self._checksums.get(each.role, before[each.role]) != before[each.role]]

    def _not_compared(self, record: dict[str, Any]) -> tuple[str, ...]:
        before = record.get("inputs") or {}
        unknown = [each for each in self._inputs if not (each.role in before and each.role in self._checksums)]
        names = dict.fromkeys(each.name for each in unknown if each.files or each.may_change)
        return (f"Whether {' or '.join(names)} has changed since the run is not known.",) if names else ()

    def _is_remnant(self, path: Path) -> bool:
        if path.is_dir():
            return "global_step" not in read_json(path / "trainer_state.json")
        return path.name == CARD and (self.path / RUN_RECORD).exists()

    def _holds_result(self, record: dict[str, Any]) -> bool:
        same = record.get("finished") and record.get("flags") == self._settings
        return bool(same) and (self.path / REPORT).is_file() and find_weights_flaw(self.path) is None

    def _owns(self, checkpoint: Path) -> bool:
        return self.path.resolve() in (checkpoint.parent.resolve(), checkpoint.resolve().parent)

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
        require_inputs_survive(self._inputs, self.path)


def _listed(inputs: list[Input]) -> str:
    return " and ".join(f"{each.role} ({each.name})" for each in inputs)

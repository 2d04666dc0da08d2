"""Which errors of a run are the user's or the machine's, and so get a message. The rest are bugs, with a traceback."""

import traceback
from pathlib import Path

import torch

from chunk_trl.errors import InputError, RunError
from chunk_trl.trainers.checkpoints.crash_safety import is_disk_full
from chunk_trl.trainers.checkpoints.files import newest_whole

# These refuse settings that do not fit the model, or each other, with a plain ValueError or ImportError.
_LIBRARIES = {"trl", "transformers", "peft", "accelerate", "datasets", "bitsandbytes", "deepspeed", "torch"}


def explain(error: BaseException, folder: Path, began: bool) -> InputError | RunError | None:
    """The message that takes the place of `error`, if any. `began` is whether the first step had been reached."""
    if isinstance(error, InputError | RunError) or not isinstance(error, Exception):
        return None
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return RunError(
            "out of memory. Lower --per_device_train_batch_size (and raise --gradient_accumulation_steps to match) "
            "or --max_length, or set --activation_checkpointing true. If other programs hold some of the memory, "
            "start a new run with --gpu_memory or --host_memory set to what is left; `chunk-trl plan` shows what "
            f"fits.{resume_hint(folder)}"
        )
    if is_disk_full(error):
        return RunError(f"the disk is full. Free some space for {folder}.{resume_hint(folder)}")
    if not began and is_refusal(error):
        return InputError(f"the run cannot start: {' '.join(str(error).split())}")
    return None


def is_refusal(error: BaseException | None) -> bool:
    """Whether another library raised `error` itself, as its way of refusing a setting.

    Told by where it was raised: the recipe builds the trainer, and those calls run back into our code as well.
    """
    if not isinstance(error, ValueError | ImportError):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [module.partition(".")[0] for module in modules if not module.startswith("importlib")]
    return bool(modules) and modules[-1] in _LIBRARIES


def resume_hint(folder: Path) -> str:
    whole, _ = newest_whole(folder)
    return f" Add --resume_from_checkpoint auto to continue from {whole}." if whole else ""

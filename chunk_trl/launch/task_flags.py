"""The flags of a task recipe: those of every recipe, with a published task's data set and a safe precision."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.parser import Given
from chunk_trl.launch.source import Source
from chunk_trl.models.precision import card_has_bf16
from chunk_trl.tasks.task import Task

# Pretrained in bf16, with activations beyond fp16's 65,504.
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "t5gemma")


def parse_task_flags(config_class: type, task: type[Task], argv: Given, prog: str) -> Flags:
    flags = _parse(config_class, task, argv, prog)
    if flags.training.fp16 or flags.training.fp16_full_eval or flags.model.dtype == "float16":
        config = Source(flags).config()
        if config.model_type in _OVERFLOW_IN_FP16:
            bf16 = flags.training.device.type == "cuda" and card_has_bf16()
            warnings.warn(
                f"{config.model_type} overflows in fp16, so it runs in {'bf16' if bf16 else 'fp32'}.", stacklevel=1
            )
            dtype = "bfloat16" if bf16 and flags.training.chunk_tuning else "float32"
            safe = {"fp16": False, "fp16_full_eval": False, "bf16": bf16, "dtype": dtype}
            flags = _parse(config_class, task, _with(argv, safe), prog)
    return flags


def _with(argv: Given, changes: dict[str, object]) -> Given:
    if isinstance(argv, Mapping):
        return {**argv, **changes}
    return [*argv, *(f"--{name}={value}" for name, value in changes.items())]


def _parse(config_class: type, task: type[Task], argv: Given, prog: str) -> Flags:
    flags = parse_flags(config_class, argv, prog=prog, extra=task.arguments)
    unused = ("datasets", "streaming", "dataset_streaming", "role_map", "dataset_format", "batch_eval_metrics")
    if name := next((name for name in unused if flags.given.get(name)), None):
        raise InputError(f"--{name} does not apply to {prog}. Remove it.")
    flags.training.trust_remote_code = flags.extra.trust_remote_code  # where TRL's configs have it
    dataset = flags.data.dataset_name
    if hub := task.published(flags.extra):
        dataset = dataset or hub[0]
    if not flags.trains:
        # With nothing to train on, held-out rows or rows to predict are data enough.
        dataset = dataset or flags.data.eval_dataset_name or flags.extra.predict_dataset_name
    if not dataset:
        raise InputError("--dataset_name is missing. Give a file, a folder or a Hub id.")
    return replace(flags, data=replace(flags.data, dataset_name=dataset))

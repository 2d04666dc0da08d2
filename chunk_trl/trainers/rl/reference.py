"""A frozen model that stays in its files: GRPO's reference, or a teacher."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments

from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.streaming.stream import stream_weights
from chunk_trl.chunking.streaming.units import CPU
from chunk_trl.errors import InputError, RunError
from chunk_trl.model_folder.source import loaded_base
from chunk_trl.model_folder.working_copies import loading_to_disk


def in_files(load: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
    """`load` gives a model on the CPU. Any weights that it must convert go to nameless files in `output_dir`."""
    folder = Path(str(args.output_dir))
    with torch.random.fork_rng(devices=[]), loading_to_disk(folder) as limit:
        model = load()
    limit.attach(model.requires_grad_(False).eval(), read_only=True)
    _refuse_changed_files(model)
    if args.device.type == "cuda":
        stream_weights(model, CPU, args.device, folder, OffloadSettings(pin_memory=False))
    return model.to(args.device)


def _refuse_changed_files(model: PreTrainedModel) -> None:
    """Its weights change with a file that is written over. One that is deleted or replaced stays as it was mapped."""
    loaded = {path: path.stat() for path in Path(model.name_or_path).glob("*.safetensors")}

    def check(*_: Any) -> None:
        for path, then in loaded.items():
            now = path.stat() if path.exists() else then
            if os.path.samestat(now, then) and (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size):
                raise RunError(f"{path} was written over, and this run reads from it. Restore it, and resume.")

    model.base_model.register_forward_pre_hook(check)


def streamed_base(model: Any, args: TrainingArguments) -> PreTrainedModel:
    """The weights that `model` was loaded with."""
    options = getattr(args, "model_init_kwargs", None) or {}
    base = loaded_base(model.name_or_path, options.get("revision") or getattr(model, "loaded_revision", None))
    if base is None:
        raise InputError(
            "With a beta, the reference is read from the files of the model, and this one was not loaded from any. "
            "Save it and load it again, train an adapter, or set beta to 0."
        )

    def load() -> PreTrainedModel:
        reference, report = type(model).from_pretrained(
            base.folder,
            config=type(model.config).from_dict(model.config.to_dict()),
            dtype=model.dtype,
            attn_implementation=model.config._attn_implementation,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        if report["mismatched_keys"]:
            raise InputError(
                f"With a beta, the reference is read from {base.name}, which has other shapes than the model, as after "
                "adding tokens. Add them in a run of `chunk-trl sft` first, or set beta to 0."
            )
        return reference

    return in_files(load, args)

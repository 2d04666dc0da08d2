"""Runs commands as far as their plan in a process whose torch claims to have a card. Nothing computes on it."""

import contextlib
import io
import os
import traceback
from importlib import import_module
from types import SimpleNamespace

import torch

from chunk_trl import cli
from chunk_trl.launch.run import Run

# Compute capability -> a card that has it, its memory in MiB and its multiprocessors.
CARDS = {
    "7.5": ("Tesla T4", 15_095, 40),
    "8.9": ("NVIDIA GeForce RTX 4090", 24_080, 128),
    "9.0": ("NVIDIA H100 80GB HBM3", 81_090, 132),
    "10.0": ("NVIDIA B200", 182_630, 148),
}
TAKEN = 2**29  # by a desktop


def fake_card(capability):
    """There is no way back, since libraries remember what they were told."""
    for library in ("bitsandbytes", "deepspeed"):  # told of a card as they are imported, they would load CUDA itself
        import_module(library)
    name, mebibytes, processors = CARDS[capability]
    major, minor = map(int, capability.split("."))
    total = mebibytes * 2**20
    card = SimpleNamespace(name=name, major=major, minor=minor, total_memory=total, multi_processor_count=processors)
    answers = {
        torch.cuda: dict(
            is_available=True,
            device_count=1,
            current_device=0,
            set_device=None,
            get_device_name=name,
            get_device_properties=card,
            get_device_capability=(major, minor),
            mem_get_info=(total - TAKEN, total),
            is_current_stream_capturing=False,
        ),
        torch.accelerator: dict(
            is_available=True,
            current_accelerator=torch.device("cuda"),
            current_stream=SimpleNamespace(is_capturing=lambda: False),
        ),
    }
    for module, values in answers.items():
        for function, value in values.items():
            setattr(module, function, lambda *_, value=value, **__: value)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: major >= 8 or including_emulation
    torch.version.cuda = "13.0"
    os.environ.pop("ACCELERATE_USE_CPU", None)


class _Planned(BaseException):
    pass


def rehearse(capability, commands):
    """For each command: its exit status or traceback, what it printed, and the arguments that its trainer would get."""
    fake_card(capability)
    plan, outcomes = Run.plan, {}

    def plan_and_stop(run, *args, **kwargs):
        plan(run, *args, **kwargs)
        raise _Planned(run.flags.training)

    Run.plan = plan_and_stop
    for name, argv in commands.items():
        outcome = outcomes[name] = SimpleNamespace(status=0, training=None)
        with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(err := io.StringIO()):
            try:
                outcome.status = cli.main(argv)
            except _Planned as stop:
                outcome.training = stop.args[0].to_dict()
            except Exception:
                outcome.status = traceback.format_exc()
        outcome.out, outcome.err = out.getvalue(), err.getvalue()
    return outcomes

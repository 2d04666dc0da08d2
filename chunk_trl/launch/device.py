"""Which device and threads a run gets, and what the user should know about the hardware it leaves idle."""

import ctypes
import gc
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import Trainer, TrainingArguments, enable_full_determinism

from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.model_folder.mapped_pages import LARGE_BYTES
from chunk_trl.models.precision import cpu_has_bf16
from chunk_trl.planner.host import cgroup_limits, host_memory

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_M_MMAP_THRESHOLD = -3
_LARGE_SHARE = 1 / 12  # of RAM, for the weights: from about here on, `auto` fills the memory


def find_device(given: Mapping[str, Any]) -> str:
    """The type of device to train on: "cpu", "cuda", "mps", ..."""
    if given.get("use_cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return "cpu"
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator.type if accelerator else "cpu"


def claim_device(args: TrainingArguments) -> None:
    """Set the process up before anything computes: one GPU, its threads, and deterministic kernels if asked."""
    if args.n_gpu > 1:
        # Trainer would wrap the model in nn.DataParallel, which TRL refuses. It has no public switch for that.
        args._n_gpu = 1
    _set_threads(alone_on_cpu=args.device.type == "cpu" and args.world_size == 1)
    if args.full_determinism:
        # Trainer does this too, but cuBLAS reads its setting at the first product, which may come before that.
        enable_full_determinism(args.seed)


def _set_threads(alone_on_cpu: bool) -> None:
    """torch counts the host's cores, whatever a container's quota. A count that the user set stands."""
    if alone_on_cpu and _accelerate_chose_one_thread():
        cores = psutil.cpu_count(logical=False) or 1
        cores = min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
        torch.set_num_threads(int(min(cores, _cpu_quota())))
    elif not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        share = max(1, _cpu_quota() / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        if share < torch.get_num_threads():
            torch.set_num_threads(int(share))


def _cpu_quota() -> float:
    """The whole cores' worth of time that this process's cgroup and those above it allow, or infinity."""
    limits = cgroup_limits(["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((max(1, quota // period) for quota, period in limits if quota > 0), default=math.inf)


def _accelerate_chose_one_thread() -> bool:
    """`accelerate launch` sets OMP_NUM_THREADS=1 unless told otherwise, even when the CPU does all the work."""
    if "ACCELERATE_USE_CPU" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline()).replace("-", "_")
        asked = "num_cpu_threads_per_process" in command or "OMP_NUM_THREADS" in launcher.environ()
    except psutil.Error:
        return False
    return "accelerate" in command and not asked


def release_memory() -> None:
    """Give the card back what nothing refers to any more. A trainer is full of reference cycles."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def free_optimizer(trainer: Trainer) -> None:
    """Drop the moments and the last chunk's master copy. Nothing may train afterwards."""
    if trainer.is_deepspeed_enabled:
        return  # its engine saves the model through the optimizer
    trainer.model.zero_grad(set_to_none=True)
    trainer.optimizer.state.clear()
    for group in trainer.optimizer.param_groups:
        group["params"] = []
    release_memory()


def limit_fragmentation(model: torch.nn.Module, device: torch.device) -> None:
    """Make glibc give freed activations back to the system, if memory is short. Its heap would grow by gigabytes.

    It is the same as MALLOC_MMAP_THRESHOLD_=1048576, and costs page faults, so a small model is spared it.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        return
    size = sum(weight.numel() * weight.itemsize for weight in model.parameters())
    if size > _LARGE_SHARE * host_memory() or (size > LARGE_BYTES and stream_of(model)):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).malloc_trim(0)  # what planning has left in the heap


def device_warnings(args: TrainingArguments, dtype: str | None) -> list[str]:
    """One sentence or two for each way in which this run is slower than the machine allows."""
    if args.device.type == "cuda":
        visible, used = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        hint = f"To use them all, start the recipe with torchrun --nproc_per_node {visible}."
        return [f"This run uses {used} of {visible} GPUs. {hint}"] if used < visible else []
    if args.device.type != "cpu":
        return []
    warnings = [unused] if (unused := _unused_gpu()) else []
    if args.bf16 and dtype != "bfloat16" and not cpu_has_bf16():  # bf16 weights are computed on in fp32
        warnings.append("This CPU has no native bf16, so --bf16 runs many times slower than fp32. Leave it unset.")
    return warnings


def _unused_gpu() -> str | None:
    if torch.accelerator.is_available():
        return "A GPU is present but unused, because --use_cpu or accelerate's --cpu is set. Remove it to use the GPU."
    card = _nvidia_card()
    if card is None:
        return None
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    elif (hidden := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause = f"CUDA_VISIBLE_DEVICES={hidden!r} hides it. Unset that variable"
    else:
        cause = f"torch cannot reach it. Check that nvidia-smi works and that the driver has CUDA {torch.version.cuda}"
    return f"A GPU ({card}) is present but unused: {cause}."


def _nvidia_card() -> str | None:
    """Asked of the machine, since a torch without CUDA sees no card."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    if listing.startswith("GPU "):
        return listing.splitlines()[0].partition(": ")[2].partition(" (")[0]
    # Without a driver there is no nvidia-smi, but the card is still on the bus.
    for device in _PCI_DEVICES.glob("*"):
        try:
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return "NVIDIA"
        except OSError:
            continue
    return None

"""How many threads torch computes with: all the cores that this process may use, and no more."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def set_threads(alone_on_cpu: bool) -> None:
    """torch counts the host's cores, whatever a container's quota. A count that the user set stands."""
    if alone_on_cpu and _accelerate_chose_one_thread():
        cores = psutil.cpu_count(logical=False) or 1
        cores = min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
        torch.set_num_threads(int(min(cores, cpu_quota())))
    elif not os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        share = max(1, cpu_quota() / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        if share < torch.get_num_threads():
            torch.set_num_threads(int(share))


def cpu_quota() -> float:
    """The whole cores' worth of time that this process's cgroup and those above it allow, or infinity."""
    cores = [math.inf]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, version 2
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                text = " ".join((_CGROUPS / controllers / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores.append(max(1, quota // period))
    return min(cores)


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

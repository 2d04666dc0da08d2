"""How many threads torch computes with: all the cores that this process may use, and no more."""

import math
import os

import psutil
import torch

from chunk_trl.planner.host import cgroup_limits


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

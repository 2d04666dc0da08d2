"""What this process may use of the machine: the host's memory, the card's, and the limits of its cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CUDA_CONTEXT = 2**29
_STEADY = 2**28  # what is free drifts, so it is rounded down to this
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_limits(version_1: list[str], version_2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it that sets them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        own, names = Path(group.lstrip("/")), version_1 if controllers else version_2
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                text = " ".join((_CGROUPS / controllers / folder / name).read_text() for name in names)
                yield list(map(int, text.split()))


def host_memory() -> int:
    """The total rather than what is free now, since the system gives up its caches on demand."""
    limits = [size for sizes in cgroup_limits(["memory.limit_in_bytes"], ["memory.max"]) for size in sizes]
    if hasattr(psutil, "RLIMIT_AS") and (addresses := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        held = psutil.Process().memory_info()  # `ulimit -v` also counts what is mapped and never touched
        limits.append(max(1, (addresses - held.vms + held.rss) // _STEADY) * _STEADY)
    return min([psutil.virtual_memory().total, *limits])


def card_memory(device: torch.device, loaded: int = 0) -> int:
    """What others leave of the card. This process's context and its `loaded` weights count, as the plan has both."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    room = free + torch.cuda.memory_reserved(device)
    if torch.cuda.is_initialized() and hasattr(torch.cuda, "get_per_process_memory_fraction"):
        room = min(room, int(total * torch.cuda.get_per_process_memory_fraction(torch.cuda.current_device())))
    return max(1, min(total, room - max(0, allocated - loaded) + CUDA_CONTEXT) // _STEADY) * _STEADY

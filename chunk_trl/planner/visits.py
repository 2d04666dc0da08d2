"""How long a chunk's visit lasts when `chunk_update_interval` is `auto`."""

import math

LEAST_CYCLES, LONGEST_VISIT = 16, 32
SHARE_WAITING = 0.04
# Rates at which a switch looks slow beside a step: fast arithmetic and plain transfers. They are constants, so that a
# command always gets the same plan.
_FLOPS = {"gpu": 150e12, "cpu": 0.5e12}
_BYTES_PER_SECOND = {("gpu", "cpu"): 10e9, ("gpu", "disk"): 1e9, ("cpu", "cpu"): 4e9, ("cpu", "disk"): 1e9}
_FLOP_PER_WEIGHT_AND_TOKEN = 3  # the forward pass takes 2, and the backward pass on average half the model at 2


def usual_visit(steps: int, chunk_num: int) -> int:
    """Short, since frequent turns learn best when a switch is free."""
    return max(1, min(LONGEST_VISIT, steps // (LEAST_CYCLES * chunk_num))) if chunk_num > 1 else 1


def switch_seconds(chunk_num: int, state: str, resting_bytes: int, on_gpu: bool) -> float:
    """To move one chunk's share of `resting_bytes` out and the next one's in."""
    if state == "reset" or chunk_num == 1:
        return 0.0
    return 2 * resting_bytes / chunk_num / _BYTES_PER_SECOND["gpu" if on_gpu else "cpu", state]


def paying_visit(chunk_num: int, state: str, resting_bytes: int, tokens_per_step: int, on_gpu: bool) -> int:
    """The steps over which moving one chunk's state out and the next one's in is a small share of the time."""
    if state == "reset" or chunk_num == 1:
        return 1
    switch = switch_seconds(chunk_num, state, resting_bytes, on_gpu)
    step = _FLOP_PER_WEIGHT_AND_TOKEN * tokens_per_step / _FLOPS["gpu" if on_gpu else "cpu"]
    return math.ceil(switch / step / SHARE_WAITING)


def visit_length(steps: int, chunk_num: int, paying: int) -> int:
    """Kept state is of use only from a chunk's second visit on, so room is left for two cycles."""
    return max(usual_visit(steps, chunk_num), min(paying, steps // (2 * chunk_num)))

"""Averages each gradient of the full-rank assist over the processes, as it appears."""

from functools import cache

import torch
from torch import Tensor, distributed


class Reduction:
    """Processes may not all have a gradient for a weight (a layer was dropped, an expert unused), so they first agree
    on which is next. That takes place among the hosts, and waits for no device."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self._hosts = _host_group(distributed.group.WORLD) if processes > 1 else None

    def highest(self, offer: int) -> int:
        if self._hosts is None:
            return offer
        offers = torch.tensor([offer])
        distributed.all_reduce(offers, distributed.ReduceOp.MAX, self._hosts)
        return int(offers)

    def average(self, gradient: Tensor) -> Tensor:
        if self.processes > 1:
            distributed.all_reduce(gradient := gradient.contiguous().div_(self.processes))
        return gradient


@cache
def _host_group(world: distributed.ProcessGroup) -> distributed.ProcessGroup:
    return distributed.new_group(backend="gloo")

"""The settled plan of a chunked run, and which chunk trains at which step."""

import random
from dataclasses import dataclass
from functools import lru_cache

from chunk_trl.chunking.assist.choice import AssistRank, describe_assist

ORDERS = ("ascending", "descending", "random")
STRATEGIES = ("row", "column")


@dataclass(frozen=True)
class ChunkPlan:
    chunk_num: int
    interval: int
    strategy: str
    order: str
    state: str
    assist_rank: AssistRank
    seed: int
    steps: int
    weights: int

    @property
    def cycle_steps(self) -> int:
        return self.chunk_num * self.interval

    def chunk_at(self, step: int) -> int:
        """The chunk that the optimizer step with this number, counted from 0, trains."""
        cycle, turn = divmod(step // self.interval, self.chunk_num)
        if self.order == "random":
            return _shuffled(self.chunk_num, self.seed, cycle)[turn]
        return turn if self.order == "ascending" else self.chunk_num - 1 - turn

    def begins_visit(self, step: int) -> bool:
        return step == 0 or (self.chunk_num > 1 and step % self.interval == 0)

    def visited(self, steps: int) -> set[int]:
        """The chunks that have had a turn after this many steps."""
        return {self.chunk_at(step) for step in range(0, min(steps, self.cycle_steps), self.interval)}

    def describe(self) -> str:
        if self.chunk_num == 1:
            return f"1 chunk: all {self.weights:,} trainable weights train at every step"
        return (
            f"{self.chunk_num} chunks of {self.weights // self.chunk_num:,} weights, "
            f"{self.interval} step{'s' * (self.interval > 1)} a visit in {self.order} order, "
            f"{self.steps / self.cycle_steps:.3g} cycles, state {self.state}, {describe_assist(self.assist_rank)}"
        )


@lru_cache(maxsize=2)
def _shuffled(chunk_num: int, seed: int, cycle: int) -> tuple[int, ...]:
    # `random()` is the one method whose sequence Python keeps across versions, and a resumed run needs the same order.
    draw = random.Random(f"{seed}/{cycle}").random
    return tuple(sorted(range(chunk_num), key=lambda _: draw()))

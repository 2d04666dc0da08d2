"""The settled plan of a chunked run, and which chunk trains at which step."""

import random
from dataclasses import dataclass
from functools import lru_cache

from chunk_trl.chunking.assist.choice import FULL, LEAST_DEPTH, AssistRank, describe_assist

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
    chunk_depth: float = LEAST_DEPTH  # the mean share of the weights that backward crosses
    batch_tokens: int = 0  # the most in one pass through the model; 0 leaves the micro-batches as they are
    kept_layers: int = 0  # at the top, which activation checkpointing leaves out

    @property
    def cycle_steps(self) -> int:
        return self.chunk_num * self.interval

    def chunk_at(self, step: int) -> int:
        """The chunk that the optimizer step with this number, counted from 0, trains."""
        cycle, turn = divmod(step // self.interval, self.chunk_num)
        if self.order == "random":
            return _shuffled(self.chunk_num, self.seed, cycle)[turn]
        return turn if self.order == "ascending" else self.chunk_num - 1 - turn

    def uncrossed_at(self, step: int) -> float:
        """The share of the weights, from the bottom, that lies below this step's backward pass.

        It is a power of the chunk's height, whose mean is one less the depth. So a layer trains the more often the
        higher it lies, and the embedding far more often than its own chunk would have it.
        """
        chunk = self.chunk_at(step)
        depth = self.chunk_depth
        if depth == 1 or (self.assist_rank == FULL and chunk == min(self.visited(self.steps), default=0)):
            return 0.0
        return min(chunk / self.chunk_num, ((chunk + 0.5) / self.chunk_num) ** (depth / (1 - depth)))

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
            f"{self.steps / self.cycle_steps:.3g} cycles, state {self.state}, "
            f"{describe_assist(self.assist_rank, self.chunk_depth)}"
        )


@lru_cache(maxsize=2)
def _shuffled(chunk_num: int, seed: int, cycle: int) -> tuple[int, ...]:
    # `random()` is the one method whose sequence Python keeps across versions, and a resumed run needs the same order.
    draw = random.Random(f"{seed}/{cycle}").random
    return tuple(sorted(range(chunk_num), key=lambda _: draw()))

"""What streaming a job's weights takes off the device, and what it moves. Arithmetic only."""

from dataclasses import dataclass
from itertools import accumulate

from chunk_trl.chunking.assist.choice import FULL, AssistRank
from chunk_trl.chunking.assist.low_rank import FOLD_STEPS
from chunk_trl.chunking.streaming.units import DEVICE, DISK, beyond
from chunk_trl.model_folder.mapped_pages import MOST_BYTES, MOST_SHARED_BYTES
from chunk_trl.planner.job import Job

UnitSizes = tuple[tuple[int, bool], ...]  # in forward order: the bytes, and whether it is an embedding or a head


@dataclass(frozen=True)
class Streaming:
    """Bytes."""

    resting: int = 0
    window: int = 0  # of those, the most that are on the device
    forward: int = 0  # fetched for one batch
    heights: tuple[tuple[int, float], ...] = ()  # each unit, with the share of the weights up to its top

    @classmethod
    def of(cls, job: Job, units: UnitSizes, on_gpu: bool) -> "Streaming":
        sizes = [size for size, _ in units]
        count = 0 if job.weights == DEVICE else beyond(sizes, job.kept_bytes)
        layers = sorted(size for size, table in units[:count] if not table)
        head = sizes[-1] if units and count == len(units) and units[-1][1] else 0
        # The one in use, the next, and one on its way back; or the head beside the top layer.
        window = max(sum(layers[-3 if job.adapter is None else -2 :]), head + sum(layers[-1:]))
        resting = sum(sizes[:count])
        if job.weights == DISK and not on_gpu:
            window = min(resting, MOST_SHARED_BYTES if job.adapter is None else MOST_BYTES)
        forward = sum(layers) + head
        heights = tuple(zip(sizes[:count], (below / sum(sizes) for below in accumulate(sizes)), strict=False))
        return cls(resting, window, forward, heights if job.adapter is None else ((forward, 1.0),))

    def crossed(self, depth: float) -> int:
        """By an average backward pass. This inverts `ChunkPlan.uncrossed_at`."""
        return int(sum(size * height ** (1 / depth - 1) for size, height in self.heights))

    def written(self, job: Job, chunk_num: int, assist_rank: AssistRank) -> int:
        """In an average step."""
        if job.adapter is not None:
            return 0
        by_assist = job.passes * self.crossed(job.depth) if assist_rank == FULL else 0
        return self.resting // chunk_num + (by_assist or bool(assist_rank) * self.forward // FOLD_STEPS)


def offloaded_activations(job: Job) -> tuple[int, int]:
    """With transformers' `offload`: the bytes of checkpoints that leave the device, and what they take pinned."""
    options, config = job.checkpointing_options, job.config.get_text_config()
    if not options.get("offload"):
        return 0, 0
    tokens = job.largest_pass.rows * job.row_tokens
    each = tokens * getattr(config, "hidden_size", 0) * job.dtype.itemsize
    layers = getattr(config, "num_hidden_layers", 0) // options.get("every_n_layers", 1)
    return max(0, layers - 2) * each, layers << (each - 1).bit_length()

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
    backward: int = 0  # on average over the chunks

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
        # Backward crosses a unit whenever the chunk lies in it or below it.
        crossed = sum(size * below / sum(sizes) for size, below in zip(sizes[:count], accumulate(sizes), strict=False))
        forward = sum(layers) + head
        return cls(resting, window, forward, int(crossed) if job.adapter is None else forward)

    def written(self, job: Job, chunk_num: int, assist_rank: AssistRank) -> int:
        """In an average step."""
        if job.adapter is not None:
            return 0
        by_assist = job.accumulation * self.backward if assist_rank == FULL else 0
        return self.resting // chunk_num + (by_assist or bool(assist_rank) * self.forward // FOLD_STEPS)


def offloaded_activations(job: Job) -> tuple[int, int]:
    """With transformers' `offload`: the bytes of checkpoints that leave the device, and what they take pinned."""
    options, config = job.checkpointing_options, job.config.get_text_config()
    if not options.get("offload"):
        return 0, 0
    tokens = job.batch.rows * job.objective.sequences * job.batch.length
    each = tokens * getattr(config, "hidden_size", 0) * job.dtype.itemsize
    layers = getattr(config, "num_hidden_layers", 0) // options.get("every_n_layers", 1)
    return max(0, layers - 2) * each, layers << (each - 1).bit_length()

"""What the plan chose, and the one place where it reaches the trainer's arguments: flags → plan → arguments."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from chunk_trl.launch.flags import Flags
from chunk_trl.launch.sizing import BATCH_FLAGS, CHECKPOINTING_FLAGS
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.placement import OFFLOADED
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.checkpoints.files import saved_settings


@dataclass(frozen=True)
class Choices:
    """Each field has its name in the trainer's arguments. None leaves that argument as it is."""

    weights_dtype: str | None = None
    activation_checkpointing: bool | None = None
    per_device_train_batch_size: int | None = None
    gradient_accumulation_steps: int | None = None
    per_device_eval_batch_size: int | None = None
    chunk_num: int | None = None
    chunk_state: str | None = None
    chunk_batch_tokens: int | None = None
    kept_layers: int | None = None
    chunk_weights: str | None = None
    kept_weight_bytes: int | None = None
    activation_checkpointing_kwargs: dict[str, Any] | None = None

    @classmethod
    def of_plan(cls, flags: Flags, choice: Choice) -> Self:
        chosen: dict[str, Any] = {"activation_checkpointing": choice.checkpointing}
        if flags.model.dtype not in ("auto", dtype := str(choice.job.dtype).removeprefix("torch.")):
            chosen["weights_dtype"] = dtype
        if choice.job.accumulation != flags.training.gradient_accumulation_steps:
            sizes = (
                choice.job.batch.rows,
                choice.job.accumulation,
                flags.given.get(BATCH_FLAGS[2], choice.job.batch.rows),
            )
            chosen.update(zip(BATCH_FLAGS, sizes, strict=True))
        chosen.update(chunk_weights=choice.job.weights, kept_weight_bytes=choice.job.kept_bytes)
        if choice.job.checkpointing_options.get("offload"):
            chosen["activation_checkpointing_kwargs"] = choice.job.checkpointing_options
        if flags.training.chunk_tuning:
            # The interval is left to the trainer, which has the same rule and, after packing, the exact steps.
            chosen.update(chunk_num=choice.chunk_num, chunk_state=choice.state)
            chosen.update(chunk_batch_tokens=choice.batch_tokens, kept_layers=choice.kept_layers)
        return cls(**chosen)

    @classmethod
    def of_checkpoint(cls, flags: Flags, checkpoint: Path) -> Self:
        """What the first start's plan chose. The chunks' settings come with the engine's own state."""
        saved, given = saved_settings(checkpoint), flags.given.keys()
        chosen: dict[str, Any] = {}
        if "dtype" not in given and saved.get("dtype") in {"float32", "bfloat16", "float16"} - {flags.model.dtype}:
            chosen["weights_dtype"] = saved["dtype"]
        if not given & CHECKPOINTING_FLAGS:
            chosen["activation_checkpointing"] = saved.get("activation_checkpointing")
            chosen["activation_checkpointing_kwargs"] = dict(OFFLOADED) if saved.get("offloads_activations") else None
        if flags.training.chunk_weights == AUTO:
            chosen.update({name: saved.get(name) for name in ("chunk_weights", "kept_weight_bytes")})
        if not given & BATCH_FLAGS[:2]:
            chosen.update({name: saved.get(name) for name in BATCH_FLAGS if name not in given})
        return cls(**chosen)

    def apply_to(self, args: Any) -> None:
        for name, value in {**asdict(self), "gradient_checkpointing": self.activation_checkpointing}.items():
            if value is not None:
                setattr(args, name, value)

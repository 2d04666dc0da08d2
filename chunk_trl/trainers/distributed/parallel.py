"""Which engine spreads a run over its processes, how the chunk engine joins it, and what it cannot join."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from chunk_trl.chunking.backends.base import Backend
from chunk_trl.chunking.snapshot import Snapshot
from chunk_trl.errors import InputError
from chunk_trl.planner.needs import SHARDS_WEIGHTS
from chunk_trl.trainers.callbacks.engine_steps import copies_weights

T = TypeVar("T")
_QUANTIZED = ("weights", "nontrainable_weights")


def engine_name(trainer: Any) -> str:
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return f"zero{state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        return f"fsdp{state.fsdp_plugin.fsdp_version}"
    return "ddp" if trainer.args.world_size > 1 else "single"


def splits_weights(trainer: Any) -> bool:
    """Such a model runs only once it is wrapped, and only in all processes at once."""
    return engine_name(trainer) in SHARDS_WEIGHTS


def make_backend(trainer: Any) -> Backend:
    """Call once the model is wrapped."""
    args = trainer.args
    place = args.device, args.process_index, args.world_size
    if trainer.is_deepspeed_enabled:
        from chunk_trl.chunking.backends.zero import ZeroBackend

        return ZeroBackend(trainer.model_wrapped, *place, _sharding(trainer))
    if trainer.is_fsdp_enabled:
        from chunk_trl.chunking.backends.fsdp import FSDPBackend

        return FSDPBackend(trainer.optimizer, *place, _sharding(trainer))
    return Backend(trainer.optimizer, *place)


def from_first_process(trainer: Any, compute: Callable[[], T]) -> T:
    """For what all must agree on. The other processes may hold other shards of the weights, or none yet."""
    if trainer.args.world_size == 1:
        return compute()
    box = [compute() if trainer.args.process_index == 0 else None]
    distributed.broadcast_object_list(box)
    return box[0]  # type: ignore[return-value]


def require_same_sharding(trainer: Any, snapshot: Snapshot) -> None:
    if snapshot.sharding != _sharding(trainer):
        then, now = (text or "one process or DDP" for text in (snapshot.sharding, _sharding(trainer)))
        raise InputError(
            f"{snapshot.checkpoint} was written under {then}, and cannot be resumed under {now}. Launch as before, or "
            "start a new run with the checkpoint as its model."
        )


def require_asked_engine(trainer: Any) -> None:
    """The stock trainer would go on without a word in each of these cases."""
    if trainer.args.fsdp and not trainer.is_fsdp_enabled:
        raise InputError("FSDP is asked for, but accelerate runs it only on GPUs. On a CPU use DDP or DeepSpeed.")
    if trainer.args.deepspeed and not trainer.is_deepspeed_enabled:
        raise InputError("DeepSpeed is asked for, but `accelerate launch --cpu` turns it off. Launch with torchrun.")
    if trainer.is_fsdp_enabled and "FULL" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type):
        raise InputError(
            "With this state_dict_type FSDP saves no final model. Set fsdp_state_dict_type: FULL_STATE_DICT."
        )


def suit_fsdp_to_embedding(trainer: Any) -> None:
    """accelerate shards the input embedding as a unit of its own, with the output layer if the two are tied."""
    model = trainer.model
    if not (trainer.is_fsdp_enabled and hasattr(model, "get_input_embeddings")):
        return
    embedding, plugin = model.get_input_embeddings(), trainer.accelerator.state.fsdp_plugin
    ends = {part for end in (embedding, model.get_output_embeddings()) if end is not None for part in end.modules()}
    others = (weight for module in set(model.modules()) - ends for weight in module.parameters(recurse=False))
    if any(weight is getattr(embedding, "weight", None) for weight in others):
        raise InputError(
            f"accelerate's FSDP cannot shard {type(model).__name__}, whose embedding serves several layers. "
            "Use DeepSpeed ZeRO-3, which splits the weights too, or DDP."
        )
    # BERT lists the module around its embedding as a unit too, and sharding a weight twice fails.
    around = {type(module).__name__ for module in model.modules() if embedding in module.children()}
    units = set(getattr(model, "_no_split_modules", None) or ())
    if plugin.transformer_cls_names_to_wrap is None and units & around:
        present = {type(module).__name__ for module in model.modules()}
        plugin.transformer_cls_names_to_wrap = sorted(units & present - around)


def refuse_unsupported(trainer: Any) -> None:
    args, engine = trainer.args, engine_name(trainer)
    sharded = _sharding(trainer) is not None
    devices = {str(weight.device) for weight in trainer.model.parameters() if weight.requires_grad}
    split = not sharded and (len(devices) > 1 or "meta" in devices)
    layout = trainer.accelerator.parallelism_config
    zero = trainer.accelerator.state.deepspeed_plugin.hf_ds_config if trainer.is_deepspeed_enabled else None
    offload = [zero.get_value(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param") if zero]
    tensor_parallel = zero is not None and zero.get_value("tensor_parallel.autotp_size", 1) > 1
    quantized = [zero.get_value(f"zero_optimization.zero_quantized_{part}") for part in _QUANTIZED if zero]
    if args.n_gpu > 1:
        raise InputError(
            f"This process sees {args.n_gpu} GPUs, and nn.DataParallel would leave them mostly idle. To use all, start "
            f"it with `torchrun --nproc_per_node {args.n_gpu} SCRIPT`; to use one, set CUDA_VISIBLE_DEVICES=0."
        )
    obstacles = {
        "DeepSpeed without ZeRO (stage 0 is what DDP does)": engine == "zero0",
        "DeepSpeed's NVMe offload (chunk_state=disk does that job)": "nvme" in offload,
        "ZeRO++'s quantized weights": any(quantized),
        "FSDP version 1 (version 2 works)": engine == "fsdp1",
        "tensor or context parallelism": tensor_parallel or getattr(layout, "non_data_parallel_size", 1) > 1,
        "a model that was sharded while loading": getattr(trainer, "is_distributed_loading_by_transformers", False),
        "torch_compile": args.torch_compile,
        f"a model split by device_map over {', '.join(sorted(devices))}": split,
        f"an adapter in several chunks under {engine}": sharded and hasattr(trainer.model, "peft_config"),
        f"sync_ref_model or use_vllm under {engine}": sharded and copies_weights(args),
        f"load_best_model_at_end under {engine}": sharded and args.load_best_model_at_end,
        f"a bitsandbytes optimizer under {engine}": sharded and any(tag in args.optim for tag in ("bit", "paged")),
        f"a second train() of one model under {engine}": sharded and trainer._own_optimizer is not None,
    }
    for name, present in obstacles.items():
        if present:
            raise InputError(f"Chunk updates do not work with {name}. Run without it, or set chunk_tuning=false.")


def _sharding(trainer: Any) -> str | None:
    engine = engine_name(trainer)
    return None if engine in ("single", "ddp") else f"{engine} on {trainer.args.world_size} processes"

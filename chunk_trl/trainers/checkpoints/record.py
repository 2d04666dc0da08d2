"""`RunRecord`: what a run is made of. Each checkpoint holds one, and a resume compares it with its own."""

import json
from collections.abc import Mapping, Sized
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, Self

from chunk_trl.models.adapted import active_config, tuner_prefix, unwrapped
from chunk_trl.trainers.checkpoints.digests import digest_rows, digest_value, digest_weights
from chunk_trl.trainers.distributed.parallel import engine_name, splits_weights

DEAL_OUT_ROWS = ("split_batches", "dispatch_batches", "use_seedable_sampler")  # of `accelerator_config`
STREAM_WORKERS = "the number of loader workers that read the stream"
# Arguments that begin so leave the weights as they would have been, or are compared in another form.
_NO_PART_OF_A_RUN = (
    *("output_dir", "run_name", "project", "trackio_", "report_to", "log_", "logging_", "disable_tqdm", "debug"),
    *("include_", "skip_memory_metrics", "push_to_hub", "hub_", "save_", "enable_", "resume_", "restore_", "do_"),
    *("eval_", "per_device_eval_", "batch_eval_", "bf16_full_", "fp16_full_", "predict", "generation_"),
    *("dataloader_num_", "dataloader_pin_", "dataloader_pers", "dataloader_prefetch_", "dataloader_multi", "ddp_"),
    *("local_rank", "fsdp", "deepspeed", "accelerator_config", "parallelism_config", "torch_empty_", "use_cache"),
    *("activation_", "gradient_checkpointing", "dataset_num_proc", "precompute_ref_", "trust_remote_code"),
    *("chunk_", "weights_dtype", "model_init_kwargs", "chat_template_path"),
)
# Loading, saving and the first step write these into a model's config.
_NO_PART_OF_A_MODEL = (
    *("transformers_version", "architectures", "dtype", "use_cache", "quantization_config", "problem_type"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_NO_PART_OF_AN_ADAPTER = ("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version")


@dataclass(frozen=True)
class RunRecord:
    """Plain JSON throughout, with no path and none of the data."""

    settings: dict[str, Any]
    config: dict[str, Any]
    adapter: dict[str, Any] | None
    processes: int
    trainable: str
    base: str  # the starting weights; under an adapter, those of them that no checkpoint holds
    base_form: str  # two digests can be compared only if the weights were held in the same form
    template: str
    rows: int | None
    data: str | None
    held_out: str | None

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{each.name: stored[each.name] for each in fields(cls)})


def record_run(trainer: Any, base: str | None = None) -> RunRecord:
    """Call it before a checkpoint's weights are loaded. `base` is the digest of weights that have trained since."""
    args, model, rows = trainer.args, trainer.model, trainer.train_dataset
    settings = {each.name: getattr(args, each.name) for each in fields(args)}
    settings = {name: value for name, value in settings.items() if not name.startswith(_NO_PART_OF_A_RUN)}
    settings |= {name: getattr(args.accelerator_config, name) for name in DEAL_OUT_ROWS}
    settings["eval_strategy"] = args.eval_strategy  # each evaluation draws from the numbers that dropout uses
    if not isinstance(rows, Sized):  # workers take turns, each with shards of its own
        workers = max(1, args.dataloader_num_workers)
        settings[STREAM_WORKERS] = min(workers, getattr(rows, "num_shards", workers))
    dtype = str(getattr(model, "dtype", "")).removeprefix("torch.")
    config, adapter = getattr(unwrapped(model), "config", None), active_config(model)
    described = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    quantized = described.get("quantization_config") or {}
    bits = "4-bit" if quantized.get("load_in_4bit") else "8-bit" if quantized.get("load_in_8bit") else "quantized"
    form = [dtype, f"{bits} on {args.device.type}" if quantized else ""]
    form += [f"{engine_name(trainer)} on {args.world_size} processes"] if splits_weights(trainer) else []
    return RunRecord(
        settings=_plain(settings | {"dtype": dtype}),
        config=_plain(_flat(described, _NO_PART_OF_A_MODEL)),
        adapter=adapter and _plain(_flat(adapter.to_dict(), _NO_PART_OF_AN_ADAPTER)),
        processes=args.world_size,
        trainable=digest_value(sorted(name for name, weight in model.named_parameters() if weight.requires_grad)),
        base=base or digest_weights(_base_weights(model)),
        base_form=", ".join(filter(None, form)),
        template=digest_value(getattr(trainer.processing_class, "chat_template", None)),
        rows=len(rows) if isinstance(rows, Sized) else None,
        data=digest_rows(rows),
        held_out=digest_rows(trainer.eval_dataset),
    )


def _base_weights(model: Any) -> list[Any]:
    if active_config(model) is None:
        return list(model.parameters())
    # Beside an adapter's own weights: those that it replaces by a copy, such as a task head that starts at random.
    saved, prefix = {*model.peft_config, "original_module"}, tuner_prefix(model)
    return [
        weight
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or saved & set(name.split(".")) or (prefix and prefix in name))
    ]


def _flat(config: Mapping[Any, Any], left_out: tuple[str, ...], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not (str(key).startswith("_") or key in left_out):
            nested = isinstance(value, Mapping) and key not in ("id2label", "label2id")
            flat |= _flat(value, left_out, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    def as_json(value: Any) -> Any:
        if isinstance(value, Enum):
            return value.value
        return sorted(map(str, value)) if isinstance(value, set | frozenset) else type(value).__name__

    return json.loads(json.dumps(values, default=as_json, skipkeys=True))

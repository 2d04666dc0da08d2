"""What a run is made of, how a resumed run differs from that, and with which differences it can soundly go on."""

import json
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, Self

from transformers import Trainer

from chunk_trl.models.adapted import active_config, tuner_prefix, unwrapped
from chunk_trl.planner.objective import objective_of
from chunk_trl.trainers.checkpoints.digests import digest_rows, digest_value, digest_weights
from chunk_trl.trainers.distributed.parallel import engine_name, splits_weights

DEAL_OUT_ROWS = ("split_batches", "dispatch_batches", "use_seedable_sampler")  # of `accelerator_config`
_TEACHER = "the digest of the teacher's weights"
STREAM_WORKERS = "the number of loader workers that read the stream"
# Arguments that begin so leave the weights as they would have been, or are compared in another form.
_NO_PART_OF_A_RUN = (
    *("output_dir", "run_name", "project", "trackio_", "report_to", "log_", "logging_", "disable_tqdm", "debug"),
    *("include_", "skip_memory_metrics", "push_to_hub", "hub_", "save_", "enable_", "resume_", "restore_", "do_"),
    *("eval_", "per_device_eval_", "batch_eval_", "bf16_full_", "fp16_full_", "predict", "generation_"),
    *("dataloader_num_", "dataloader_pin_", "dataloader_pers", "dataloader_prefetch_", "dataloader_multi", "ddp_"),
    *("local_rank", "fsdp", "deepspeed", "accelerator_config", "parallelism_config", "torch_empty_", "use_cache"),
    *("activation_", "gradient_checkpointing", "dataset_num_proc", "precompute_ref_", "trust_remote_code"),
    *("chunk_", "replay_", "weights_dtype", "model_init_kwargs", "chat_template_path", "teacher_", "stream_teacher"),
)
# Loading, saving and the first step write these into a model's config.
_NO_PART_OF_A_MODEL = (
    *("transformers_version", "architectures", "dtype", "use_cache", "quantization_config", "problem_type"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_NO_PART_OF_AN_ADAPTER = ("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version")
# These decide which rows come when, what a row becomes, or what is learned from it. Any other setting may change.
_DEFINE_A_RUN = (
    *("seed", "data_seed", "train_sampling_strategy", "shuffle_dataset", "sortish_sampler", "dataloader_drop_last"),
    *(*DEAL_OUT_ROWS, STREAM_WORKERS, _TEACHER),
    *("max_length", "truncation_mode", "packing", "packing_strategy", "document_unit", "eos_token"),
    *("max_pixels", "train_towers"),
    *("chat_template_kwargs", "completion_only_loss", "assistant_only_loss", "label_smoothing_factor"),
    *("loss_type", "loss_weights", "beta", "label_smoothing", "ld_alpha", "use_weighting", "discopop_tau"),
    *("f_divergence_type", "f_alpha_divergence_coef", "desirable_weight", "undesirable_weight"),
    *("num_generations", "num_iterations", "reward_funcs", "reward_weights"),
)
# The checkpoint's tensors mean something else under another value of these.
_DEFINE_AN_ADAPTER = ("peft_type", "r", "lora_alpha", "alpha", "use_rslora", "use_dora", "num_virtual_tokens")
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_LENGTH = ("max_steps", "num_train_epochs")
_FRESH_HEAD = ("id2label", "label2id")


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


def record_run(trainer: Trainer, base: str | None = None) -> RunRecord:
    """Call it before a checkpoint's weights are loaded. `base` is the digest of weights that have trained since."""
    args, model, rows = trainer.args, trainer.model, trainer.train_dataset
    settings = {each.name: getattr(args, each.name) for each in fields(args)}
    settings = {name: value for name, value in settings.items() if not name.startswith(_NO_PART_OF_A_RUN)}
    settings |= {name: getattr(args.accelerator_config, name) for name in DEAL_OUT_ROWS}
    settings["eval_strategy"] = args.eval_strategy  # each evaluation draws from the numbers that dropout uses
    if teacher := getattr(trainer, "teacher_digest", None):
        settings[_TEACHER] = teacher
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
        settings=_plain(settings | {"dtype": dtype} | objective_of(args).criterion.stored()),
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


@dataclass(frozen=True)
class Difference:
    """`consequence` says what a run that goes on does about it. Without one, going on is not sound."""

    text: str
    consequence: str | None = None


def find_differences(then: RunRecord, now: RunRecord, *, only_added_rows: bool) -> list[Difference]:
    """`only_added_rows`: the data has grown at its end, and every step so far would have met the same rows in it."""
    return [*_settings(then, now), *_batch(then, now), *_model(then, now), *_data(then, now, only_added_rows)]


def _settings(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    for name, text in _changes(then.settings, now.settings):
        if name in _LENGTH:
            yield Difference(text, "The schedule is now that of a run of the new length")
        elif name not in _BATCH:
            yield Difference(text, None if name in _DEFINE_A_RUN else "The run goes on with the new value")


def _batch(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    counts = [
        {name: run.settings[name] for name in _BATCH} | {"the number of processes": run.processes}
        for run in (then, now)
    ]
    if not (text := ", and ".join(text for _, text in _changes(*counts))):
        return
    before, after = (run.settings[_BATCH[0]] * run.settings[_BATCH[1]] for run in (then, now))
    if before * then.processes == after * now.processes:
        yield Difference(text, "A step has as many rows as before")
    elif before == after:
        rows = f"A step now has {after * now.processes} rows, not {before * then.processes}"
        yield Difference(text, f"{rows}, and the place in the data is counted anew, so some rows repeat or are skipped")
    else:
        yield Difference(text)


def _model(then: RunRecord, now: RunRecord) -> Iterator[Difference]:
    for name, text in _changes(then.config, now.config):
        yield Difference("the labels differ" if name in _FRESH_HEAD else f"in the model's config, {text}")
    for name, text in _changes(then.adapter or {}, now.adapter or {}):
        consequence = None if name in _DEFINE_AN_ADAPTER else "The adapter's weights are the checkpoint's"
        yield Difference(f"the adapter's {text}", consequence)
    if then.base_form != now.base_form:
        text = f"the base model was held as {then.base_form} and is now held as {now.base_form}"
        yield Difference(text, "Its weights cannot be compared")
    elif then.base != now.base:
        consequence = None if now.adapter else "The checkpoint's own weights replace them"
        yield Difference("the base model has other weights than the run started from", consequence)


def _data(then: RunRecord, now: RunRecord, only_added_rows: bool) -> Iterator[Difference]:
    if then.template != now.template:
        yield Difference("the chat template differs")
    if then.data != now.data:
        count = f" (it had {then.rows or 0:,} rows and now has {now.rows or 0:,})" * (then.rows != now.rows)
        consequence = "The new rows come after the old ones, so the run goes on into them" if only_added_rows else None
        yield Difference(f"the training data differs{count}", consequence)
    if then.held_out != now.held_out:
        yield Difference("the held-out data differs", "The earlier scores do not compare, and leave the log")


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A name that only one side knows came or went with a release."""
    for name in then:
        if name in now and then[name] != now[name] and (before := _shown(then[name])) != (after := _shown(now[name])):
            yield name, f"{name} was {before[:100]} and is now {after[:100]}"


def _shown(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value, sort_keys=True)

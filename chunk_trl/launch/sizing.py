"""Puts a recipe's flags to the planner, with no weights loaded, and writes its choice to the trainer's arguments."""

import re
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from transformers import AutoModelForCausalLM

from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import adapter_config
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import MODEL_FLAG, Source, hub_options
from chunk_trl.model_folder.source import loading
from chunk_trl.models.own_class import AutoLanguageModel
from chunk_trl.planner.advice import NF4_BITS
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.needs import GPU_RESERVE
from chunk_trl.planner.placement import OFFLOADED, Leeway, choose_within
from chunk_trl.planner.plan import Plan
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.checkpoints.files import saved_settings
from chunk_trl.trainers.rl.teacher import can_stream, find_teachers
from chunk_trl.trainers.weight_streaming import obstacle, require_streamable, unsuited_method
from chunk_trl.trainers.workload import describe_job, describe_machine

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_NESTED_NF4_BITS = 4.127
BATCH_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size")
CHECKPOINTING_FLAGS = {f"{kind}_checkpointing{end}" for kind in ("activation", "gradient") for end in ("", "_kwargs")}


def settle(
    flags: Flags, train: Any, held_out: Any, auto_class: Any, config: Any, adapter: PeftConfig | None = None
) -> tuple[Choice, Plan]:
    """Plan the run on this machine. Raises `TraceError`."""
    machine, args = machine_of(flags), flags.training
    if machine.gpu_bytes is not None and args.device.type != "cuda":
        raise InputError("--gpu_memory is set, but this run has no GPU. Remove it, or ask `chunk-trl plan` instead.")
    choice = choose_for(flags, job_of(flags, machine, train, held_out, auto_class, config, adapter), machine)
    return choice, Plan.of(choice)


def machine_of(flags: Flags) -> Machine:
    """This machine, but for `--gpu_memory` and `--host_memory`."""
    machine = describe_machine(flags.training)
    if flags.run.host_memory is not None:
        machine = replace(machine, host_bytes=_bytes("--host_memory", flags.run.host_memory))
    if flags.run.gpu_memory is not None:
        machine = replace(machine, gpu_bytes=(card := _bytes("--gpu_memory", flags.run.gpu_memory)))
        if card <= GPU_RESERVE:
            raise InputError(f"--gpu_memory {flags.run.gpu_memory} leaves nothing, as 2 GiB are kept free. Give more.")
    return machine


def _bytes(flag: str, text: str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) ?(?:([kmgt]i?)b?|b?)", text.strip().lower())
    if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) < 2**20:
        raise InputError(f"{flag} {text} is not an amount of memory. Give a number and a unit, such as 24GiB.")
    return size


def job_of(
    flags: Flags,
    machine: Machine,
    train: Any,
    held_out: Any,
    auto_class: Any = None,
    config: Any = None,
    adapter: PeftConfig | None = None,
) -> Job:
    """`adapter` is the new adapter's config, where the recipe has changed what the flags say."""
    saved_adapter = None
    if config is None:
        config, saved_adapter = _read_config(flags)
    args, adapter = flags.training, saved_adapter or deepcopy(adapter) or adapter_config(flags)
    job = describe_job(args, config, train, held_out, machine.devices, attention=flags.model.attn_implementation)
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    # Checkpointing drops a prefix's cache, and FSDP can have checkpointing of its own.
    is_free = getattr(adapter, "peft_type", None) != "PREFIX_TUNING" and machine.engine != "fsdp2"
    dtype = str((getattr(args, "model_init_kwargs", None) or {}).get("dtype", flags.dtype))
    trusted = {"trust_remote_code": hub_options(flags)["trust_remote_code"]}
    loader = AutoLanguageModel if auto_class in (None, AutoModelForCausalLM) else auto_class
    scores_once = job.chunked or getattr(args, "precompute_ref_log_probs", False)
    return replace(
        job,
        build=partial(loader.from_config, **trusted),
        freeze_layers=tuple(flags.model.freeze_layers or ()),
        dtype=stored if dtype == "auto" else getattr(torch, dtype, stored),
        adapter=adapter,
        on_gpu=job.on_gpu or machine.on_gpu,
        bits=_bits(flags, config) if adapter is not None else None,
        reference_model=adapter is None and (job.reference_model or (job.objective.has_reference and not scores_once)),
        teachers=tuple(teacher.described for teacher in find_teachers(args).values()),
        streams_reference=job.streams_reference and adapter is None,
        checkpointing=None if is_free and not flags.given.keys() & CHECKPOINTING_FLAGS else job.checkpointing,
    )


def choose_for(flags: Flags, job: Job, machine: Machine) -> Choice:
    args, given = flags.training, flags.given.keys()
    if job.weights != DEVICE:
        unsuited = unsuited_method(quantized=bool(job.bits), chunked=job.chunked, adapter=job.adapter is not None)
        require_streamable(args, machine.engine, unsuited)
    can_stream_teacher = bool(job.teachers) and can_stream(args, find_teachers(args).values()) and not machine.sharded
    leeway = Leeway(
        rows=0 if given & BATCH_FLAGS[:2] else args.per_device_train_batch_size,
        held_out_batch=BATCH_FLAGS[2] not in given,
        dtype="dtype" not in given,
        answers_at_once="answers_at_once" not in given,
        streaming_teacher=can_stream_teacher and args.stream_teacher is None,
        streaming=args.chunk_weights == AUTO and not obstacle(args, machine.engine),
    )
    return choose_within(job, machine, leeway)


def follow_plan(flags: Flags, choice: Choice) -> None:
    args, job = flags.training, choice.job
    args.activation_checkpointing = args.gradient_checkpointing = choice.checkpointing
    args.chunk_weights, args.kept_weight_bytes = job.weights, job.kept_bytes
    if flags.model.dtype not in ("auto", dtype := str(job.dtype).removeprefix("torch.")):
        args.weights_dtype = dtype
    if job.accumulation != args.gradient_accumulation_steps:
        args.per_device_train_batch_size, args.gradient_accumulation_steps = job.batch.rows, job.accumulation
        args.per_device_eval_batch_size = flags.given.get("per_device_eval_batch_size", job.batch.rows)
    if job.teachers:
        args.stream_teacher = job.streams_teacher
    if job.generation:
        args.answers_at_once = job.generation.at_once
    if job.checkpointing_options.get("offload"):
        args.activation_checkpointing_kwargs = dict(job.checkpointing_options)
    if args.chunk_tuning:
        # The interval is left to the trainer, which has the same rule and, after packing, the exact steps.
        args.chunk_num, args.chunk_state = choice.chunk_num, choice.state
        args.kept_layers = choice.kept_layers
        if choice.batch_tokens or not job.generation:  # answers are regrouped without an assist too, unless it is 0
            args.chunk_batch_tokens = choice.batch_tokens


def follow_checkpoint(flags: Flags, checkpoint: Path) -> None:
    """Take what the first start's plan chose. The chunks' settings come with the engine's own state."""
    args, saved, given = flags.training, saved_settings(checkpoint), flags.given.keys()
    if "dtype" not in given and saved.get("dtype") in {"float32", "bfloat16", "float16"} - {flags.model.dtype}:
        args.weights_dtype = saved["dtype"]
    if not given & CHECKPOINTING_FLAGS and saved.get("activation_checkpointing") is not None:
        args.activation_checkpointing = args.gradient_checkpointing = saved["activation_checkpointing"]
        if saved.get("offloads_activations"):
            args.activation_checkpointing_kwargs = dict(OFFLOADED)
    kept = ["chunk_weights", "kept_weight_bytes"] if args.chunk_weights == AUTO else []
    if not given & BATCH_FLAGS[:2]:
        kept += [name for name in BATCH_FLAGS if name not in given]
    kept += [name for name in ("answers_at_once", "stream_teacher") if name not in given]
    for name in saved.keys() & kept:
        setattr(args, name, saved[name])


def _read_config(flags: Flags) -> tuple[Any, PeftConfig | None]:
    source = Source(flags)
    with loading(source.named.name, MODEL_FLAG):
        adapter = PeftConfig.from_pretrained(str(source.named.folder)) if source.adapter else None
    return source.config(**getattr(flags.training, "model_init_kwargs", None) or {}), adapter


def _bits(flags: Flags, config: Any) -> float | None:
    stored = getattr(config, "quantization_config", None) or {}
    if flags.model.load_in_4bit or stored.get("load_in_4bit") or stored.get("bits") == 4:
        nested = flags.model.use_bnb_nested_quant or stored.get("bnb_4bit_use_double_quant")
        return _NESTED_NF4_BITS if nested else NF4_BITS
    return 8 if flags.model.load_in_8bit or stored.get("load_in_8bit") else stored.get("bits")

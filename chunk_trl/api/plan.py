"""`plan_run`: what a run will need, from the model's config, before any weights are downloaded."""

import math
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig

from chunk_trl import objectives
from chunk_trl.api import leaving_no_trace
from chunk_trl.api.recipe import parse_for_task
from chunk_trl.errors import InputError, RunError
from chunk_trl.flag import flag
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.rows import read_rows
from chunk_trl.launch.scratch import load_config
from chunk_trl.launch.sizing import choose_for, job_of, machine_of
from chunk_trl.launch.tokenizer import load_tokenizer
from chunk_trl.models.precision import autocast_dtype, choose_precision
from chunk_trl.planner.choice import Choice
from chunk_trl.planner.job import ENGINES, Job, Machine
from chunk_trl.planner.plan import Plan
from chunk_trl.planner.trace import TraceError
from chunk_trl.reporting.failures import is_refusal
from chunk_trl.trainers.workload import asked_engine


@dataclass
class PlanArguments:
    task: str = flag("The recipe to plan for, such as dpo. Default: sft.", objectives.DEFAULT)
    num_gpus: int = flag("How many GPUs share the run, all in one host.", 1)
    engine: str | None = flag(
        "How they share it: ddp, zero1 to zero3, or fsdp2. Unset: ddp for several.", choices=ENGINES
    )
    json: bool = flag("Print one JSON object and nothing else.", False)


@leaving_no_trace()
def plan_run(model_name_or_path: str | os.PathLike[str] | PreTrainedConfig, **flags: Any) -> Plan:
    """Say what a run will need, and whether it fits.

    Args:
        model_name_or_path: a folder, a Hub id or a config. No weights are read.
        flags: those of `chunk-trl plan`. An amount of memory may be in bytes, and data a `datasets.Dataset`.

    Example:
        >>> plan = plan_run("Qwen/Qwen3-8B", gpu_memory="24GiB", max_length=2048, max_steps=1000)
        >>> plan.fits, plan.chunk_num, plan.device_peak_bytes
    """
    with ExitStack() as scratch:
        if isinstance(config := model_name_or_path, PreTrainedConfig):
            config.save_pretrained(model_name_or_path := scratch.enter_context(tempfile.TemporaryDirectory()))
        return make_plan(parse_for_task({"model_name_or_path": model_name_or_path, **flags}, "plan", PlanArguments))


def make_plan(flags: Flags) -> Plan:
    machine, args = _machine(flags), flags.training
    has_data = flags.data.dataset_name or flags.mixture.datasets
    if not has_data and (args.max_steps <= 0 or args.max_length is None):
        raise InputError("the plan needs the run's size. Give --dataset_name, or --max_length and --max_steps.")
    from_scratch = getattr(args, "from_scratch", False)
    needs_tokenizer = has_data or (from_scratch and args.tokenizer_name_or_path)
    tokenizer = load_tokenizer(flags) if needs_tokenizer else None
    config = load_config(flags, tokenizer) if from_scratch and tokenizer is not None else None

    def choose(train: Any, held_out: Any) -> Choice:
        job = job_of(flags, machine, train, held_out, config=config)
        if machine.gpu_bytes is not None and args.device.type != "cuda":
            job = _on_absent_gpu(flags, job)
        return choose_for(flags, job, machine)

    train = held_out = None
    if has_data:
        objective = objectives.get(flags.extra.task)
        assert objective.prepare and tokenizer is not None
        settings = objective.settings(args)
        prepared = read_rows(flags, objective.prepare, tokenizer, settings, plan=lambda rows: choose(rows, rows))
        train, held_out = prepared.train, prepared.eval
        for warning in prepared.inspection.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
    try:
        return Plan.of(choose(train, held_out), compare=True)
    except TraceError as error:
        if isinstance(error.__cause__, InputError) or is_refusal(error.__cause__):
            raise InputError(f"the run cannot start: {' '.join(str(error.__cause__).split())}") from error
        raise RunError(
            f"a step of {flags.model.model_name_or_path} cannot be traced ({error}). A recipe will still try to train "
            "it, with chunks sized from the weights alone."
        ) from error


def _machine(flags: Flags) -> Machine:
    machine, count = machine_of(flags), flags.extra.num_gpus
    engine = flags.extra.engine or asked_engine(flags.training, count)
    if count < 1:
        raise InputError(f"--num_gpus must be 1 or more, not {count}.")
    if count > 1 and machine.gpu_bytes is None:
        raise InputError(f"--num_gpus {count} needs --gpu_memory, such as 80GiB, as this machine has no GPU to ask.")
    if count > 1 and engine == "single":
        raise InputError(f"--engine single uses one GPU, not {count}. Use one of {', '.join(ENGINES[1:])}.")
    if machine.gpu_bytes is not None and flags.training.device.type != "cuda" and flags.run.host_memory is None:
        machine = replace(machine, host_bytes=math.inf)  # that card's host is not this one
    return replace(machine, engine=engine, devices=count, devices_per_host=count)


def _on_absent_gpu(flags: Flags, job: Job) -> Job:
    """The precision that a recipe would take on a card with bf16."""
    chosen = choose_precision("cuda", flags.given, native_bf16=True)
    job = replace(job, autocast=autocast_dtype(SimpleNamespace(**chosen)))
    asked = flags.given.get("dtype") or (flags.training.model_init_kwargs or {}).get("dtype")
    return job if asked else replace(job, dtype=getattr(torch, chosen["dtype"]))

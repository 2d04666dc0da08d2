"""`chunk-trl plan` and `plan_run`: what a run will need, from the model's config, before any weights are downloaded."""

import argparse
import json
import math
import os
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedConfig

import chunk_trl
from chunk_trl import data
from chunk_trl.errors import InputError, RunError
from chunk_trl.launch.flags import Flags, parse_flags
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

_TASKS = {
    "sft": ("ChunkSFTConfig", data.prepare_sft, data.sft_settings),
    "dpo": ("ChunkDPOConfig", data.prepare_dpo, data.dpo_settings),
    "pretrain": ("ChunkPretrainConfig", data.prepare_pretrain, data.pretrain_settings),
}


@dataclass
class PlanArguments:
    task: str = field(default="sft", metadata={"help": "The recipe to plan for.", "choices": list(_TASKS)})
    num_gpus: int = field(default=1, metadata={"help": "How many GPUs share the run, all in one host."})
    engine: str | None = field(
        default=None, metadata={"help": "How they share it. Unset: ddp for several.", "choices": list(ENGINES)}
    )
    json: bool = field(default=False, metadata={"help": "Print one JSON object and nothing else."})


def plan_run(model_name_or_path: str | os.PathLike[str] | PreTrainedConfig, **flags: Any) -> Plan:
    """Say what a run will need. The keywords are the flags of `chunk-trl plan`; an amount of memory may be in bytes.

    ```python
    plan = plan_run("Qwen/Qwen3-8B", gpu_memory="24GiB", max_length=2048, max_steps=1000, per_device_train_batch_size=1)
    print(plan.fits, plan.chunk_num, plan.device_peak_bytes)
    ```
    """
    with ExitStack() as scratch:
        if isinstance(config := model_name_or_path, PreTrainedConfig):
            config.save_pretrained(model_name_or_path := scratch.enter_context(tempfile.TemporaryDirectory()))
        given = {"model_name_or_path": model_name_or_path, **flags}
        return _plan(_parse([word for name, value in given.items() for word in _words(name, value)]))


def main(argv: list[str]) -> int:
    flags = _parse(argv)
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        plan = _plan(flags)
    print(json.dumps(plan.to_json()) if flags.extra.json else plan)
    return 0 if plan.fits else 1


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)]
    return [] if value is None else [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]


def _parse(argv: list[str]) -> Flags:
    # The task decides which flags exist, so it is read before them.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--task", nargs="?")
    task = early.parse_known_args(argv)[0].task
    task = task if task in _TASKS else "sft"
    flags = parse_flags(getattr(chunk_trl, _TASKS[task][0]), argv, prog="chunk-trl plan", extra=PlanArguments)
    if flags.extra.task != task:
        raise InputError(f"Give --task {flags.extra.task} on the command line: it decides which keys a YAML file has.")
    return flags


def _plan(flags: Flags) -> Plan:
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
        _, prepare, settings = _TASKS[flags.extra.task]
        prepared = read_rows(flags, prepare, tokenizer, settings(args), plan=lambda rows: choose(rows, rows))  # type: ignore[arg-type]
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

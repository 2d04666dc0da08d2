"""Describes a run to the planner: its arguments and its data's batches as a `Job`, and this machine as a `Machine`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import TrainingArguments

from chunk_trl.chunking.assist.choice import FULL, LEAST_DEPTH, depth_with
from chunk_trl.chunking.streaming.tensor import Streamed
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.errors import InputError
from chunk_trl.models.precision import autocast_dtype
from chunk_trl.planner.host import card_memory, host_memory
from chunk_trl.planner.job import Batch, Generation, Job, Machine, RowOfImages
from chunk_trl.planner.objective import ObjectiveShape, objective_of
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.callbacks.held_out import held_out_interval
from chunk_trl.trainers.images import rows_of_images

_USUAL_LENGTH = 1024  # of a stream's rows, when no max_length bounds them
_ROWS_SAMPLED = 256
_CUDNN_MULTIPLE = 128

LOW_RANK_RUN_TOKENS, TINY_BATCH_TOKENS = 32_000, 200


@dataclass(frozen=True)
class Lengths:
    count: int | None
    tokens: np.ndarray  # in the longest sequence of every row, or of a sample
    targets: np.ndarray | None = None  # likewise, in the labels
    scored: float | None = None  # tokens of a sequence that the loss is taken on, on average
    joined: np.ndarray | None = None  # in a pair that has its prompt once
    most_images: RowOfImages | None = None
    usual_images: RowOfImages | None = None


def read_lengths(args: TrainingArguments, objective: ObjectiveShape, data: Any) -> Lengths:
    most, usual = rows_of_images(data)
    return replace(_token_lengths(args, objective, data), most_images=most, usual_images=usual)


def _token_lengths(args: TrainingArguments, objective: ObjectiveShape, data: Any) -> Lengths:
    limit = getattr(args, "max_length", None)
    count = len(data) if isinstance(data, Sized) else None
    found = [[_column(data, name) for name in names] for names in objective.columns]
    if any(part is None for parts in found for part in parts):
        return Lengths(count, np.array([limit or _USUAL_LENGTH]))
    sequences = np.array(found)  # sequence, column, row
    tokens = sequences.sum(1).max(0)
    if sequences.shape[1] > 1:  # a prompt and its answers
        joined = (sequences[0, 0] + sequences[:, 1].sum(0)).clip(0, limit and len(sequences) * limit)
        return Lengths(count, tokens.clip(0, limit), None, float(sequences[:, 1].mean()), joined)
    share = _scored_share(data)
    if limit and count and getattr(args, "packing", False):
        count, tokens = math.ceil(count * tokens.mean() / limit), np.array([min(limit, tokens.sum())])
        return Lengths(count, tokens, scored=share * tokens.mean())
    return Lengths(count, tokens := tokens.clip(0, limit), _column(data, "labels"), share * tokens.mean())


def largest_batch(args: TrainingArguments, lengths: Lengths, rows: int, attention: str | None) -> Batch:
    packs_whole_rows = getattr(args, "packing", False) and args.packing_strategy.startswith("bfd")
    flattened = bool(getattr(args, "padding_free", False) or packs_whole_rows)
    longest = np.sort(lengths.tokens)[-rows:]
    length = longest.mean() if flattened else longest.max()  # padding makes every row as long as the longest
    length = max(2, int(_padded(args, length, attention)))
    target_length = length if lengths.targets is None else int(lengths.targets.max())
    return Batch(min(rows, lengths.count or rows), length, target_length, flattened, images=lengths.most_images)


def usual_batch(
    args: TrainingArguments, lengths: Lengths, largest: Batch, attention: str | None, shares_prompts: bool
) -> Batch:
    """A pair that shares its prompt is taken as two sequences of half its length."""
    drawn = 1 if largest.flattened or args.train_sampling_strategy == "group_by_length" else largest.rows
    length = _mean_longest(_padded(args, lengths.tokens, attention), drawn)
    if shares_prompts and lengths.joined is not None:
        length = min(length, _mean_longest(_padded(args, lengths.joined, attention), drawn) // 2)
    length = max(2, length)
    target_length = length if lengths.targets is None else _mean_longest(lengths.targets, drawn)
    scored = min(1.0, (lengths.scored or length) / length)
    return replace(largest, length=length, target_length=target_length, scored=scored, images=lengths.usual_images)


def column_names(data: Any) -> Collection[str]:
    if isinstance(data, Sequence) and data and isinstance(data[0], Mapping):
        return data[0].keys()
    return getattr(data, "column_names", None) or ()


def _padded(args: TrainingArguments, length: Any, attention: str | None) -> Any:
    multiple = getattr(args, "pad_to_multiple_of", None) or 1
    if multiple == "auto":  # on an H100 or a B200, TRL's configs leave it to the trainer, which comes after the plan
        multiple = _CUDNN_MULTIPLE if attention in (None, "sdpa") else 1
    return np.ceil(length / multiple) * multiple


def _mean_longest(lengths: np.ndarray, drawn: int) -> int:
    """What the longest of so many random rows is, on average."""
    return round(float(np.sort(lengths) @ np.diff(np.linspace(0, 1, len(lengths) + 1) ** drawn)))


def _scored_share(data: Any) -> float:
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        labels = [np.asarray(data[place]["labels"]) for place in _sample(data, _ROWS_SAMPLED // 4)]
        return sum(int((row != -100).sum()) for row in labels) / sum(map(len, labels))
    return 1.0


def _column(data: Any, name: str) -> np.ndarray | None:
    """The lengths of one column's lists, or None if that cannot be told without reading a stream."""
    with suppress(LookupError, TypeError, ValueError, NotImplementedError):
        if isinstance(data, Dataset) and name in data.column_names:
            batches = data.select_columns(name).with_format("arrow").iter(batch_size=10_000)
            return np.concatenate([pc.list_value_length(batch[name]).to_numpy() for batch in batches])
        if isinstance(data, Sized) and len(data) and not isinstance(data, torch.utils.data.IterableDataset):
            return np.array([len(data[place][name]) for place in _sample(data, _ROWS_SAMPLED)])  # type: ignore[index]
    return None


def _sample(data: Sized, rows: int) -> range:
    return range(0, len(data), max(1, len(data) // rows))


def describe_machine(args: TrainingArguments, *loaded: Any) -> Machine:
    """With several processes, all must ask, and all get the least that any has: they need the same plan.

    `loaded` are the run's models, where they may be on the card already.
    """
    weights = (weight for model in loaded if model is not None for weight in model.parameters())
    on_card = sum(weight.nbytes for weight in weights if weight.is_cuda and not isinstance(weight, Streamed))
    card = card_memory(args.device, on_card) if args.device.type == "cuda" else 0
    sizes = torch.tensor([host_memory(), card])
    if args.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.all_reduce(sizes := sizes.to(args.device), torch.distributed.ReduceOp.MIN)
    return Machine(
        host_bytes=int(sizes[0]),
        gpu_bytes=int(sizes[1]) or None,
        engine=asked_engine(args, args.world_size),
        devices=args.world_size,
        device=str(args.device),
        devices_per_host=int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if args.world_size > 1 else 1,
    )


def asked_engine(args: TrainingArguments, devices: int) -> str:
    """What the arguments or the launcher ask for, which a plan needs before there is a trainer to run it."""
    if stage := getattr(args.deepspeed_plugin, "zero_stage", None):
        return f"zero{stage}"
    if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        return "fsdp2"
    return "ddp" if devices > 1 else "single"


def describe_job(
    args: TrainingArguments,
    config: Any,
    train: Any,
    held_out: Any,
    devices: int,
    steps: int | None = None,
    attention: str | None = None,
) -> Job:
    """All that the arguments and the data decide. Without data, every row is taken to have `max_length` tokens."""
    objective = objective_of(args, column_names(train))
    lengths = read_lengths(args, objective, train)
    held_out = next(iter(held_out.values()), None) if isinstance(held_out, Mapping) else held_out
    held_lengths = read_lengths(args, objective, held_out) if held_out is not None or train is None else None
    generation = _generation(args, lengths, held_lengths, devices) if objective.generates else None
    if generation:
        lengths = _answered(args, lengths, generation, devices)
    steps = steps or _steps(args, lengths.count, devices)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
    batch = largest_batch(args, lengths, args.per_device_train_batch_size, attention)
    batch_tokens = None if args.chunk_batch_tokens == AUTO else args.chunk_batch_tokens
    shares_prompts = objective.shares_prompts and _shares_prompts(args, config, attention)
    tokens = max(1, int(rows * lengths.tokens.mean() * objective.sequences))
    keeps_reference = getattr(args, "keeps_reference", False)
    job = Job(
        config=config,
        batch=batch,
        usual=usual_batch(args, lengths, batch, attention, shares_prompts),
        steps=steps,
        tokens_per_step=tokens,
        held_out=largest_batch(args, held_lengths, args.per_device_eval_batch_size, attention)
        if held_lengths and not generation
        else None,
        generation=generation,
        streams_teacher=bool(getattr(args, "stream_teacher", None)),
        streams_reference=keeps_reference and can_stream_reference(args),
        reference_model=keeps_reference and not can_stream_reference(args),
        objective=objective,
        dropout=not getattr(args, "disable_dropout", False),
        autocast=autocast_dtype(args),
        attention=attention,
        optimizer=optimizer_name(args),
        accumulation=args.gradient_accumulation_steps,
        checkpoints=_checkpoints(args, steps),
        chunked=args.chunk_tuning,
        chunk_num=None if args.chunk_num == AUTO else args.chunk_num,
        interval=None if args.chunk_update_interval == AUTO else args.chunk_update_interval,
        state=None if args.chunk_state == AUTO else args.chunk_state,
        strategy=args.chunk_strategy,
        assist_rank=args.chunk_assist_rank,
        suits_full_assist=suits_full_assist(args, steps, tokens * devices),
        depth=objective.depth if objective.depth and args.chunk_depth == AUTO else depth_with(FULL, args.chunk_depth),
        batch_tokens=batch_tokens if objective.regroups and not batch.images else 0,
        train_towers=getattr(args, "train_towers", "none") if batch.images else "none",
        checkpointing=bool(args.activation_checkpointing),
        checkpointing_options=args.activation_checkpointing_kwargs or {},
        weights=DEVICE if args.chunk_weights == AUTO else args.chunk_weights,
        kept_bytes=args.kept_weight_bytes,
        replay_share=0 if getattr(args, "from_scratch", False) else getattr(args, "replay_share", None) or 0,
        must_replay=getattr(args, "replays_by_request", False),
        on_gpu=args.device.type != "cpu",
        devices=devices,
    )
    job = replace(job, evaluations=_evaluations(args, job, lengths, held_lengths, devices))
    return replace(job, scored_batches=float(_scored_batches(args, job, lengths, held_lengths, devices)))


def can_stay_in_files(args: Any) -> bool:
    """Whether a frozen model can be read from its files, layer by layer."""
    return asked_engine(args, args.world_size) in ("single", "ddp") and args.device.type in ("cpu", "cuda")


def can_stream_reference(args: Any) -> bool:
    """Whether a reference can stay in its files. TRL's own copy must serve where it is to move, or to be sharded."""
    return args.chunk_tuning and not getattr(args, "sync_ref_model", False) and can_stay_in_files(args)


def _generation(args: Any, train: Lengths, held_out: Lengths | None, devices: int) -> Generation:
    """`train` and `held_out` are the prompts'."""
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
    answers = (getattr(args, "generation_batch_size", None) or rows * args.world_size) // args.world_size
    per_step = rows / (answers * getattr(args, "num_iterations", 1))
    most = max(answers, args.eval_batch_size if held_out else 0)
    return Generation(
        answers=answers,
        at_once=min(most, getattr(args, "answers_at_once", None) or most),
        group=getattr(args, "num_generations", 1),
        prompt_length=int(max(each.tokens.max() for each in (train, held_out) if each)),
        answer_length=args.max_completion_length or _USUAL_LENGTH,
        per_step=per_step,
        held_out=math.ceil((held_out.count or 1) / devices) if held_out else 0,
        is_scored=getattr(args, "keeps_reference", False) or per_step < 1,
    )


def _answered(args: Any, prompts: Lengths, generation: Generation, devices: int) -> Lengths:
    """The rows that an epoch learns from, each with an answer of the full length. A last, short batch is left out."""
    answers = generation.answers * devices
    generations = prompts.count and max(1, prompts.count * generation.group // answers)
    count = generations and generations * answers * getattr(args, "num_iterations", 1)
    return Lengths(count, prompts.tokens + generation.answer_length, scored=generation.answer_length)


def optimizer_name(args: TrainingArguments) -> str:
    return getattr(args.optim, "value", args.optim)


def suits_full_assist(args: TrainingArguments, steps: int, tokens: int, optimizer_cls_and_kwargs: Any = None) -> bool:
    """The full-rank assist takes steps of the size that Adam's have at the same rate. `tokens` are those of a step.

    A short run needs few directions, and the low-rank assist's long steps find them sooner, unless a batch is tiny.
    """
    if args.chunk_depth not in (AUTO, LEAST_DEPTH):
        return True
    optimizer = optimizer_cls_and_kwargs[0].__name__ if optimizer_cls_and_kwargs else optimizer_name(args)
    objective = objective_of(args)
    is_short = steps * tokens <= LOW_RANK_RUN_TOKENS and tokens >= TINY_BATCH_TOKENS and not objective.generates
    return objective.full_rank_assist and "adam" in optimizer.lower() and not is_short


def _evaluations(args: TrainingArguments, job: Job, train: Lengths, held_out: Lengths | None, devices: int) -> int:
    if not (held_out and held_out.count):
        return 0
    rows = job.accumulation * args.per_device_train_batch_size * devices
    epochs = math.ceil(job.steps * rows / train.count) if train.count else 1
    checks = {"epoch": epochs, "steps": job.steps // _every(args.eval_steps or 1, job.steps)}.get(args.eval_strategy)
    if checks is None:  # as a recipe spaces them
        checks = round(job.steps / held_out_interval(job.steps, rows, epochs, held_out.count))
    return 1 + max(1, checks)


def _scored_batches(args: TrainingArguments, job: Job, train: Lengths, held_out: Lengths | None, devices: int) -> float:
    """How many of the training's batches the reference pass and the evaluations come to, on one device."""
    rows = args.per_device_train_batch_size * devices
    trained = job.steps * job.accumulation
    is_once = job.chunked or getattr(args, "precompute_ref_log_probs", False)
    reference = (train.count / rows if train.count else trained) if job.objective.has_reference and is_once else 0
    if not (held_out and held_out.count):
        return reference
    passes = job.evaluations + bool(reference)
    return reference + passes * held_out.count * held_out.tokens.mean() / train.tokens.mean() / rows


def _shares_prompts(args: TrainingArguments, config: Any, attention: str | None) -> bool:
    from chunk_trl.trainers.dpo.pairs import FAMILIES  # that package imports this module

    return args.chunk_tuning and attention in (None, "sdpa") and getattr(config, "model_type", None) in FAMILIES


def _every(setting: float, steps: int) -> int:
    """`eval_steps` and `save_steps` are a count, or a share of the run."""
    return max(1, int(setting) if setting >= 1 else math.ceil(setting * steps))


def _steps(args: TrainingArguments, rows: int | None, devices: int) -> int:
    if args.max_steps > 0:
        return args.max_steps
    if rows is None:
        raise InputError("the data is a stream, which has no length, so the run needs --max_steps.")
    batches = rows / (args.per_device_train_batch_size * devices)
    batches = math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)
    return math.ceil(args.num_train_epochs * max(1, math.ceil(batches / args.gradient_accumulation_steps)))


def _checkpoints(args: TrainingArguments, steps: int) -> int:
    if args.save_strategy == "no":
        return 0
    count = math.ceil(args.num_train_epochs)
    if args.save_strategy == "steps":
        count = math.ceil(steps / _every(args.save_steps, steps))
    # The oldest is deleted only once the newest is whole.
    return min(count, args.save_total_limit + 1) if args.save_total_limit else count

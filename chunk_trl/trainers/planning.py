"""Puts a trainer whose model is loaded to the planner, and makes its answer the engine's plan."""

import warnings
from contextlib import suppress
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from chunk_trl.chunking.assist.choice import FULL, LEAST_DEPTH, AssistRank, assist_rank
from chunk_trl.chunking.needed import is_adapter
from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.snapshot import Snapshot
from chunk_trl.errors import InputError, RunError
from chunk_trl.models.split_weights import full_shape
from chunk_trl.planner import needs
from chunk_trl.planner.choice import (
    ASSISTED_CHUNKS,
    AUTO_STATE,
    MOST_CHUNKS,
    Choice,
    activations_are_negligible,
    choose,
    interval_for,
    require_chunks,
    state_is_negligible,
    untraced_chunks,
    wanted_rows,
)
from chunk_trl.planner.job import Job, Machine, Teacher
from chunk_trl.planner.plan import Plan
from chunk_trl.planner.simulation.work import fewest_chunks
from chunk_trl.planner.trace import TraceError
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.workload import describe_job, describe_machine, optimizer_name, suits_full_assist

_FIELDS = {
    "chunk_num": "chunk_num",
    "chunk_update_interval": "interval",
    "chunk_strategy": "strategy",
    "chunk_order": "order",
    "chunk_state": "state",
    "chunk_assist_rank": "assist_rank",
}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    weights = model.named_parameters()
    return {name: weight for name, weight in weights if weight.requires_grad and full_shape(weight).numel()}


def count_chunks(trainer: Trainer) -> int:
    args, sizes = trainer.args, needs.sizes_of(trainer.model)
    if args.chunk_num != AUTO:
        require_chunks(optimizer_name(args), sizes.trainable, args.chunk_num)
        return args.chunk_num
    least = fewest_chunks(optimizer_name(args), sizes.trainable)
    if is_adapter(trainer.model) or state_is_negligible(machine := _machine(trainer), sizes):
        return least
    if choice := _traced_choice(trainer):
        return choice.chunk_num
    return max(least, untraced_chunks(machine, sizes, assisted=choose_assist(trainer, ASSISTED_CHUNKS) == FULL))


def choose_assist(trainer: Trainer, chunk_num: int) -> AssistRank:
    asked, adapter = trainer.args.chunk_assist_rank, is_adapter(trainer.model)
    suits_full = (
        asked == AUTO and chunk_num > 1 and not adapter and _suits_full_assist(trainer, job_of_trainer(trainer))
    )
    return assist_rank(asked, chunk_num, adapter=adapter, suits_full=suits_full)


def _suits_full_assist(trainer: Trainer, job: Job) -> bool:
    args = trainer.args
    return suits_full_assist(args, job.steps, job.tokens_per_step * args.world_size, trainer.optimizer_cls_and_kwargs)


def plan_chunks(trainer: Trainer, steps: int) -> ChunkPlan:
    args, sizes = trainer.args, needs.sizes_of(trainer.model)
    chunk_num, interval, weights = count_chunks(trainer), args.chunk_update_interval, sizes.trainable
    if chunk_num > weights:
        raise InputError(f"chunk_num is {chunk_num:,}, but only {weights:,} weights are trainable; lower it.")
    choice = _traced_choice(trainer) if args.chunk_num == AUTO and chunk_num > 1 else None
    if choice and not choice.has_room:
        raise RunError(f"{Plan.of(choice).verdict()}\nTo train all the same, set chunk_num to a number.")
    rank = choose_assist(trainer, chunk_num)
    if steps < chunk_num and rank != FULL and AUTO in (args.chunk_num, interval):
        source = "fit this memory" if args.chunk_num == AUTO else "were asked for"
        raise InputError(
            f"{chunk_num} chunks {source}, and each needs a step, but the run has only {steps}. Train for at least "
            f"{chunk_num} steps (max_steps, more epochs or a smaller batch), or set chunk_num to {steps} or less."
        )
    if interval == AUTO:
        interval = needs.usual_visit(steps, chunk_num)
        if args.chunk_state not in (AUTO, AUTO_STATE):  # only then does it depend on the data
            interval = interval_for(replace(job_of_trainer(trainer), steps=steps), _machine(trainer), sizes, chunk_num)
    plan = ChunkPlan(
        chunk_num=chunk_num,
        interval=interval,
        strategy=args.chunk_strategy,
        order=args.chunk_order,
        state=AUTO_STATE if args.chunk_state == AUTO else args.chunk_state,
        assist_rank=rank,
        seed=args.seed,
        steps=steps,
        weights=weights,
        chunk_depth=1.0 if chunk_num == 1 else LEAST_DEPTH,
    )
    return _with_passes(trainer, plan)


def _with_passes(trainer: Trainer, plan: ChunkPlan) -> ChunkPlan:
    """The full-rank assist's depth, the most tokens in a pass, and the layers that are not recomputed."""
    if plan.assist_rank != FULL:
        return plan
    args, job, sizes = trainer.args, job_of_trainer(trainer), needs.sizes_of(trainer.model)
    plan = replace(plan, chunk_depth=job.depth)
    if args.kept_layers is not None:  # a recipe has planned
        return replace(plan, batch_tokens=job.batch_tokens or 0, kept_layers=args.kept_layers)
    tokens = job.batch_tokens or job.tokens_in_pass(wanted_rows(job), job.replay)
    if activations_are_negligible(job, _machine(trainer), sizes, tokens):
        return replace(plan, batch_tokens=tokens, kept_layers=sizes.layers * _may_keep_layers(args))
    is_settled = tokens <= job.row_tokens and not _may_keep_layers(args)
    if not is_settled and (choice := _traced_choice(trainer)):
        return replace(plan, batch_tokens=choice.batch_tokens, kept_layers=choice.kept_layers)
    return replace(plan, batch_tokens=job.batch_tokens or min(tokens, job.batch.rows * job.row_tokens))


def _may_keep_layers(args: TrainingArguments) -> bool:
    """TRL's default is to recompute every layer. A card's memory has no other use, where a host's has."""
    return args.checkpointing_is_unset and args.device.type == "cuda"


def _machine(trainer: Trainer) -> Machine:
    return describe_machine(trainer.args, trainer.model, getattr(trainer, "ref_model", None))


def job_of_trainer(trainer: Trainer) -> Job:
    args, config = trainer.args, getattr(trainer.model, "config", None)
    # Only a stream without max_steps has no length, and the stock trainer has its own words for that.
    with suppress(InputError):
        return describe_job(args, config, trainer.train_dataset, trainer.eval_dataset, args.world_size)
    return describe_job(args, config, trainer.train_dataset, trainer.eval_dataset, args.world_size, MOST_CHUNKS)


def _traced_choice(trainer: Trainer) -> Choice | None:
    """Of a weightless twin of the trainer's model. It is asked for more than once, so the trainer keeps it."""
    model = trainer.model
    if not isinstance(model, PreTrainedModel):
        return None
    job = job_of_trainer(trainer)
    job = replace(
        job,
        suits_full_assist=_suits_full_assist(trainer, job),
        build=type(model)._from_config,
        dtype=model.dtype,
        attention=model.config._attn_implementation,
        frozen=frozenset(name for name, weight in model.named_parameters() if not weight.requires_grad),
        reference_model=getattr(trainer, "ref_model", None) is not None and not job.streams_reference,
        teachers=tuple(
            Teacher(each.config, each.dtype, is_on_card=each.device.type == "cuda" and not job.streams_teacher)
            for each in map(trainer.accelerator.unwrap_model, getattr(trainer, "teacher_models", {}).values())
        ),
        weights=trainer.chunk_weights,
    )
    if job.checkpointing and _may_keep_layers(trainer.args):
        job = replace(job, checkpointing=None)
    asked: tuple[Job, Machine] = job, _machine(trainer)
    if getattr(trainer, "_traced", (None,))[0] != asked:
        trainer._traced = asked, None
        with suppress(TraceError):
            trainer._traced = asked, choose(*asked)
    return trainer._traced[1]


def resumed_plan(trainer: Trainer, steps: int, snapshot: Snapshot) -> ChunkPlan:
    """The checkpoint's own plan, whatever `auto` would mean on this machine."""
    args, model, plan = trainer.args, trainer.model, replace(snapshot.plan, steps=steps)
    shapes = {name: list(full_shape(weight)) for name, weight in trainable(model).items()}
    if shapes != snapshot.shapes or set(snapshot.order) != dict(model.named_parameters()).keys():
        raise InputError(
            f"{snapshot.checkpoint} was trained with other weights than this model's trainable ones. Resume with the "
            "same model and frozen layers, or start a new run with the checkpoint as its model."
        )
    for flag, name in _FIELDS.items():
        asked = getattr(args, flag)
        if name == "assist_rank" and asked != AUTO:
            asked = AUTO if asked == FULL and snapshot.lacked_full_assist else choose_assist(trainer, plan.chunk_num)
        if asked not in (AUTO, saved := getattr(snapshot.plan, name)):
            raise InputError(
                f"{snapshot.checkpoint} was trained with {flag}={saved}, not {asked}. Resume with {flag}={saved}, or "
                "start a new run with the checkpoint as its model."
            )
    if snapshot.has_earlier_assist:
        warnings.warn(
            f"{snapshot.checkpoint} is of an earlier release. It goes on with its weights, its optimizer's state and "
            "its place in the run, and with this release's full-rank assist, whose running sizes start afresh.",
            stacklevel=2,
        )
        return _with_passes(trainer, plan)
    if plan.assist_rank != FULL:
        return plan
    # Nothing that is stored depends on these, so a run may go on with others, on a smaller card for one.
    asked = {"chunk_depth": args.chunk_depth, "batch_tokens": args.chunk_batch_tokens}
    changes = {name: value for name, value in asked.items() if value != AUTO}
    return replace(plan, **changes, kept_layers=plan.kept_layers * args.checkpointing_is_unset)


def warn_of_unfinished_cycle(plan: ChunkPlan) -> None:
    if plan.assist_rank != FULL and (unvisited := plan.chunk_num - len(plan.visited(plan.steps))):
        warnings.warn(
            f"{unvisited / plan.chunk_num:.1%} of the weights will be left untrained: a cycle of {plan.chunk_num} "
            f"chunks at chunk_update_interval={plan.interval} takes {plan.cycle_steps} steps, and the run has "
            f"{plan.steps}. Train for longer, or lower chunk_num or chunk_update_interval.",
            stacklevel=2,
        )

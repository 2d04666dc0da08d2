"""The full-rank assist in each of two processes. The tests do the same in one process, or under DDP, and compare."""

import json
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import TrainerCallback

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer
from chunk_trl.chunking.assist import full_rank
from chunk_trl.chunking.assist.reduction import Reduction
from chunk_trl.chunking.gradients import head, sites
from chunk_trl.models.split_weights import is_partitioned
from chunk_trl.planner import replay as planned_replay
from tests.chunk_runs import make_trainer
from tests.parallel.processes import engine_settings
from tests.parallel.scenarios import RUN, make_pairs, train
from tests.tiny import tiny_model

DEFAULT = dict(RUN, chunk_assist_rank="auto", learning_rate=1e-3, max_steps=7, logging_steps=1)
DEFAULT["router_aux_loss_coef"] = 0.0  # each process would balance its own rows, as in the stock trainer
SAVING = dict(DEFAULT, save_strategy="steps", save_steps=5)
SHORT = dict(DEFAULT, max_steps=4, chunk_update_interval=1)
DPO = dict(SHORT, kind=(ChunkDPOTrainer, ChunkDPOConfig), rows=make_pairs(), chunk_assist_rank="full")
SPOILED_STEP = 2


class Spoil(TrainerCallback):
    """One step's hidden states overflow, in the last process alone."""

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == SPOILED_STEP - 1 and args.process_index == args.world_size - 1:
            self.hook = model.model.layers[-1].mlp.register_forward_hook(lambda _, __, states: states * torch.inf)

    def on_step_end(self, *_, **__):
        if hook := vars(self).pop("hook", None):
            hook.remove()


def releasing(engine):
    """By default ZeRO-3 would keep all of a tiny model's weights gathered."""
    if engine != "zero3":
        return {}
    config = json.loads(Path(engine_settings(engine)["deepspeed"]).read_text())
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 16, "stage3_max_reuse_distance": 0}
    return {"deepspeed": config}


def take_only_real_gradients(site, weight, take=sites.Site.take_gradient):
    """Older torch calls no hook for a weight that autograd has no gradient for, such as the head."""
    if weight.grad is not None:
        take(site, weight)


def everything(engine, folder):
    # Made ahead, since a model that is built after a ZeRO-3 configuration starts as shards, with other random values.
    tied = [tiny_model("llama_tied") for _ in range(8)]
    others = {family: tiny_model(family) for family in ("mixtral", "gpt2", "llama")}
    wide = [tiny_model("llama_tied", hidden_size=32, num_hidden_layers=2) for _ in range(2)]
    runs = {}

    def run(name, model, resume=None, **settings):
        runs[name] = train(model, folder / name, engine, resume, **settings)

    if engine:
        replay = SAVING | releasing(engine) | dict(replay_share=0.5, max_steps=4, save_steps=3)
        with patch.object(planned_replay, "CPU_SHRINK", 2), patch.object(planned_replay, "FEWEST_SAMPLES", 2):
            run("replay", wide.pop(), **replay)
            run("replay resumed", wide.pop(), folder / "replay" / "checkpoint-3", **replay)
    run("tied", tied.pop(), **SAVING)
    run("resumed", tied.pop(), folder / "tied" / "checkpoint-5", **SAVING)
    run("experts", others["mixtral"], **SHORT, **releasing(engine))
    run("dpo", tied.pop(), **DPO)
    with warnings.catch_warnings(record=True, action="always") as warned:
        run("spoiled", tied.pop(), parts={"callbacks": [Spoil()]}, **SHORT)
    runs["spoiled"]["warnings"] = [str(warning.message) for warning in warned]
    # As in a large model: blocks of rows, which straddle the shards, and logits that are computed again.
    with patch.object(full_rank, "BLOCK", 1000), patch.object(head, "CPU_TILING", replace(head.CPU_TILING, kept=0)):
        blocks = dict(SHORT, chunk_batch_tokens=0, activation_checkpointing=True, **releasing(engine))
        run("turned blocks", others["gpt2"], **blocks)
        with patch.object(sites.Site, "take_gradient", take_only_real_gradients):
            run("late blocks", others["llama"], **blocks)

    # One process has all rows in one pass, and two make several, so only a run that hardly moves can be compared.
    still = dict(learning_rate=1e-9, max_steps=2, per_device_train_batch_size=3 if engine else 6)
    run("still sft", tied.pop(), **SHORT | still, chunk_batch_tokens=24 if engine else 0)
    run("still dpo", tied.pop(), **DPO | still, chunk_batch_tokens=64 if engine else 0)
    if engine:
        whole_steps = dict(gradient_accumulation_steps=1, per_device_train_batch_size=5, activation_checkpointing=True)
        run("split", tied.pop(), **SHORT | whole_steps | releasing(engine), chunk_batch_tokens=48)
    return runs


def default_rate(engine, folder):
    """Of the model in `folder`, which is loaded as the engine would have it, and whether that was in parts."""
    settings = dict(SHORT, learning_rate=None, per_device_train_batch_size=2 if engine else 4, max_steps=1)
    trainer = make_trainer(str(folder), folder / str(engine), **settings, **engine_settings(engine))
    in_parts = is_partitioned(trainer.model.lm_head.weight)
    trainer.train()
    return trainer.args.learning_rate, in_parts


def mixed_precision(engine, folder, dtype, precision):
    models = [tiny_model("llama").to(dtype) for _ in range(2)]
    settings = SAVING | releasing(engine) | {precision: True}
    if precision == "fp16":  # the scale doubles at every step
        settings["deepspeed"] = json.loads(Path(engine_settings(engine)["deepspeed"]).read_text())
        settings["deepspeed"]["fp16"] |= {"initial_scale_power": 6, "loss_scale_window": 1}
    unbroken = train(models.pop(), folder / "unbroken", engine, **settings)
    return unbroken, train(models.pop(), folder / "resumed", engine, folder / "unbroken" / "checkpoint-5", **settings)


def reductions(engine, folder):
    """How often a step of four micro-batches averages the head's gradient and the slots', by `chunk_batch_tokens`."""
    counts, average = {}, Reduction.average

    class Count(TrainerCallback):
        def on_train_begin(self, *_, **__):
            def hook(state, bucket):
                counts[tokens]["slots"] += bucket.is_last()
                return allreduce_hook(None, bucket)

            trainer.model_wrapped.register_comm_hook(None, hook)

    def counted(reduction, gradient):
        counts[tokens]["head"] += gradient.shape == trainer.model.lm_head.weight.shape
        return average(reduction, gradient)

    for tokens in ("auto", 0):
        counts[tokens] = Counter()
        settings = dict(SHORT, max_steps=1, gradient_accumulation_steps=4, chunk_batch_tokens=tokens)
        trainer = make_trainer(tiny_model("llama_tied"), folder, parts={"callbacks": [Count()]}, **settings)
        with patch.object(Reduction, "average", counted):
            trainer.train()
    return counts

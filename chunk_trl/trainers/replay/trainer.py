"""`Replay`: adds stored samples of the starting model to each step, where they hold the model to its base."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from datasets import IterableDataset
from torch import Tensor
from transformers import TrainerCallback, TrainerState, TrainingArguments

from chunk_trl.chunking.gradients.divergence import HELD, Held
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.chunking.shrinking import Shrinker, shrunk_layers
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.data.replay_rows import Given, read_replay_rows
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import InputError, RunError
from chunk_trl.models.adapted import active_config
from chunk_trl.models.own_class import context_length
from chunk_trl.planner.job import Job
from chunk_trl.planner.replay import FEWEST_SAMPLES, ReplayPlan
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.checkpoints.digests import STREAM_ROWS, digest_value, digest_weights
from chunk_trl.trainers.dpo.reference import CACHE_FOLDER, scoring
from chunk_trl.trainers.planning import job_of_trainer
from chunk_trl.trainers.rates import choose_learning_rate
from chunk_trl.trainers.replay.samples import Samples
from chunk_trl.trainers.replay.sampling import Author, plain_text
from chunk_trl.trainers.token_batches import Batch, Pass, Sequences, regroup

CHECKPOINT_FILE = "replay.safetensors"
STRENGTH = 4.0  # of the shrinking
_BEST_ADAPTER_RATE = 1e-3
_LEAST_RATE = 0.5  # samples a step; a rarer one weighs no more, or it would jolt its step
_TOO_SHORT = "off, since the run is too short to pay for the sampling"

_Trainer: Any = object  # stands for the trainer that follows


class Replay(_Trainer):
    """The samples join the step's rows as they are regrouped. Our head gives their gradient, and no part of the loss.

    Once training has begun, `replay_share` is what the field came to, and `replay_note` says so in words.
    """

    replay_plan: ReplayPlan | None = None
    replay_note = "off"
    replay_share = 0.0
    _samples: Samples | None = None
    _directions: dict[str, Tensor] | None = None  # a checkpoint's
    _passes: list[Pass] | None
    _total_train_tokens: int

    def _before_optimizer(self, steps: int, checkpoint: Path | None) -> None:
        self.replay_plan, self.replay_share, self.replay_note, self._samples = None, 0.0, "off", None
        self._end_replay()
        self._close_engine()  # `auto_find_batch_size` starts over while the engine holds the weights
        stored = checkpoint / CHECKPOINT_FILE if checkpoint else None
        if self.args.replay_share or (self.args.replay_share is None and stored and stored.is_file()):
            self._settle_replay(steps, stored)
        super()._before_optimizer(steps, checkpoint)

    def _after_last_step(self) -> None:
        self._end_replay()
        super()._after_last_step()

    def _end_replay(self) -> None:
        self.checkpoint_files.pop(CHECKPOINT_FILE, None)
        self.pop_callback(Shrinking)

    def _settle_replay(self, steps: int, stored: Path | None) -> None:
        args = self.args
        if stored and not stored.is_file():
            self.replay_note = "off, as in the checkpoint"
            if args.replays_by_request:
                self._note(f"{stored.parent.name} was trained without replay, so the run goes on without.")
            return
        layout = self._sequence_layout(mixed=True)
        if obstacle := self._obstacle(layout):
            if args.replays_by_request or stored:
                raise InputError(f"Replay does not work {obstacle}. Set replay_share to 0.")
            self.replay_note = f"off, since it does not work {obstacle}"
            return
        job = self._replay_job(steps)
        if stored:
            self._samples, self._directions, notes = Samples.read(stored)
            self.replay_plan = ReplayPlan(**notes["plan"])
            if args.replay_share not in (None, AUTO, notes["share"]) and job.replay and self.replay_plan.tokens:
                self._note(f"Compared with {stored.parent.name}, replay_share is now {args.replay_share}.")
                self.replay_plan = replace(self.replay_plan, tokens=job.replay.tokens, weight=job.replay.weight)
        elif job.replay:
            self.replay_plan, self._directions = job.replay, None
            name = args.replay_dataset_name
            self._given = read_replay_rows(name, args.seed) if name else []
            self._strength = STRENGTH * min(1.0, self._rate_over_best()) ** 2
            if job.replay.samples:
                self._cache = self._cache_path(job.replay, self._given)
            else:
                room = context_length(self.model.config) or job.replay.length
                self._samples = plain_text(self._tokenizer, min(job.replay.length, room))
        else:
            self.replay_note = _TOO_SHORT
            return
        self._replay_layout, self._own_tokens = layout, job.tokens_per_step
        self._pass_tokens = job.tokens_in_pass(job.batch.rows, self.replay_plan)
        self._shrunk = shrunk_layers(self.model)
        use_sliced_head(self.model)

    def _obstacle(self, layout: Sequences | None) -> str | None:
        args, parallel = self.args, self.accelerator.parallelism_config
        pushes = args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints")
        obstacles = {
            "from scratch": getattr(args, "from_scratch", False),
            "with images, or a collator or loss of the trainer's own": layout is None,
            "with label smoothing": args.label_smoothing_factor,
            "with virtual tokens": getattr(active_config(self.model), "is_prompt_learning", False),
            "with a model that is split by sequence or tensor": getattr(parallel, "non_data_parallel_size", 1) > 1,
            "with a model whose loss takes no num_items_in_batch": not self.model_accepts_loss_kwargs,
            "with a hub_strategy that uploads checkpoints, which hold the samples": pushes,
        }
        return next((name for name, is_there in obstacles.items() if is_there), None)

    def _replay_job(self, steps: int) -> Job:
        job = replace(
            job_of_trainer(self),
            steps=steps,
            weights=self.chunk_weights,
            dtype=self.model.dtype,
            adapter=active_config(self.model),
        )
        if isinstance(self.train_dataset, IterableDataset):  # the job takes each row to be as long as it may be
            lengths = [len(row["input_ids"]) for row in islice(self.train_dataset, STREAM_ROWS)] or [1]
            mean = broadcast_object_list([min(job.row_tokens, fmean(lengths))])[0]
            job = replace(job, tokens_per_step=math.ceil(job.rows_per_step * mean))
        return job

    def _rate_over_best(self) -> float:
        """Shrinking lets a run bear the rate that gains most. At a lower one it would only slow the learning."""
        args, adapter = self.args, active_config(self.model)
        if adapter:
            return args.learning_rate / getattr(adapter, "default_learning_rate", _BEST_ADAPTER_RATE)
        return 1.0 if args.learning_rate_is_derived else args.learning_rate / choose_learning_rate(self)

    def _cache_path(self, plan: ReplayPlan, given: list[Given]) -> Path:
        """Its name changes with anything that could change a sample."""
        args, record = self.args, self._record
        trainable = (weight for weight in self.model.parameters() if weight.requires_grad)
        model = [record.base, record.base_form, record.config, record.adapter and digest_weights(trainable)]
        run = [record.template, record.processes, args.seed, args.bf16, args.fp16, args.device.type, self._holds_text]
        name = digest_value([model, record.adapter, run, plan.length, plan.samples, plan.at_once, given])
        return Path(args.output_dir, CACHE_FOLDER, f"{name}.safetensors")

    def _after_optimizer(self) -> None:
        super()._after_optimizer()  # a sharded model can run only now
        if self.replay_plan and self._samples is None:
            try:
                self._samples = self._cached_or_written(self.replay_plan)
            except RunError as error:
                if self.args.replays_by_request:
                    raise
                self.replay_plan, self.replay_note = None, "off, since the sampling failed"
                self._note(f"The run goes on without replay, as {error}")
        if (plan := self.replay_plan) and (samples := self._samples):
            self._rows, notes = samples.rows(), {"plan": asdict(plan), "share": self.args.replay_share}
            shrinker = self._start_shrinking(plan, samples)
            self.checkpoint_files[CHECKPOINT_FILE] = lambda path: samples.save(path, shrinker.tensors, **notes)
            self.replay_share = plan.share_beside(self._own_tokens)
            source = "replay_dataset_name" if self.args.replay_dataset_name else "the base's own"
            self.replay_note = f"{self.replay_share:.0%} of a step's tokens, from {len(samples):,} samples of {source}"
            if not plan.tokens:
                self.replay_note = f"{_TOO_SHORT}; changes are shrunk where they would disturb plain text"

    def _start_shrinking(self, plan: ReplayPlan, samples: Samples) -> Shrinker:
        """A sharding engine with masters of its own, and none of ours, would undo it."""
        device, engine, directions = self.args.device, self._engine, self._directions
        has_own_masters = (self.is_deepspeed_enabled or self.is_fsdp_enabled) and not engine
        streams = self.chunk_weights != DEVICE and not active_config(self.model)
        if has_own_masters or streams or not plan.shrinks_every:
            return Shrinker({}, {})
        if directions is None:
            length = int(samples.lengths.max())
            rows = min(len(samples.input_ids), FEWEST_SAMPLES * plan.length) // length or 1
            parts = samples.input_ids.long(), samples.scored.roll(-1)  # only the places that are held
            ids, held = (part[: rows * length].view(rows, length).to(device) for part in parts)
            with scoring(self.model):
                shrinker = Shrinker.from_inputs(self.model, self._shrunk, ids, held, self._strength)
        else:
            shrinker = Shrinker.from_tensors(self._shrunk, directions, device)
        self._directions = None
        self.callback_handler.callbacks.insert(2, Shrinking(shrinker, plan.shrinks_every, self))  # after the engine's
        return shrinker

    def _cached_or_written(self, plan: ReplayPlan) -> Samples:
        cached = None
        if self.accelerator.is_main_process:
            with suppress(InputError):
                cached = Samples.read(self._cache)[0]
        if samples := broadcast_object_list([cached])[0]:
            return samples
        author = Author(self, "Writing samples to replay")
        samples = author.write(plan, 2 * self.args.seed, self._given, with_text=self._holds_text, leaves_room=True)
        if self.args.should_save and not self.args.push_to_hub:  # the stock push uploads the whole folder
            samples.save(self._cache)
        return samples

    def _regroup(self, batches: list[Batch], items: Any) -> list[Pass] | None:
        if not ((plan := self.replay_plan) and (samples := self._samples)):
            return super()._regroup(batches, items)
        processes, step = self.args.world_size, self.state.global_step
        rate = plan.tokens * len(samples) / len(samples.input_ids)
        turns = range(int(step * rate) * processes, int((step + 1) * rate) * processes)
        if not (dealt := [self._rows[turn % len(samples)] for turn in turns]):
            return super()._regroup(batches, items)
        own = sum(int(batch.get("attention_mask", torch.ones_like(batch["labels"])).sum()) for batch in batches)
        self._tokens_after_step = self._total_train_tokens + sum(gather_object([own]))
        held_tokens = max(rate, _LEAST_RATE) * len(samples.tokens) / len(samples)
        counted = processes if self.args.average_tokens_across_devices else 1  # whose tokens `items` are
        weight = plan.weight * max(1.0, float(items)) / (held_tokens * counted)

        limit = (self._engine and self._engine.plan.batch_tokens) or self._pass_tokens
        layout = self._replay_layout
        if longest := layout.packed_length:
            layout = replace(layout, packed_length=max(longest, min(limit, longest + plan.room)))
        mine = [_as_batch(*row) for row in dealt[self.args.process_index :: processes]]
        return [_with_scores(each, samples, weight) for each in regroup([*batches, *mine], layout, limit)]

    def _run_pass(self, training_step: Callable[[], Tensor], tokens: int | None = None) -> Tensor:
        loss, figures = super()._run_pass(training_step, tokens), self._metrics["train"]
        if self._passes and "held" in self._passes[0].inputs:  # TRL's figures are to be of the user's rows
            self._total_train_tokens, figures["num_tokens"] = self._tokens_after_step, [self._tokens_after_step]
            if figures["entropy"][-1] == 0:  # the pass held samples alone
                del figures["entropy"][-1], figures["mean_token_accuracy"][-1]
        return loss


class Shrinking(TrainerCallback):
    def __init__(self, shrinker: Shrinker, every: int, trainer: Any) -> None:
        self.shrinker, self.every, self.trainer = shrinker, every, trainer

    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        step = state.global_step + 1
        if step == state.max_steps and (engine := self.trainer._engine):
            engine.fold()
        if step % self.every == 0 or step == state.max_steps:
            self.shrinker.shrink(torch.Generator(args.device).manual_seed(args.seed * 1_000_033 + step))


def _as_batch(ids: Tensor, places: Tensor) -> Batch:
    """A scored token's label holds its row of scores, so that this follows it through packing and padding."""
    labels = torch.where(places >= 0, HELD - places, IGNORED)
    return {"input_ids": ids[None], "labels": labels[None], "attention_mask": torch.ones_like(ids)[None]}


def _with_scores(given: Pass, samples: Samples, weight: float) -> Pass:
    labels = given.inputs["labels"]
    places = (HELD - labels[labels <= HELD]).cpu()
    held = Held(samples.tokens[places], samples.log_probs[places], weight)
    return replace(given, inputs={**given.inputs, "labels": labels.clamp(min=HELD), "held": held})

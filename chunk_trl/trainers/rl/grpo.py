"""TRL's `GRPOTrainer`, made to suit the chunk engine. `objectives/grpo.py` adds the mixin, and the rewards by name."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback
from trl import GRPOTrainer

from chunk_trl.models.precision import fp32_products
from chunk_trl.trainers.dpo.pairs import can_share_prompts
from chunk_trl.trainers.rl import groups
from chunk_trl.trainers.rl.generation import without_checkpointing
from chunk_trl.trainers.rl.own_answers import OwnAnswers, setting
from chunk_trl.trainers.rl.watch import Answer, RewardWatch
from chunk_trl.trainers.token_batches import Pass

_SUMS_OVER_TOKENS = ("dapo", "cispo", "vespo")  # divided by the tokens of the whole generation
_MEANS_OVER_ANSWERS = ("grpo", "dr_grpo", "sapo", "luspo")
LOSS_TYPES = (*_SUMS_OVER_TOKENS, *_MEANS_OVER_ANSWERS, "bnpo")
_OWN_METHODS = ("training_step", "compute_loss", "_compute_loss", "_prepare_inputs")


class GroupTrainer(OwnAnswers, GRPOTrainer):
    """A step first generates all its answers, and then learns from them in as few passes as the memory allows."""

    _engine: Any
    _passes: list[Pass] | None
    _waiting: list[Any] | None = None  # the step's prompts, until its answers are generated

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reward_watch = RewardWatch(self.args)
        self._held_out: list[tuple[float, Answer]] = []
        self.add_callback(self.reward_watch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._waiting = batches if self._regroups() else None
        return batches, items

    def _regroups(self) -> bool:
        """Whether an answer's part in the loss is the same in any batch. Several processes need batches alike."""
        is_stock = all(getattr(type(self), name) is getattr(GroupTrainer, name) for name in _OWN_METHODS)
        by_batch = self.loss_type == "bnpo" or self.top_entropy_quantile < 1 or self._entropy_bonus_enabled
        is_alone = self.args.world_size == 1 and not self.is_deepspeed_enabled
        has_more = self.aux_loss_enabled or self.use_vllm or self._is_vlm or self.args.chunk_batch_tokens == 0
        return self.args.chunk_tuning and is_stock and is_alone and not (by_batch or has_more)

    def generate_step(self) -> None:
        """Comes before the engine begins the step, as that needs the number of passes."""
        prompts, self._waiting = self._waiting, None
        if not prompts:
            return
        self.model.train()
        self._began, batches = time.perf_counter(), []
        with fp32_products(self.model):
            for batch in prompts:
                batches.append(super()._prepare_inputs(batch))
                self._step += 1
            first, *later = self._regrouped(batches)
            self._passes = [first, *(Pass(self._with_old_scores(each.inputs), each.share) for each in later)]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        in_several = self.model.training and not self._regroups() and self.args.gradient_accumulation_steps > 1
        return self._with_old_scores(batch, self.args.train_batch_size) if in_several else batch

    def _with_old_scores(self, batch: Any, rows: int | None = None) -> Any:
        """The full-rank assist moves the weights in every pass, so a step's later passes are off-policy.

        With the log-probabilities that the answers had when they were drawn, the loss corrects for that, and clips.
        """
        is_text = batch.keys() <= {*groups.COLUMNS, "input_ids"}
        if not (self._engine and self._engine.full_assist and is_text) or "old_per_token_logps" in batch:
            return batch
        with torch.no_grad(), without_checkpointing(self.model):
            width = batch["completion_ids"].shape[1]
            scores, *_ = self._get_per_token_logps_and_entropies(self.model, *groups.whole_rows(batch), width, rows)
        return batch | {"old_per_token_logps": scores}

    def _regrouped(self, batches: list[dict[str, Tensor]]) -> Iterator[Pass]:
        answers = sum(len(batch["advantages"]) for batch in batches)
        if not batches[0].keys() <= groups.COLUMNS:
            yield from (_as_pass(batch, 1 / len(batches)) for batch in batches)
            return
        # The micro-batches of one generation have the same tensor for its count of tokens.
        for _, pool in groupby(batches, lambda batch: id(batch["num_items_in_batch"])):
            batch = groups.join(list(pool))
            wanted = (batch["advantages"] != 0) | (self.beta != 0)
            wanted &= batch["completion_mask"].any(1)
            wanted[0] |= not wanted.any()  # the optimizer still takes its step
            longest = batch["prompt_ids"].shape[1] + (self.max_completion_length or batch["completion_ids"].shape[1])
            most = (self._engine and self._engine.plan.batch_tokens) or self.args.train_batch_size * longest
            width = self.model.config.hidden_size if self._shares_prompts() else None
            for inputs in groups.passes(batch, wanted, most, width, self.pad_to_multiple_of or 1):
                is_sum = self.loss_type in _SUMS_OVER_TOKENS
                yield _as_pass(inputs, 1 / len(batches) if is_sum else len(inputs["advantages"]) / answers)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._passes is None:
            return super().training_step(model, inputs, *args, **kwargs)
        loss = super(GRPOTrainer, self).training_step(model, inputs, *args, **kwargs)  # TRL's counts micro-batches
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(time.perf_counter() - self._began)
        return loss

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs if isinstance(inputs, dict) else super()._prepare_inputs(inputs)

    def _shares_prompts(self) -> bool:
        return self.args.chunk_tuning and can_share_prompts(self.model)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._shares_prompts():
            model = groups.SharedPrompts(model, self.model.config, logits_to_keep, self.pad_to_multiple_of or 1)
        score = super()._get_per_token_logps_and_entropies
        return score(model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Tensor:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids)  # of all processes
        ends = {*self.eos_token_ids, self._tokenizer.pad_token_id}
        own = [
            (*texts, len(ids), ids[-1] not in ends)
            for *texts, ids in zip(prompts, completions, completion_ids, strict=True)
        ]
        answers = [
            Answer(prompt, answer, dict(zip(self.reward_func_names, map(_number, row), strict=True)), *length)
            for (prompt, answer, *length), row in zip(gather_object(own), rewards.tolist(), strict=True)
        ]
        totals = (rewards.cpu() * self.reward_weights).nansum(1).masked_fill(rewards.isnan().all(1).cpu(), math.nan)
        if self.model.training:
            by_prompt = totals.view(-1, self.num_generations).tolist()
            has_signal = any(len({*map(_number, group)} - {None}) > 1 for group in by_prompt)
            self.reward_watch.observe(answers, has_signal, self.state)
        else:
            real = self.accelerator.gather_for_metrics(torch.zeros(len(own), device=self.args.device))
            self._held_out += list(zip(totals.tolist(), answers, strict=True))[: len(real)]
            self.reward_watch.observe_held_out(answers, self.state)
        return rewards

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the answers are scored: the loss says nothing of the model."""
        decoding = self._greedily() if self.args.num_generations_eval is None else nullcontext()
        with decoding, setting(self, beta=0.0, num_iterations=1), setting(self.args, steps_per_generation=1):
            self._prepare_inputs(inputs)
        return None, None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Gives means over answers. TRL's are over batches, of which the last may be short."""
        self._held_out = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        rewards = [total for total, _ in self._held_out if not math.isnan(total)]
        answers = [answer for _, answer in self._held_out]
        columns: dict[str, list[Any]] = {"reward": rewards}
        columns["completions/mean_length"] = [answer.tokens for answer in answers]
        columns["completions/clipped_ratio"] = [answer.cut for answer in answers]
        for name in self.reward_func_names:
            columns[f"rewards/{name}/mean"] = [each.rewards[name] for each in answers if each.rewards[name] is not None]
        figures = {name: fmean(values) if values else math.nan for name, values in columns.items()}
        prompts = len(rewards) / self.num_generations_eval
        figures["reward_error"] = stdev(rewards) / math.sqrt(prompts) if len(rewards) > 1 else 0.0
        self._metrics["eval"].clear()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output


class GenerateFirst(TrainerCallback):
    def __init__(self, trainer: GroupTrainer) -> None:
        self._trainer = trainer

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.generate_step()


def _as_pass(batch: dict[str, Tensor], share: float) -> Pass:
    return Pass(batch | {"input_ids": groups.whole_rows(batch)[0]}, share)


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value

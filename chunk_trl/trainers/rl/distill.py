"""TRL's `DistillationTrainer`, made to suit the chunk engine. `objectives/distill.py` adds the mixin and teacher."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from trl import DistillationTrainer
from trl.trainer import distillation_trainer

from chunk_trl.chunking.gradients.head import LogitTransform
from chunk_trl.chunking.gradients.teacher_head import Side, divergence_from
from chunk_trl.models.precision import fp32_products
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.rl.own_answers import OwnAnswers, setting


def divergence_loss(
    student_hidden: Tensor,
    teacher_hidden: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    mask: Tensor,
    beta: float,
    *,
    num_items_in_batch: Tensor,
    temperature: float,
    **heads: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Stands in for TRL's `_chunked_divergence_loss`, which builds the whole head's gradient."""
    scored = mask != 0

    def side(name: str, hidden: Tensor, weight: Tensor) -> Side:
        transform = LogitTransform(heads[f"{name}_logit_scale"], heads[f"{name}_final_logit_softcapping"], temperature)
        return Side(hidden[scored], weight, heads[f"{name}_lm_head_bias"], transform)

    student, teacher = side("student", student_hidden, student_weight), side("teacher", teacher_hidden, teacher_weight)
    apart, entropy = divergence_from(student, teacher, beta)
    return apart.sum() / num_items_in_batch.to(apart.device), entropy.sum(), scored.sum()


class StudentTrainer(OwnAnswers, DistillationTrainer):
    _held_out: list[Tensor] | None = None  # during an evaluation, for each batch: the summed divergence and the tokens

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        # TRL calls its loss by that name, and has no other way to be given one. Only its own can gather a split head.
        is_ours = self.args.chunk_tuning and not splits_weights(self)
        ours = setting(distillation_trainer, _chunked_divergence_loss=divergence_loss) if is_ours else nullcontext()
        with ours, self.accelerator.autocast():
            loss, entropy, tokens, by_teacher = super()._compute_loss(*args, **kwargs)
        if self._held_out is not None:
            self._held_out.append(by_teacher.sum(1))
        return loss, entropy, tokens, by_teacher

    def _get_last_hidden_state(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **media: Any
    ) -> Tensor:
        """TRL pads prompts on the left and answers on the right. That costs time, and misplaces rows in GPT-2."""
        states = super()._get_last_hidden_state
        with fp32_products(model) if model is not self.model else nullcontext():
            if media:
                return states(model, input_ids, attention_mask, logits_to_keep, **media)
            places, multiple = attention_mask.cumsum(1) - 1, self.pad_to_multiple_of or 1
            width = -(-(int(places.max()) + 1) // multiple) * multiple
            order = attention_mask.argsort(dim=1, descending=True, stable=True)[:, :width]
            hidden = states(model, input_ids.gather(1, order), attention_mask.gather(1, order), width - 1)
        predicting = places[:, -logits_to_keep - 1 : -1].clamp(max=width - 2).to(hidden.device)
        return hidden[torch.arange(len(hidden), device=hidden.device)[:, None], predicting]

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        """Every check samples with the same random numbers, so that two checks differ by the model alone."""
        args, device = self.args, self.args.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(args.seed + len(self._held_out or ()) * args.world_size + args.process_index)
            answers = self._prepare_inputs(inputs)
        del answers["num_items_in_batch"]
        starts = range(0, len(inputs), rows := args.per_device_train_batch_size)
        batches = ({name: each[start : start + rows] for name, each in answers.items()} for start in starts)
        with torch.no_grad():
            losses = [self.compute_loss(model, each) for each in ([answers] if "pixel_values" in answers else batches)]
        return torch.stack(losses).mean(), None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The loss is the mean over tokens, as in training. TRL's is a mean of the batches' means."""
        with setting(self, _held_out=[]):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
            if self._held_out:
                total, tokens = self.accelerator.reduce(torch.stack(self._held_out).sum(0), "sum").tolist()
                output.metrics[f"{metric_key_prefix}_loss"] = total / max(1, tokens)
        return output

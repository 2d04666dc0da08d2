"""Scores tokens with `ScoreTokens` wherever a trainer calls TRL's fused head, as `model(..., fused_lm_head=True)`.

TRL's head reads `lm_head.weight` without calling the layer, builds that weight's whole gradient, and off Triton scores
masked positions too. Ours answers the same call with the same output, and hands on to TRL's what it does not cover.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import FusedCausalLMOutput, maybe_gather_lm_head_ctx

from chunk_trl.chunking.gradients.divergence import HELD, Held
from chunk_trl.chunking.gradients.head import LogitTransform, ScoreTokens
from chunk_trl.chunking.gradients.sites import SITES
from chunk_trl.chunking.triton_support import triton_runs
from chunk_trl.models.adapters.internals import TokenHead
from chunk_trl.models.split_weights import is_partitioned

_OUTPUTS = ("log_probs", "entropy", "is_top1", "log_sum_sq_probs", "mean_logits")  # TRL's names, in our order
# What `add_fused_lm_head` has settled for a model. It knows each family's logit scaling, so we do not repeat that.
_SETTINGS = ("logit_scale", "final_logit_softcapping", "temperature", "outputs", "cast_lm_head_to_fp32")


def _gathered(*weights: Tensor | None) -> Any:
    """TRL takes every head for a partitioned one once ZeRO-3 is configured, but the planner's is not."""
    return maybe_gather_lm_head_ctx(*(weight for weight in weights if weight is not None and is_partitioned(weight)))


class _ScoreGathered(ScoreTokens):
    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        with _gathered(ctx.weight, ctx.bias):  # ZeRO-3 has split the head again by now
            return ScoreTokens.backward(ctx, *gradients)


@dataclass(frozen=True)
class _Head:
    transform: LogitTransform
    outputs: Collection[str]
    in_fp32: bool

    def covers(self, layer: Any, inputs: dict[str, Any]) -> bool:
        if "held" in inputs:
            return True
        subsets = inputs.get("support_ids") is not None or inputs.get("score_ids") is not None
        by_rows = isinstance(layer, TokenHead)
        if subsets or isinstance((layer.original_module if by_rows else layer).weight, DTensor):
            return False
        if by_rows:  # TRL's head would build the whole weight's gradient for the sake of a few rows
            return True
        # TRL's Triton kernel is the faster one, unless the engine wants a gradient from the head.
        site = SITES.get(layer.weight)
        return bool(site and site.trains) or not triton_runs(layer.weight.device)

    def __call__(
        self,
        model: Any,
        *args: Any,
        labels: Any = None,
        shift_labels: Any = None,
        num_items_in_batch: Any = None,
        router_aux_loss_coef: float | None = None,
        held: Held | None = None,
        **inputs: Any,
    ) -> Any:
        config = model.config.get_text_config()
        inputs = {key: value for key, value in inputs.items() if key not in ("support_ids", "score_ids")}
        if getattr(config, "output_router_logits", False):
            inputs.setdefault("output_router_logits", True)
        found = model.base_model(*args, **inputs | {"use_cache": False})
        hidden = found.last_hidden_state
        if shift_labels is None:
            hidden, shift_labels = hidden[:, :-1], labels[:, 1:]
        mask, scores = self._score(model.get_output_embeddings(), hidden, shift_labels, held)
        loss = -scores["log_probs"].sum() / (
            mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        )
        balance = None
        if inputs.get("output_router_logits"):
            balance = loss.new_zeros(())
            if routed := found.router_logits:
                experts = routed[0].shape[-1], config.num_experts_per_tok
                balance = load_balancing_loss_func(routed, *experts, inputs.get("attention_mask"))
            stated = getattr(config, "router_aux_loss_coef", 0.0)
            loss = loss + (stated if router_aux_loss_coef is None else router_aux_loss_coef) * balance
        return FusedCausalLMOutput(loss=loss, label_mask=mask, aux_loss=balance, **scores)

    def _score(self, layer: Any, hidden: Tensor, labels: Tensor, held: Held | None) -> tuple[Tensor, dict[str, Tensor]]:
        by_rows = layer.trained_rows() if isinstance(layer, TokenHead) else None
        with align_module_device(layer), _gathered(weight := layer.weight, layer.bias):
            device = weight.device
            labels = labels.to(device)
            mask = labels != -100
            rows = hidden.to(device)[mask]
            statistics = not set(self.outputs).isdisjoint(_OUTPUTS[3:])
            targets, base = held.targets(labels[mask]) if held else (labels[mask], None)
            weight, bias = (each.full_tensor() if isinstance(each, DTensor) else each for each in (weight, layer.bias))
            options = targets, self.transform, SITES.get(weight), statistics, base, *(by_rows or ())
            weight = weight.detach() if by_rows else weight
            if self.in_fp32:
                with torch.autocast(device.type, enabled=False):
                    scores = _ScoreGathered.apply(rows.float(), weight, bias, *options)
            else:
                scores = _ScoreGathered.apply(rows, weight, bias, *options)
        asked = (pair for pair in zip(_OUTPUTS, scores, strict=False) if pair[0] in (_OUTPUTS[0], *self.outputs))
        found = {name: score.new_zeros(mask.shape).masked_scatter(mask, score) for name, score in asked}
        if held is None:
            return mask, found
        # A held place is 0 in every figure, like a masked one, and gives the trainer's loss its gradient alone.
        own, log_probs = mask & (labels != HELD), found["log_probs"]
        found = {name: score * own for name, score in found.items()}
        return own, found | {"log_probs": log_probs.where(own, held.weight * (log_probs - log_probs.detach()))}


def use_sliced_head(model: nn.Module) -> None:
    """Put our head in front of every fused one that TRL has added to `model`. A model without one is left alone."""
    for module in model.modules():
        if inspect.ismethod(forward := module.__dict__.get("forward")) and inspect.isfunction(forward.__func__):
            settled = inspect.getclosurevars(forward).nonlocals
            if settled.keys() >= set(_SETTINGS):
                scale, softcap, temperature, outputs, in_fp32 = (settled[name] for name in _SETTINGS)
                head = _Head(LogitTransform(scale, softcap, temperature), outputs, in_fp32)
                module.forward = MethodType(_in_front_of(forward.__func__, head), module)


def _in_front_of(fused: Callable[..., Any], head: _Head) -> Callable[..., Any]:
    @functools.wraps(fused)  # `generate` checks its arguments against the signature
    def forward(model: Any, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if fused_lm_head and head.covers(model.get_output_embeddings(), inputs):
            return head(model, *args, **inputs)
        return fused(model, *args, fused_lm_head=fused_lm_head, **inputs)

    return forward

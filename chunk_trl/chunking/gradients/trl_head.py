"""Puts `ScoreTokens` inside TRL's fused loss. This is the one place that knows private names of TRL's head.

TRL's loss reads `lm_head.weight` without calling the head, and builds that weight's whole gradient. Its forward
function also holds each model family's logit scaling, which we do not want to repeat. So one model gets the same
function with three of its global names bound anew; TRL's module and every other model are left as they are.
"""

import functools
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_logprob import _use_triton
from trl.trainer.utils import maybe_gather_lm_head_ctx

from chunk_trl.chunking.gradients.head import LogitTransform, ScoreTokens
from chunk_trl.chunking.gradients.sites import SITES
from chunk_trl.models.split_weights import is_partitioned

_OUTPUTS = ("log_probs", "entropy", "is_top1", "log_sum_sq_probs", "mean_logits")  # TRL's names, in our order


def _gathered(*weights: Tensor | None) -> Any:
    """TRL takes every head for a partitioned one once ZeRO-3 is configured, but the planner's is not."""
    return maybe_gather_lm_head_ctx(*(weight for weight in weights if weight is not None and is_partitioned(weight)))


class _ScoreGathered(ScoreTokens):
    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        with _gathered(ctx.weight, ctx.bias):  # ZeRO-3 has split the head again by now
            return ScoreTokens.backward(ctx, *gradients)


class _Scorer:
    @staticmethod
    def apply(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> Any:
        temperature, _, softcap, scale, outputs, *token_subsets = options
        slices = SITES[weight].slices if weight in SITES else []
        covered = set(outputs) <= set(_OUTPUTS) and all(ids is None for ids in token_subsets)
        # TRL's Triton kernel is the faster one for a resting head, and only TRL's gives a whole weight gradient.
        wanted = slices or not (_use_triton(hidden.device) or (weight.requires_grad and torch.is_grad_enabled()))
        if not (covered and wanted):
            return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *options)
        transform = LogitTransform(scale, softcap, temperature)
        statistics = not set(outputs).isdisjoint(_OUTPUTS[3:])
        scores = _ScoreGathered.apply(hidden, weight, bias, targets, transform, slices, statistics)
        asked = {name: score for name, score in zip(_OUTPUTS, scores, strict=False) if name in outputs}
        return scores[0], *map(asked.get, ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")), None


def _skip_masked_positions(device: torch.device) -> bool:
    return device.type == "cpu" or _use_triton(device)


_REBOUND = {
    "_ChunkedLogProbFunction": _Scorer,
    "_use_triton": _skip_masked_positions,
    "maybe_gather_lm_head_ctx": _gathered,
}


def use_sliced_head(model: nn.Module) -> None:
    """Rebind every fused loss that TRL has added to `model`. A model without one is left alone."""
    for module in model.modules():
        fused = getattr(module.__dict__.get("forward"), "__func__", None)
        if isinstance(fused, FunctionType) and _REBOUND.keys() <= set(fused.__code__.co_names):
            rebound = FunctionType(fused.__code__, fused.__globals__ | _REBOUND, closure=fused.__closure__)
            rebound.__kwdefaults__ = fused.__kwdefaults__
            module.forward = MethodType(functools.update_wrapper(rebound, fused), module)

"""The KL divergence of a model from its base at one place, from a few of the base's log-probabilities.

Those are of its `TOP` likeliest tokens, and of `DRAWN` others, which are drawn by their probability and stand for the
rest of the vocabulary. Where the model equals its base, the divergence and its gradient are 0, with no noise.
"""

import math

import torch
from torch import Tensor

TOP, DRAWN = 16, 16
HELD = -101  # the label of a place that is held to the base
LEAST_MASS = 1e-6
LARGEST_RATIO = 8.0  # of two probabilities; past it a pull grows no more, so that one token cannot make a spike


def summarize(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[N, vocabulary] -> the kept tokens, their log-probabilities, and a sampled token. `draws` are [N, 3] uniforms."""
    odds = logits.softmax(-1, dtype=torch.float32)
    top, top_tokens = odds.topk(TOP)
    rest = odds.scatter_(1, top_tokens, 0).cumsum(1)
    evenly = (torch.arange(DRAWN, device=draws.device) + draws[:, :1]) / DRAWN
    shares = torch.cat([evenly, draws[:, 1:2]], 1)
    others = torch.searchsorted(rest, shares * rest[:, -1:], right=True).clamp_(max=odds.shape[1] - 1)
    choice = torch.searchsorted(top.cumsum(1), draws[:, 2:].contiguous())  # past the last, it is the spare other one
    sampled = torch.cat([top_tokens, others[:, -1:]], 1).gather(1, choice).squeeze(1)
    kept = torch.cat([top, odds.gather(1, others[:, :-1])], 1)
    return torch.cat([top_tokens, others[:, :-1]], 1), kept.clamp_(min=1e-30).log_(), sampled


def divergence(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor]:
    """The model's and the base's log-probabilities [N, K] -> KL(base, model) [N], and minus its gradient by `log_q`."""
    p, q = log_p[:, :TOP].exp(), log_q[:, :TOP].exp()
    rest_p, rest_q = ((1 - each.sum(1, keepdim=True)).clamp_(min=0) for each in (p, q))
    log_rests = (rest_p.clamp(min=LEAST_MASS) / rest_q.clamp(min=LEAST_MASS)).log_()
    # Within the rest, r - 1 - log r of the ratio r has the divergence as its mean, and is never negative.
    log_ratios = (log_q[:, TOP:] - log_p[:, TOP:] + log_rests).clamp_(max=math.log(LARGEST_RATIO))
    ratios, weight = log_ratios.exp(), rest_p / DRAWN
    by_top = (torch.xlogy(p, p) - p * log_q[:, :TOP]).sum(1, keepdim=True) + rest_p * log_rests
    value = by_top.squeeze(1) + (weight * (ratios - 1 - log_ratios)).sum(1)
    drawn_pulls = weight * (1 - ratios)
    by_rest = (rest_p - drawn_pulls.sum(1, keepdim=True)) / rest_q.clamp(min=LEAST_MASS).maximum(rest_p / LARGEST_RATIO)
    return value, torch.cat([p - by_rest * q, drawn_pulls], 1)


class Held:
    """The base's scores for the `HELD` places of a batch, in their order. The gradient of each counts `weight` times.

    Not a dataclass, whose tensors FSDP would cast to the model's type.
    """

    def __init__(self, tokens: Tensor, log_probs: Tensor, weight: float) -> None:
        self.tokens, self.log_probs, self.weight = tokens, log_probs, weight

    def targets(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For all of `labels`. The cross-entropy of a plain label is the divergence from a base that is sure of it."""
        held = (labels == HELD)[:, None]
        tokens = labels[:, None].repeat(1, self.tokens.shape[1]).masked_scatter_(held, self.tokens.to(labels))
        log_probs = torch.full_like(tokens, -math.inf, dtype=torch.float32)
        log_probs[:, 0] = 0
        return tokens, log_probs.masked_scatter_(held, self.log_probs.to(log_probs))

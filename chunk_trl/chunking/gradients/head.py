"""Log-probabilities from a language-model head, with a gradient for only those rows that the engine wants.

The forward pass also forms d(log-probability)/d(hidden) while each tile of logits is at hand, so the backward pass
recomputes logits only for the rows that train.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chunk_trl.chunking.gradients.divergence import divergence
from chunk_trl.chunking.gradients.sites import Site, add_product, compute_dtype

_ALL = slice(None)
ALIGNED = 8  # a card multiplies 16-bit matrices slowly unless their sizes and offsets are multiples of this


@dataclass(frozen=True)
class Tiling:
    """How many logits exist at one time."""

    product: int  # the head's weight is read twice for each tile of this size
    softmax: int  # it makes several passes, which are cheap while a block stays in the cache
    kept: int  # if every row trains, up to so many are kept for the backward pass instead of recomputed


CPU_TILING = Tiling(product=2**24, softmax=2**18, kept=2**26)
CARD_TILING = Tiling(product=2**26, softmax=2**23, kept=2**29)


@dataclass(frozen=True)
class LogitTransform:
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, raw: Tensor) -> tuple[Tensor, Tensor | float]:
        """The fp32 logits, which may reuse `raw`'s memory, and their derivative with respect to `raw`."""
        logits, slope = raw.float(), self.scale / self.temperature
        if self.softcap is None:
            return logits if slope == 1 else logits.mul_(slope), slope
        squashed = logits.mul_(self.scale / self.softcap).tanh_()
        slopes = (1 - squashed.square()).mul_(slope)
        return squashed.mul_(self.softcap / self.temperature), slopes


def _spans(whole: range, size: int) -> Iterator[slice]:
    size = size // ALIGNED * ALIGNED or max(1, size)
    return (slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size))


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))


class ScoreTokens(torch.autograd.Function):
    """(hidden [N, H], targets [N]) -> each target's log-probability, the entropy, and whether it is the top token.

    With `statistics`, also the log of the summed squared probabilities and the mean logit, which have no gradient.
    A head without a `site` is not the engine's, and gets its whole gradient from autograd as usual.
    `token_rows` are the rows of `tokens`, which `weight` holds too: an adapter trains them alone.
    With `base`, the base model's log-probabilities of targets [N, K], the first result is minus the divergence from it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        site: Site | None,
        statistics: bool = False,
        base: Tensor | None = None,
        token_rows: Tensor | None = None,
        tokens: Sequence[int] = (),
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        h = hidden.to(compute_dtype(hidden))
        matrix = weight.to(h.dtype)
        log_probs, entropy, log_z, log_squares, mean = (h.new_empty(len(h), dtype=torch.float32) for _ in range(5))
        is_top = h.new_empty(len(h), dtype=torch.bool)
        targets = targets[:, None] if base is None else targets
        pulls = torch.ones_like(targets, dtype=torch.float32)  # the first result's gradient by each log-probability
        jacobian = torch.empty_like(h) if ctx.needs_input_grad[0] else None
        tiling = CPU_TILING if h.device.type == "cpu" else CARD_TILING
        keeps = bool(site and site.step) and jacobian is not None and 0 < len(h) * len(weight) <= tiling.kept
        for tile in [slice(0, len(h))] if keeps else _spans(range(len(h)), tiling.product // len(weight)):
            raw = _project(h[tile], matrix, bias)
            for local in _spans(range(len(raw)), tiling.softmax // len(weight)):
                block = slice(tile.start + local.start, tile.start + local.stop)
                target = targets[block]
                logits, slope = transform(raw[local])
                top, top_token = logits.max(-1, keepdim=True)
                odds = logits.sub_(top).exp()
                total = odds.sum(-1, keepdim=True)
                log_total = total.log()
                if statistics:
                    mean[block] = logits.mean(-1) + top.squeeze(1)
                    log_squares[block] = 2 * (torch.linalg.vector_norm(odds, dim=-1).log() - log_total.squeeze(1))
                log_z[block] = (top + log_total).squeeze(1)
                picked = logits.gather(1, target) - log_total
                is_top[block] = top_token[:, 0] == target[:, 0]
                entropy[block] = (log_total - logits.mul_(odds).sum(-1, keepdim=True) / total).squeeze(1)
                if base is None:
                    log_probs[block] = picked.squeeze(1)
                else:
                    apart, pulls[block] = divergence(picked, base[block])
                    log_probs[block] = -apart
                if jacobian is not None:
                    if base is None:
                        odds.div_(-total).scatter_(1, target, -picked.expm1())
                    else:
                        odds.mul_(pulls[block].sum(1, keepdim=True) / -total).scatter_add_(1, target, pulls[block])
                    torch.mul(odds, slope, out=raw[local])
            if jacobian is not None:
                torch.mm(raw, matrix, out=jacobian[tile])
        ctx.save_for_backward(h, targets, pulls, log_z, entropy, jacobian)
        ctx.weight, ctx.bias, ctx.transform, ctx.site = weight, bias, transform, site
        ctx.tokens, ctx.tiling, ctx.kept = tokens, tiling, raw if keeps else None
        others = (is_top, log_squares, mean) if statistics else (is_top,)
        ctx.mark_non_differentiable(*others)
        return log_probs, entropy, *others

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, entropy_g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        h, targets, pulls, log_z, entropy, jacobian = ctx.saved_tensors
        weight, site, transform, kept, ctx.kept = ctx.weight, ctx.site, ctx.transform, ctx.kept, None
        bias = None if ctx.bias is None else ctx.bias.clone()  # it may take its step before the weight does
        g = torch.zeros_like(log_z) if g is None else g

        def logit_gradients(tokens: range, through_log_probs: Tensor) -> Iterator[tuple[slice, Tensor]]:
            for span in _spans(tokens, ctx.tiling.product // 4 // max(1, len(h))):
                logits, slope = transform(_project(h, weight[span], None if bias is None else bias[span]))
                log_p = logits.sub_(log_z[:, None])
                on_targets = through_log_probs[:, None] * pulls
                pull = on_targets.sum(1, keepdim=True)
                if entropy_g is not None:
                    pull = pull + entropy_g[:, None] * (log_p + entropy[:, None])
                gradient = log_p.exp_().mul_(-pull)
                local = targets - span.start
                hit = (local >= 0) & (targets < span.stop)
                gradient.scatter_add_(1, local * hit, on_targets * hit)
                yield span, gradient.mul_(slope).to(h.dtype)

        def add_rows(rows: range, total: Tensor, columns: slice = _ALL) -> None:
            for span, gradient in logit_gradients(rows, g):
                add_product(total[span.start - rows.start : span.stop - rows.start], gradient.T, h[:, columns])

        def gradient_of(rows: range) -> Tensor:
            if kept is not None and entropy_g is None:
                return kept[:, rows.start : rows.stop].T @ (h * g[:, None]).to(h.dtype)
            total = h.new_empty(len(rows), h.shape[1])
            for span, gradient in logit_gradients(rows, g):
                torch.mm(gradient.T, h, out=total[span.start - rows.start : span.stop - rows.start])
            return total

        weight_gradient = None
        if site and site.step:
            site.terms.append(gradient_of)
        elif site:
            for part in site.slices:
                add_rows(part.piece.rows, part.gradient, part.piece.index[1])
        elif ctx.needs_input_grad[1]:
            add_rows(range(len(weight)), weight_gradient := torch.zeros_like(weight, dtype=torch.float32))
        vocabulary = range(len(weight))
        hidden_gradient = None if jacobian is None else jacobian.float() * g[:, None]
        if hidden_gradient is not None and entropy_g is not None:
            for span, gradient in logit_gradients(vocabulary, torch.zeros_like(g)):
                add_product(hidden_gradient, gradient, weight[span].to(h.dtype))
        bias_gradient = None
        if ctx.needs_input_grad[2]:
            bias_gradient = torch.cat([part.sum(0, dtype=torch.float32) for _, part in logit_gradients(vocabulary, g)])
        rows_gradient = None
        if ctx.tokens and ctx.needs_input_grad[8]:
            rows_gradient = h.new_zeros(len(ctx.tokens), h.shape[1], dtype=torch.float32)
            for token, total in zip(ctx.tokens, rows_gradient.split(1), strict=True):
                add_rows(range(token, token + 1), total)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None, None, None, rows_gradient, None

"""A student's divergence from a teacher over the whole vocabulary, with a gradient for only the rows that train.

As in head.py, the forward pass forms the gradient by the hidden states while each tile of logits is at hand.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.gradients.head import LogitTransform
from chunk_trl.chunking.gradients.sites import SITES, add_product, compute_dtype
from chunk_trl.models.precision import fp32_products


@dataclass(frozen=True)
class Side:
    """A model's last hidden states [N, H] and its head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()  # noqa: RUF009 - it is frozen

    def raw(self, places: slice) -> Tensor:
        with fp32_products(self.hidden):  # a teacher may be in bf16 where its student is not
            return head._project(self.hidden[places], self.weight, self.bias)

    def logits(self, tokens: slice) -> tuple[Tensor, Tensor | float]:
        bias = None if self.bias is None else self.bias[tokens]
        return self.transform(replace(self, weight=self.weight[tokens], bias=bias).raw(slice(None)))


def divergence_from(student: Side, teacher: Side, beta: float) -> tuple[Tensor, Tensor]:
    """At each place, the divergence and the student's entropy, which has no gradient.

    With `beta` 0 it is KL(teacher ‖ student), with 1 the reverse, and in between the generalized Jensen-Shannon one.
    """
    return _Divergence.apply(student.hidden, student.weight, student.bias, student.transform, teacher, beta)


def _pulls(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """The student's probabilities p, a term u for each token, and the log of the mixture, if there is one.

    The divergence's gradient by the student's logits is u - p · sum(u).
    """
    p = log_p.exp()
    if beta == 0:
        return p, log_q.exp().neg_(), None
    if beta == 1:
        return p, (log_p - log_q).mul_(p), None
    mixture = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    return p, (log_p - mixture).mul_(p).mul_(1 - beta), mixture


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        teacher: Side,
        beta: float,
    ) -> tuple[Tensor, Tensor]:
        h, theirs = hidden.to(compute_dtype(hidden)), teacher.hidden.to(compute_dtype(teacher.hidden))
        matrix, cast = weight.to(h.dtype), replace(teacher, hidden=theirs, weight=teacher.weight.to(theirs.dtype))
        apart, entropy, log_z, their_log_z, total = (h.new_empty(len(h), dtype=torch.float32) for _ in range(5))
        jacobian = torch.empty_like(h) if ctx.needs_input_grad[0] else None
        tiling = head.CPU_TILING if h.device.type == "cpu" else head.CARD_TILING
        for tile in head._spans(range(len(h)), tiling.product // len(weight)):
            raw, their_raw = head._project(h[tile], matrix, bias), cast.raw(tile)
            for local in head._spans(range(len(raw)), tiling.softmax // len(weight)):
                block = slice(tile.start + local.start, tile.start + local.stop)
                (log_p, slope), (log_q, _) = transform(raw[local]), teacher.transform(their_raw[local])
                log_z[block], their_log_z[block] = log_p.logsumexp(-1), log_q.logsumexp(-1)
                p, pulls, mixture = _pulls(log_p.sub_(log_z[block, None]), log_q.sub_(their_log_z[block, None]), beta)
                total[block], entropy[block] = pulls.sum(-1), -(p * log_p).sum(-1)
                if beta == 0:
                    apart[block] = (pulls * (log_p - log_q)).sum(-1)
                elif mixture is None:
                    apart[block] = total[block]
                else:
                    apart[block] = total[block] + beta * (log_q.exp() * (log_q - mixture)).sum(-1)
                if jacobian is not None:
                    torch.mul(pulls.addcmul_(p, total[block, None], value=-1), slope, out=raw[local])
            if jacobian is not None:
                torch.mm(raw, matrix, out=jacobian[tile])
        ctx.save_for_backward(h, theirs, log_z, their_log_z, total, jacobian)
        ctx.weight, ctx.bias, ctx.transform, ctx.site = weight, bias, transform, SITES.get(weight)
        ctx.teacher, ctx.beta, ctx.tiling = teacher, beta, tiling
        ctx.mark_non_differentiable(entropy)
        return apart, entropy

    @staticmethod
    def backward(ctx: Any, g: Tensor, _: None) -> tuple[Tensor | None, ...]:
        h, theirs, log_z, their_log_z, total, jacobian = ctx.saved_tensors
        bias = None if ctx.bias is None else ctx.bias.clone()  # it may take its step before the weight does
        student, teacher = Side(h, ctx.weight, bias, ctx.transform), replace(ctx.teacher, hidden=theirs)
        site, beta, height, vocabulary = (
            ctx.site,
            ctx.beta,
            ctx.tiling.softmax // max(1, len(h)),
            range(len(ctx.weight)),
        )

        def logit_gradients(rows: range) -> Iterator[tuple[slice, Tensor]]:
            for span in head._spans(rows, height):
                (logits, slope), (their_logits, _) = student.logits(span), teacher.logits(span)
                p, pulls, _ = _pulls(logits.sub_(log_z[:, None]), their_logits.sub_(their_log_z[:, None]), beta)
                gradient = pulls.addcmul_(p, total[:, None], value=-1).mul_(g[:, None]).mul_(slope)
                yield slice(span.start - rows.start, span.stop - rows.start), gradient.to(h.dtype)

        def add_rows(rows: range, into: Tensor, columns: slice) -> None:
            for span, gradient in logit_gradients(rows):
                add_product(into[span], gradient.T, h[:, columns])

        def gradient_of(rows: range) -> Tensor:
            into = h.new_empty(len(rows), h.shape[1])
            for span, gradient in logit_gradients(rows):
                torch.mm(gradient.T, h, out=into[span])
            return into

        weight_gradient = bias_gradient = None
        if site and site.step:
            site.terms.append(gradient_of)
        elif site:
            for part in site.slices:
                add_rows(part.piece.rows, part.gradient, part.piece.index[1])
        elif ctx.needs_input_grad[1]:
            weight_gradient = gradient_of(vocabulary)
        if ctx.needs_input_grad[2]:
            bias_gradient = torch.cat([part.sum(0, dtype=torch.float32) for _, part in logit_gradients(vocabulary)])
        return None if jacobian is None else jacobian * g[:, None], weight_gradient, bias_gradient, None, None, None

import math

import pytest
import torch

from chunk_trl.chunking.gradients import head
from chunk_trl.chunking.gradients.head import LogitTransform, Tiling
from chunk_trl.chunking.gradients.sites import SITES, Site
from chunk_trl.chunking.gradients.teacher_head import Side, divergence_from


def plain_divergence(log_p, log_q, beta):
    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    mixture = torch.logaddexp(log_p + math.log(1 - beta), log_q + math.log(beta))
    return beta * kl(log_q, mixture) + (1 - beta) * kl(log_p, mixture)


@pytest.mark.parametrize("assisted", [False, True])
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_divergence_and_its_gradients_are_autograds(beta, assisted, monkeypatch):
    monkeypatch.setattr(head, "CPU_TILING", Tiling(product=400, softmax=150, kept=0))
    torch.manual_seed(0)
    hidden, weight, bias = mine = [torch.randn(shape, requires_grad=True) for shape in ((21, 6), (50, 6), (50,))]
    teacher, pulls = Side(torch.randn(21, 9), torch.randn(50, 9), None, LogitTransform(0.5)), torch.randn(21)
    log_p = (3 * ((hidden @ weight.T + bias) * 2 / 3).tanh() / 0.7).log_softmax(-1)
    wanted = plain_divergence(log_p, (teacher.hidden @ teacher.weight.T * 0.5).log_softmax(-1), beta)
    gradients = torch.autograd.grad(wanted @ pulls, mine)

    if assisted:
        SITES[weight] = Site(step=lambda: None)
    found, entropy = divergence_from(Side(*mine, LogitTransform(2, 3, 0.7)), teacher, beta)
    (found @ pulls).backward()
    by_weight = weight.grad
    if assisted:
        (term,) = SITES[weight].terms
        assert by_weight is None
        with torch.no_grad():
            by_weight = torch.cat([term(range(19)), term(range(19, 50))])
    torch.testing.assert_close((found, entropy), (wanted, -(log_p.exp() * log_p).sum(-1)))
    torch.testing.assert_close((hidden.grad, by_weight, bias.grad), gradients, atol=1e-4, rtol=1e-4)

import pytest
import torch
import trl.trainer.utils
from trl.kernels import ChunkedLogProbFunction

from chunk_trl.chunking import triton_support
from chunk_trl.chunking.gradients import head, trl_head
from chunk_trl.chunking.gradients.sites import Site, Slice
from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.chunking.partition import Piece
from tests.chunk_runs import make_trainer
from tests.tiny import tiny_model


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("entropy_weight", [0.0, 0.3])
def test_scores_and_all_their_gradients_equal_autograd(monkeypatch, softcap, entropy_weight):
    monkeypatch.setattr(head, "CPU_TILING", head.Tiling(product=200, softmax=80, kept=0))
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((13, 6), (37, 6), (37,)))
    targets, weights = torch.randint(37, (13,)), torch.randn(13)

    def loss(log_probs, entropy):
        return (log_probs * weights).sum() + (entropy_weight * entropy.sum() if entropy_weight else 0)

    logits = (hidden @ weight.T + bias) * 0.7
    log_p = ((softcap * (logits / softcap).tanh() if softcap else logits) / 1.3).log_softmax(-1)
    wanted = log_p[range(13), targets], -(log_p.exp() * log_p).sum(-1), log_p.argmax(-1) == targets
    gradients = torch.autograd.grad(loss(*wanted[:2]), (hidden, weight, bias))

    piece = Piece("head", range(5, 30), range(1, 4))
    part = Slice(piece, torch.empty(0), torch.zeros(piece.shape))
    found = head.ScoreTokens.apply(hidden, weight, bias, targets, head.LogitTransform(0.7, softcap, 1.3), Site([part]))
    loss(*found[:2]).backward()
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close((hidden.grad, bias.grad), (gradients[0], gradients[2]))
    torch.testing.assert_close(part.gradient, gradients[1][piece.index])
    assert weight.grad is None


@pytest.mark.parametrize("labels", [[-100, -100, 7, 8, 9], [-100] * 5])
def test_our_loss_equals_trls_scores_only_supervised_positions_and_leaves_trl_alone(monkeypatch, labels):
    model = tiny_model("gemma2")
    trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    batch = dict(input_ids=torch.tensor([[5, 6, 7, 8, 9]]), labels=torch.tensor([labels]), fused_lm_head=True)
    scored, apply = [], trl_head._ScoreGathered.apply
    monkeypatch.setattr(trl_head._ScoreGathered, "apply", lambda *args: scored.append(len(args[0])) or apply(*args))
    with torch.no_grad():
        stock = model(**batch)
        use_sliced_head(model)
        torch.testing.assert_close(dict(model(**batch)), dict(stock))
    assert scored == [sum(label != -100 for label in labels)]
    assert trl.trainer.utils._ChunkedLogProbFunction is ChunkedLogProbFunction


def test_the_statistics_that_dpo_logs_equal_trls():
    model = tiny_model("gemma2")
    trl.trainer.utils.add_fused_lm_head(model, outputs=("log_probs", "mean_logits", "log_sum_sq_probs"))
    batch = dict(input_ids=torch.tensor([[5, 6, 7, 8]]), labels=torch.tensor([[-100, 6, 7, 8]]), fused_lm_head=True)
    with torch.no_grad():
        stock = model(**batch)
        use_sliced_head(model)
        torch.testing.assert_close(dict(model(**batch)), dict(stock))


@pytest.mark.parametrize("family", ["mixtral", "llama_tied"])
def test_a_head_that_is_not_the_engines_gets_trls_gradients_and_balancing_loss(family):
    results = []
    for ours in (False, True):
        model = tiny_model(family, output_router_logits=family == "mixtral")
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.7, cast_lm_head_to_fp32=True)
        stock = model.forward
        if ours:
            use_sliced_head(model)
            assert model.forward.__wrapped__ is stock.__func__
        ids = torch.tensor([[5, 6, 7, 8]])
        found = model(input_ids=ids, shift_labels=ids + 1, num_items_in_batch=7, fused_lm_head=True)
        found.loss.backward()
        results.append((dict(found), [weight.grad for weight in model.parameters()]))
    torch.testing.assert_close(*results)


def test_without_a_c_compiler_our_head_takes_the_place_of_tritons_and_says_so(tmp_path, monkeypatch):
    def build(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton_support, "_is_expected", lambda _: True)
    monkeypatch.setattr(triton_support, "_run_a_kernel", build)
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", build)
    triton_support.triton_runs.cache_clear()
    with pytest.warns(UserWarning, match="Failed to find C compiler.*own head.*gcc"):
        trainer = make_trainer(tiny_model(), tmp_path, chunk_tuning=False, max_steps=2)
    assert trainer.train().training_loss > 0

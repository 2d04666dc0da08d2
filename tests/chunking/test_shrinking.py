import pytest
import torch

from chunk_trl.chunking import shrinking
from chunk_trl.chunking.shrinking import Shrinker, shrunk_layers
from tests.chunk_runs import make_trainer, weights_of
from tests.tiny import tiny_model

IDS = torch.randint(3, 259, (8, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"llama": dict(hidden_size=32, intermediate_size=48), "gpt2": dict(n_embd=32)}


def shrinker_of(model):
    with torch.no_grad():
        return Shrinker.from_inputs(model, shrunk_layers(model), IDS, IDS > 0, 4.0)


@pytest.mark.parametrize(("family", "name"), [("llama", "lm_head"), ("gpt2", "transformer.h.1.mlp.c_fc")])
def test_a_change_is_shrunk_by_the_eigenvalues_of_the_layers_inputs(monkeypatch, family, name):
    monkeypatch.setattr(shrinking, "_SPARE_DIRECTIONS", 32)  # all, which makes the decomposition exact
    model, seen = tiny_model(family, **SIZES[family]).eval(), []
    layer = model.get_submodule(name)
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().flatten(0, 1).double())):
        model(input_ids=IDS)
    values, vectors = torch.linalg.eigh(seen[0].T @ seen[0])
    kept = (1 + 4 * values / values.mean()).rsqrt()
    kept[:-8] = 1
    weight = layer.weight.data.T if family == "gpt2" else layer.weight.data
    shrinker, start, changes = shrinker_of(model), weight.clone(), 0.01 * torch.randn(2, *weight.shape)
    for change in changes:
        weight += change
        shrinker.shrink(torch.Generator())
    wanted = changes.sum(0).double() @ (vectors * kept) @ vectors.T
    torch.testing.assert_close(weight - start, wanted.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_what_is_taken_back_is_not_lost_to_rounding(dtype):
    model = tiny_model(**SIZES["llama"]).to(dtype)
    shrinker, weight = shrinker_of(model), model.lm_head.weight.data
    start, (basis, shares) = weight.float(), (shrinker.tensors[f"lm_head.{part}"] for part in ("basis", "shares"))
    weight += (torch.finfo(dtype).eps * start.abs().mean() * basis[0]).to(dtype)
    before = ((weight - start) @ basis[0]).mean()
    shrinker.shrink(torch.Generator())
    assert ((weight - start) @ basis[0]).mean() / before == pytest.approx(float(1 - shares[0]), abs=0.1)


@pytest.mark.parametrize("family", SIZES)
def test_the_engines_masters_do_not_bring_back_what_was_taken(tmp_path, family):
    def run(**settings):
        settings |= dict(replay_share=0.5, max_steps=5, per_device_train_batch_size=32, optim="sgd", learning_rate=0.3)
        make_trainer(model := tiny_model(family, **SIZES[family]), tmp_path, **settings).train()
        return weights_of(model)

    torch.testing.assert_close(run(chunk_num=1), run(chunk_tuning=False), atol=1e-4, rtol=0)

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from chunk_trl.chunking.gradients.lean_layers import LeanLayers
from tests.tiny import FAMILIES, save_tiny, tiny_model

IDS = torch.randint(3, 200, (2, 24), generator=torch.Generator().manual_seed(0))
COPIES = {"llama": 10, "llama_tied": 10, "qwen2": 10, "qwen3": 16, "mistral": 10, "mixtral": 7}


def gradients(model):
    model.zero_grad()
    model(input_ids=IDS, labels=IDS).loss.backward()
    return torch.cat([weight.grad.flatten().double() for weight in model.parameters() if weight.grad is not None])


def with_trained_norms(family):
    model = tiny_model(family)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


def replaced(model):
    return sum("forward" in vars(layer) for layer in model.modules())


@pytest.mark.parametrize("family", FAMILIES)
def test_only_copies_of_llamas_layers_are_replaced_and_the_gradients_stay(family):
    model = with_trained_norms(family)
    with LeanLayers(model).in_place():
        found, count = gradients(model), replaced(model)
    assert (count, replaced(model)) == (COPIES.get(family, 0), 0)
    torch.testing.assert_close(found, gradients(model), atol=1e-6, rtol=1e-4)


def test_in_bf16_the_gradients_are_about_as_near_to_exact_as_autograds():
    model = with_trained_norms("llama").bfloat16()
    exact, stock = gradients(copy.deepcopy(model).float()), gradients(model)
    with LeanLayers(model).in_place():
        lean = gradients(model)
    assert 0 < (lean - exact).norm() < 1.25 * (stock - exact).norm()


def test_a_layer_that_another_library_has_taken_over_is_left_to_it():
    model = tiny_model()
    theirs = model.model.norm.forward = lambda states: states
    with LeanLayers(model).in_place():
        assert model.model.norm.forward is theirs
    assert model.model.norm.forward is theirs


def test_the_first_pass_after_an_evaluation_has_them_too(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path)).eval()
    with LeanLayers(model).in_place():
        assert replaced(model.train()) == COPIES["llama"]

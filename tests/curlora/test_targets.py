import pytest
import torch
from peft import get_peft_model
from torch import nn
from transformers import MambaConfig, MambaForCausalLM

from chunk_trl import CURLoRAConfig
from chunk_trl.errors import InputError
from tests.curlora.adapted import adapted, named
from tests.tiny import tiny_model


def ranks(model):
    return {name.split(".")[-4]: len(core) for name, core in named(model, "curlora_U").items()}


def test_all_linear_leaves_out_the_head_and_the_default_rank_fits_each_layer():
    model = adapted(base=tiny_model(hidden_size=160, intermediate_size=176), r=None)
    full = dict.fromkeys(["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], CURLoRAConfig().r)
    assert ranks(model) == {**full, "k_proj": 80, "v_proj": 80}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(target_modules=r".*\.[qv]_proj"), {"q_proj", "v_proj"}),
        (dict(target_modules=["all-linear"], exclude_modules=r".*self_attn.*"), {"gate_proj", "up_proj", "down_proj"}),
        (dict(target_modules=("layers.0.mlp.up_proj",)), {"up_proj"}),
    ],
)
def test_targets_are_chosen_by_name_pattern_or_exclusion(settings, expected):
    assert set(ranks(adapted(**settings))) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(r=9), r"r=9 is above the size of model.layers.0.self_attn.k_proj.*at most 8"),
        (dict(r=128), r"r=128 is above the size"),
        (dict(target_modules=["q_proj", "vproj"]), r"'vproj' matches no layer. Did you mean \['v_proj'\]"),
        (dict(target_modules="q_proj"), r"whole name.*Did you mean \['q_proj'\]"),
        (dict(exclude_modules=".*"), r"matches no layer outside exclude_modules"),
        (dict(target_modules=["q_proj", "embed_tokens"]), r"embed_tokens is a Embedding.*modules_to_save"),
    ],
)
def test_a_bad_rank_or_target_is_refused_before_the_model_changes(settings, message):
    base = tiny_model()
    with pytest.raises(InputError, match=message):
        get_peft_model(base, CURLoRAConfig(**settings))
    assert base.state_dict().keys() == tiny_model().state_dict().keys()
    assert all(parameter.requires_grad for parameter in base.parameters())


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_weight_with_nothing_to_draw_is_refused_by_name(value):
    base = tiny_model()
    base.model.layers[1].mlp.up_proj.weight.data.fill_(value)
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj is all zeros or not finite"):
        get_peft_model(base, CURLoRAConfig())


def test_layers_that_are_never_called_get_no_adapter():
    assert set(ranks(get_peft_model(nn.TransformerEncoderLayer(8, 2, 16), CURLoRAConfig()))) == {"linear1", "linear2"}
    mamba = MambaForCausalLM(MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1))
    assert set(ranks(get_peft_model(mamba, CURLoRAConfig()))) == {"in_proj", "x_proj"}
    with pytest.raises(InputError, match="would never train"):
        get_peft_model(nn.TransformerEncoderLayer(8, 2, 16), CURLoRAConfig(target_modules=["out_proj"]))

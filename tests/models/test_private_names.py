"""Fails when PEFT or bitsandbytes changes a name or a layout that we rely on and that it does not promise."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from chunk_trl.models import adapted
from chunk_trl.models.adapters import internals
from chunk_trl.models.adapters.internals import is_quantized, prevent_repacking, was_conv1d
from tests.tiny import save_tiny, tiny_model


def test_a_peft_model_unwraps_to_the_model_and_the_names_that_it_was_built_on():
    base = tiny_model()
    names = set(base.state_dict())
    assert (adapted.unwrapped(base), adapted.active_config(base), adapted.tuner_prefix(base)) == (base, None, None)
    model = get_peft_model(base, config := LoraConfig(modules_to_save=["norm"], trainable_token_indices=[3]))
    assert (adapted.unwrapped(model), adapted.active_config(model)) == (base, config)
    assert adapted.tuner_prefix(model) == "lora_"
    own = (name for name in model.state_dict() if "default" not in name)
    assert {adapted.plain_name(name.removeprefix(adapted.PREFIX)) for name in own} == names


def test_peft_matches_targets_as_we_ask_it_to():
    config = LoraConfig(target_modules=["q_proj"], exclude_modules=r".*\.1\..*", alpha_pattern={"q_proj": 3})
    assert len(internals.all_linear(config, tiny_model())) == 3 * 7 and config.target_modules == {"q_proj"}
    assert [internals.is_target(config, f"layers.{layer}.q_proj") for layer in (0, 1)] == [True, False]
    assert [internals.lora_alpha(config, f"a.{name}_proj") for name in "qk"] == [3, 8]
    experts = (LoraConfig(target_modules=[name]) for name in ("w2", "q_proj"))
    assert [internals.targets_parameters(each, tiny_model("mixtral")) for each in experts] == [True, False]


@pytest.mark.parametrize(("family", "indices"), [("llama_tied", [3]), ("llama", {"embed_tokens": [3], "lm_head": [3]})])
def test_tokens_added_later_are_as_if_the_config_had_named_them(family, indices):
    def build(**options):
        return get_peft_model(tiny_model(family).bfloat16(), LoraConfig(modules_to_save=["norm"], **options))

    internals.add_trainable_tokens(late := build(), indices)
    ours, theirs = (
        {name: (weight.shape, weight.requires_grad) for name, weight in model.named_parameters()}
        for model in (late, build(trainable_token_indices=indices))
    )
    assert ours == theirs


def test_bitsandbytes_layers_show_their_origin_and_their_repacking_switch(tmp_path):
    pytest.importorskip("bitsandbytes")
    options = dict(quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu", dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, "gpt2"), **options)
    layer = model.transformer.h[0].attn.c_attn
    assert is_quantized(layer) and was_conv1d(layer)
    assert not (is_quantized(model.lm_head) or was_conv1d(model.lm_head))
    assert "support_avx512bf16_for_cpu" in vars(layer) and hasattr(layer.weight.quant_state, "absmax")
    layer.support_avx512bf16_for_cpu = True
    prevent_repacking(model)
    assert layer.support_avx512bf16_for_cpu is False

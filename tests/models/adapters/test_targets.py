import pytest
from peft import LoHaConfig, LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoModelForCausalLM, MixtralConfig

from chunk_trl import CURLoRAConfig
from chunk_trl.errors import InputError
from chunk_trl.models.adapters.targets import aim_adapter, describe_reach
from tests.current import CURRENT, TOWER_WORDS, current_model
from tests.tiny import tiny_model


def aimed(model, config=None, **options):
    return get_peft_model(model, aim_adapter(config or LoraConfig(), model, **options))


def targets(model):
    return {name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}


def leaves(model):
    return {name.removesuffix(".base_layer").rpartition(".")[2] for name in targets(model)}


@pytest.mark.parametrize("kind", CURRENT)
def test_no_default_is_on_a_tower_the_head_or_a_router(kind):
    for model in (aimed(current_model(kind)), get_peft_model(current_model(kind), CURLoRAConfig(r=8))):
        assert {"q_proj", "qkv_proj"} & leaves(model)
        assert not {"lm_head", "router", "shared_expert_gate"} & leaves(model)
        assert not any(word in name for name in targets(model) for word in TOWER_WORDS)


def test_loras_default_is_every_linear_layer_and_another_method_keeps_pefts():
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
    for family in ("llama", "qwen3"):
        assert leaves(aimed(tiny_model(family))) == {*attention, "gate_proj", "up_proj", "down_proj"}
    assert leaves(aimed(tiny_model(), LoHaConfig())) == {"q_proj", "v_proj"}
    mixtral = AutoModelForCausalLM.from_config(MixtralConfig(**CURRENT["phi3"], num_local_experts=3))
    assert leaves(aimed(mixtral)) == {*attention, "experts"}
    assert leaves(aimed(current_model("phi3"))) == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
    assert leaves(aimed(current_model("gpt_oss"))) == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}


def test_named_layers_reach_a_tower_only_with_images_and_the_users_exclusions_stay():
    config = LoraConfig(target_modules=["q_proj", "v_proj"], exclude_modules=["v_proj"])
    assert leaves(model := aimed(current_model("gemma3"), config)) == {"q_proj"}
    assert len(targets(model)) == 2
    assert len(targets(aimed(current_model("gemma3"), config, train_towers="all"))) == 3
    with pytest.raises(InputError, match="only layers of a tower that rests"):
        aimed(current_model("gemma3"), LoraConfig(target_modules=["fc1"]))


def test_dropout_goes_only_where_fused_experts_are_adapted():
    model = current_model("qwen3_moe")
    assert aim_adapter(LoraConfig(target_modules=["q_proj"], lora_dropout=0.1), model).lora_dropout == 0.1
    with pytest.warns(UserWarning, match=r"lora_dropout 0\.1 is not used"):
        assert aim_adapter(LoraConfig(target_modules=["down_proj"], lora_dropout=0.1), model).lora_dropout == 0


@pytest.mark.parametrize(
    ("config", "words", "experts"),
    [
        (LoraConfig(), ("_proj",), "routed experts included"),
        (CURLoRAConfig(), ("_proj",), "routed experts included"),
        (LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), ("q_proj", "lm_head"), "none of the"),
    ],
)
def test_the_reach_is_the_share_of_the_weights_under_the_adapter(config, words, experts):
    sizes = {name: weight.numel() for name, weight in current_model("qwen3_moe").named_parameters()}
    share = sum(size for name, size in sizes.items() if any(word in name for word in words)) / sum(sizes.values())
    line = describe_reach(aimed(current_model("qwen3_moe"), config))
    assert f"reaches {share:.1%} " in line and experts in line

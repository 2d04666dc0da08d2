import pytest
import torch
from peft import PeftModel

from chunk_trl import CURLoRAConfig
from chunk_trl.curlora.export import to_lora
from chunk_trl.errors import InputError
from tests.curlora.adapted import adapted, differ, export, logits
from tests.tiny import tiny_model

FACTORS = {
    "layer.curlora_C.weight": torch.tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]]),
    "layer.curlora_U.weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
    "layer.curlora_R.weight": torch.tensor([[5.0, 6.0, 7.0], [8.0, 9.0, 0.0]]),
}


def test_known_factors_give_known_lora_matrices():
    config, tensors = to_lora(CURLoRAConfig(r=2, alpha=0.5), FACTORS)
    assert (config.r, config.lora_alpha) == (2, 2)
    assert {key: tensor.tolist() for key, tensor in tensors.items()} == {
        "layer.lora_A.weight": [[5, 6, 7], [8, 9, 0]],
        "layer.lora_B.weight": [[0.5, 1], [3, 4], [2, 3]],
    }


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("settings", [dict(r=None), dict(alpha=0.7), dict(orthonormal=False, alpha=3)])
def test_exported_lora_equals_the_adapter_and_its_merge(family, settings, tmp_path):
    model = adapted(family, **settings)
    model.save_pretrained(tmp_path / "adapter")
    config = export(tmp_path / "adapter", tmp_path / "lora")
    assert config.fan_in_fan_out == (family == "gpt2")
    assert not config.rank_pattern
    lora = PeftModel.from_pretrained(tiny_model(family), tmp_path / "lora")
    assert differ(logits(lora), logits(tiny_model(family)))
    torch.testing.assert_close(logits(lora), logits(model))
    torch.testing.assert_close(lora.merge_and_unload().state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"layer.lora_A.weight": torch.ones(2, 3)}, "no CURLoRA tensors"),
        ({"layer.curlora_U.weight": torch.ones(2, 2)}, "lack curlora_C and curlora_R for layer"),
        ({**FACTORS, "layer.curlora_U.weight": torch.ones(3, 3)}, "do not fit"),
        ({**FACTORS, "layer.curlora_U.weight": torch.ones(0)}, "do not fit"),
    ],
)
def test_broken_weights_are_refused(tensors, message):
    with pytest.raises(InputError, match=message):
        to_lora(CURLoRAConfig(), tensors)

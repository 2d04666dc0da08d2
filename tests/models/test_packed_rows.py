import pytest
import torch
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from chunk_trl.errors import InputError
from chunk_trl.models.packed_rows import require_rows_apart
from chunk_trl.models.towers import expose_backbone
from tests.current import current_model
from tests.tiny import tiny_model


class Mixer(torch.nn.Module):
    """A causal convolution in place of an MLP, which is told nothing of where a row ends."""

    def __init__(self, width):
        super().__init__()
        self.conv = torch.nn.Conv1d(16, 16, width, padding=width - 1)

    def forward(self, states):
        return self.conv(states.mT).mT[:, : states.shape[1]]


def test_a_layer_that_silently_mixes_packed_rows_is_refused_and_one_that_does_not_is_let_through():
    model, collator = tiny_model(), DataCollatorForLanguageModeling(0, padding_free=True)
    model.model.layers[0].mlp = Mixer(1)
    require_rows_apart(model, collator)
    model.model.layers[0].mlp = Mixer(2)
    with pytest.raises(InputError, match=r"\(Mixer\) carry their state from one row into the next"):
        require_rows_apart(model, collator)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "llama4", "mistral3", "qwen3_vl"])
def test_a_multimodal_model_that_keeps_rows_apart_is_let_through(kind):
    expose_backbone(model := current_model(kind))
    require_rows_apart(model, DataCollatorForLanguageModeling(0, padding_free=True))


def test_a_multimodal_model_that_attends_across_rows_is_refused():
    text = dict(vocab_size=16, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    text |= dict(num_key_value_heads=1, rope_parameters=dict(rope_theta=1e4, mrope_section=[4, 2, 2]))
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=16, patch_size=2)
    model = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    with pytest.raises(InputError, match="qwen2_5_vl: its attention layers let one row see the row before it"):
        require_rows_apart(model, DataCollatorForLanguageModeling(0, padding_free=True))

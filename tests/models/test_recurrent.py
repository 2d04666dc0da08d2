import pytest
import torch
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from chunk_trl.errors import InputError
from chunk_trl.models.recurrent import require_rows_apart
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

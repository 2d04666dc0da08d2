import torch

from chunk_trl.models.split_weights import layer_by_layer
from tests.tiny import tiny_model

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def test_a_model_on_the_host_runs_on_the_card_with_one_layer_there_at_a_time():
    model, ids, placed = tiny_model("llama_tied"), torch.arange(3, 11)[None], []
    wanted = model(ids).logits
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(
            lambda *_: placed.append(sum(each.mlp.up_proj.weight.is_cuda for each in model.model.layers))
        )

    with layer_by_layer(model, DEVICE):
        found = model(ids.to(DEVICE)).logits

    torch.testing.assert_close(found.cpu(), wanted, atol=1e-3, rtol=0)
    assert placed == [DEVICE.type == "cuda"] * 3
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cpu"}

"""What a card without flash attention or bf16, and an older torch, must not make worse."""

import pytest
import torch

from chunk_trl.models.card_kernels import suit_kernels_to_card
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_grouped_query_attention_never_builds_the_whole_square(dtype):
    suit_kernels_to_card()
    heads, tokens = 8, 512
    model = tiny_model(hidden_size=64, num_attention_heads=heads, num_key_value_heads=2, num_hidden_layers=1)
    ids = torch.arange(tokens)[None] % 200
    model.set_attn_implementation("eager")
    wanted = model.model(ids).last_hidden_state
    model.set_attn_implementation("sdpa")
    model.to("cuda", dtype).model(ids[:, :8].cuda()).last_hidden_state.sum().backward()  # cuBLAS takes its workspaces

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = model.model(ids.cuda()).last_hidden_state
    found.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < heads * tokens**2 * 4 / 2
    torch.testing.assert_close(found.float().cpu(), wanted, atol=1e-4 + 8 * torch.finfo(dtype).eps, rtol=0)


def test_experts_run_where_torch_reports_no_memory_clock(monkeypatch):
    suit_kernels_to_card()
    model, ids = tiny_model("mixtral", hidden_size=64, intermediate_size=128), torch.arange(3, 20)[None]
    wanted = model(ids).logits
    properties = torch.cuda.get_device_properties(0)

    class Older:
        major, minor = properties.major, properties.minor

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: Older)
    torch.testing.assert_close(model.cuda()(ids.cuda()).logits.cpu(), wanted, atol=1e-4, rtol=0)

import os

import pytest

from chunk_trl.models import hub_kernels


@pytest.mark.parametrize(
    "attention, installed, switch",
    [
        ("sdpa", False, "NO"),
        ("flash_attention_2", True, "NO"),
        ("flash_attention_2", False, None),
        ("kernels-community/flash-attn2", True, None),
    ],
)
def test_the_hub_stays_open_only_for_an_attention_that_must_come_from_it(monkeypatch, attention, installed, switch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(hub_kernels, "find_spec", lambda name: installed)
    with hub_kernels.without_hub_kernels({"attn_implementation": attention}):
        assert os.environ.get("USE_HUB_KERNELS") == switch

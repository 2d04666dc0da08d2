import os

import pytest

from chunk_trl.models import unasked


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
    monkeypatch.setattr(unasked, "find_spec", lambda name: installed)
    with unasked.without_hub_kernels({"attn_implementation": attention}):
        assert os.environ.get("USE_HUB_KERNELS") == switch

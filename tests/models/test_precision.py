import pytest
import torch

from chunk_trl.errors import InputError
from chunk_trl.models.precision import choose_precision


@pytest.mark.parametrize(
    "kind, native_bf16, given, dtype, mixed",
    [
        ("cpu", False, {}, "float32", None),
        ("cpu", False, {"bf16": True}, "float32", "bf16"),
        ("cpu", False, {"dtype": "bfloat16"}, "bfloat16", None),
        ("mps", False, {}, "float32", None),
        ("cuda", True, {}, "bfloat16", "bf16"),
        ("cuda", False, {}, "float16", "fp16"),
        ("cuda", True, {"fp16": True}, "float16", "fp16"),
        ("cuda", True, {"dtype": "float16"}, "float16", "fp16"),
        ("cuda", True, {"bf16": False}, "float32", None),
        ("cuda", True, {"dtype": "float32"}, "float32", None),
        ("cuda", True, {"chunk_tuning": False}, "float32", "bf16"),
        ("cuda", True, {"chunk_tuning": False, "peft_type": "lora"}, "bfloat16", "bf16"),
    ],
)
def test_precision_follows_the_device_and_what_was_asked(monkeypatch, kind, native_bf16, given, dtype, mixed):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native_bf16)
    assert choose_precision(kind, given) == {"dtype": dtype, "bf16": mixed == "bf16", "fp16": mixed == "fp16"}


def test_dense_training_of_fp16_weights_is_refused():
    with pytest.raises(InputError, match="--dtype float16"):
        choose_precision("cpu", {"dtype": "float16", "chunk_tuning": False})

"""The one rule for precision: which type the weights are held in, and which type autocast computes in."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from chunk_trl.errors import InputError


def card_has_bf16() -> bool:
    """Cards before Ampere only emulate it, which is slower than fp32."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def autocast_dtype(args: Any) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def choose_precision(device: str, given: Mapping[str, Any], native_bf16: bool | None = None) -> dict[str, Any]:
    """Values for `dtype`, `bf16` and `fp16`. What the user set stands, and the rest is made to agree with it.

    `native_bf16` describes a card that is not there to ask.
    """
    dtype, mixed = given.get("dtype"), _asked_mixed_precision(given)
    if mixed is None:
        mixed = "no"
        if device == "cuda" and dtype != "float32":
            native_bf16 = card_has_bf16() if native_bf16 is None else native_bf16
            mixed = "bf16" if native_bf16 and dtype != "float16" else "no" if dtype == "bfloat16" else "fp16"
            mixed = "no" if given.get(mixed) is False else mixed

    # Chunks and adapters train in fp32 over half-precision weights. Dense training has no such master copy.
    dense = given.get("chunk_tuning") is False and not (given.get("peft_type") or given.get("use_peft"))
    if dtype is None:
        halve = device != "cpu" and not dense and mixed != "no"
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[mixed] if halve else "float32"
    if dense and dtype == "float16":
        raise InputError(
            "--dtype float16 cannot be trained with --chunk_tuning false: Adam's state underflows in float16. "
            "Leave --dtype unset, or keep chunk tuning on."
        )
    return {"dtype": dtype, "bf16": mixed == "bf16", "fp16": mixed == "fp16"}


def _asked_mixed_precision(given: Mapping[str, Any]) -> str | None:
    asked = [name for name in ("bf16", "fp16") if given.get(name)]
    if len(asked) == 2:
        raise InputError("--bf16 and --fp16 are both set. Keep one.")
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
    return asked[0] if asked else launcher if launcher in ("bf16", "fp16") else None

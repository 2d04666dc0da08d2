"""ChunkFT's environment variables, all read here. `scripts/run_chunkft.sh --help` lists them."""

import os
import warnings
from dataclasses import dataclass, fields
from typing import Self

from ...errors import InputError

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class OffloadSettings:
    """Each field is the variable `CHUNKFT_<FIELD>`. None of them changes a trained weight."""

    enable_prefetch: bool = True
    async_offload: bool = True
    pin_memory: bool = True
    cuda_sync: bool = False
    empty_cache: bool = False
    debug_gpu_usage: bool = False

    @classmethod
    def read(cls, prefetch: bool = True) -> Self:
        """Prefetching needs both the argument and the variable to allow it."""
        if _read("enable_monkey_patches", False):
            warnings.warn("CHUNKFT_ENABLE_MONKEY_PATCHES has no effect: chunk-trl has no monkey patches.", stacklevel=2)
        values = {field.name: _read(field.name, bool(field.default)) for field in fields(cls)}
        return cls(**values | {"enable_prefetch": prefetch and values["enable_prefetch"]})


def _read(field: str, default: bool) -> bool:
    name = f"CHUNKFT_{field.upper()}"
    text = os.environ.get(name, "").strip()
    if text and text.lower() not in _WORDS:
        raise InputError(f"{name} is {text!r}; set it to 1 or 0, or unset it.")
    return _WORDS[text.lower()] if text else default

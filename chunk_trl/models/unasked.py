"""What other libraries would load unasked: kernels from the Hub, DeepSpeed and bitsandbytes.

The two packages print warnings when they are imported. transformers fetches kernels whenever a model loads on a GPU.
Offline that fails. Online it runs downloaded code in place of the layers that the plan and the check assume.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate.utils import other

_SWITCH = "USE_HUB_KERNELS"


@contextmanager
def without_hub_kernels(options: Mapping[str, Any] | None = None) -> Iterator[None]:
    """For the models that another library loads in here, where we cannot pass `use_kernels=False` ourselves.

    `options` are the user's arguments to `from_pretrained`. They, or the variable, may ask for kernels.
    """
    options = options or {}
    if _SWITCH in os.environ or options.get("use_kernels") or _is_on_the_hub(str(options.get("attn_implementation"))):
        yield
        return
    os.environ[_SWITCH] = "NO"
    try:
        yield
    finally:
        del os.environ[_SWITCH]


def _is_on_the_hub(attention: str) -> bool:
    """Named by its repo, or FlashAttention with none installed, for which transformers takes the Hub's build."""
    return "/" in attention or (
        "flash" in attention and not any(map(find_spec, ("flash_attn", "flash_attn_interface")))
    )


@contextmanager
def unused_packages_quiet(*, uses_bitsandbytes: bool = False) -> Iterator[None]:
    """For the length of one command or run. Afterwards all is as it was."""
    log = logging.getLogger("bitsandbytes")  # PEFT imports it for any adapter.
    level, is_available = log.level, other.is_deepspeed_available
    log.setLevel(logging.NOTSET if uses_bitsandbytes else logging.CRITICAL)
    # To unwrap any model, accelerate imports DeepSpeed for the class of its engine. Until then there can be no engine.
    other.is_deepspeed_available = lambda: sys.modules.get("deepspeed") is not None
    try:
        yield
    finally:
        log.setLevel(level)
        other.is_deepspeed_available = is_available

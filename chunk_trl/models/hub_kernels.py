"""Keep transformers from fetching kernels from the Hub, which it does by default whenever a model loads on a GPU.

Offline that fails. Online it runs downloaded code in place of the layers that the plan and the check assume.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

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

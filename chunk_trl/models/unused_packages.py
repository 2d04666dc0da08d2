"""DeepSpeed and bitsandbytes print warnings when they are imported, and other libraries import them unasked."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import other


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

"""DeepSpeed and bitsandbytes print warnings when they are imported, and other libraries import them unasked."""

import logging
import sys
import traceback

import accelerate.utils.other

_BITSANDBYTES_LOGGERS = ("bitsandbytes", "bitsandbytes.cextension", "bitsandbytes.backends.cpu.ops")


def keep_unused_packages_quiet() -> None:
    # To unwrap any model, accelerate imports DeepSpeed for the class of its engine. Until then there can be no engine.
    accelerate.utils.other.is_deepspeed_available = _deepspeed_is_imported
    for name in _BITSANDBYTES_LOGGERS:
        logging.getLogger(name).addFilter(_is_not_of_an_import_by_peft)


def _deepspeed_is_imported() -> bool:
    return sys.modules.get("deepspeed") is not None


def _is_not_of_an_import_by_peft(_: logging.LogRecord) -> bool:
    """PEFT imports bitsandbytes for any adapter. Whoever loads a quantized model has imported it before."""
    frames = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    return not (("bitsandbytes", "<module>") in frames and any(module.startswith("peft.") for module, _ in frames))

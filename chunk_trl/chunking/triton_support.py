"""Whether Triton kernels run on a device. Triton builds their launchers with a C compiler, which slim images lack."""

import warnings
from functools import cache

import torch
from transformers.utils import is_triton_available


@cache
def triton_runs(device: torch.device) -> bool:
    """Found by running one, since a compiler without Python's headers, or too old a card, fails only then."""
    if not _is_expected(device):
        return False
    try:
        _run_a_kernel(device)
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        warnings.warn(
            f"Triton cannot build its kernels here ({reason}), so chunk-trl's own head and plain torch operations "
            "take their place, which is slower. It needs a C compiler and Python's headers (gcc, python3-dev)."
            " Cards older than compute capability 7 cannot run it.",
            stacklevel=2,
        )
        return False
    return True


def triton_is_broken(device: torch.device) -> bool:
    """TRL's own head would call it, and fail."""
    return _is_expected(device) and not triton_runs(device)


def _is_expected(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") and is_triton_available()


def _run_a_kernel(device: torch.device) -> None:
    from chunk_trl.chunking.kernels import probe

    probe(device)

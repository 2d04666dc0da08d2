"""Builds and loads the card's C++. Import this before torch, which asks only once whether it has CUDA."""

import ctypes
import hashlib
import subprocess
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = distribution("torch")
_HEADERS, _LIBRARIES = (Path(str(_TORCH.locate_file(f"torch/{folder}"))) for folder in ("include", "lib"))


def _built() -> Path:
    sources = b"".join(path.read_bytes() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))))
    digest = hashlib.sha256(_TORCH.version.encode() + sources).hexdigest()[:12]
    target = _SOURCE.parents[2] / "build" / f"rehearsal-{digest}.so"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            torch = [f"-I{_HEADERS}", f"-L{_LIBRARIES}", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", "-Og", _SOURCE, *torch, "-o", target], check=True)
    return target


ctypes.CDLL(str(_LIBRARIES / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
ctypes.CDLL(str(_LIBRARIES / "libtorch_cpu.so"))
library = ctypes.CDLL(str(_built()))
library.pin.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
library.unpin.argtypes = [ctypes.c_void_p]
library.pin.restype = ctypes.c_bool

# Each is read and set as `.value`.
waiting_is_an_error = ctypes.c_bool.in_dll(library, "waiting_is_an_error")
error_is_pending = ctypes.c_bool.in_dll(library, "error_is_pending")
used, peak, capacity, pinned, pinnable = (
    ctypes.c_int64.in_dll(library, f"{name}_bytes") for name in ("used", "peak", "capacity", "pinned", "pinnable")
)

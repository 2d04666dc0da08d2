"""Find llama.cpp's programs and its converter, and run them so that none outlives us."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from chunk_trl.artifacts.gguf.converter_source import SCRIPT, cached_converter
from chunk_trl.errors import InputError

_INSIDE = ("", "bin", "build/bin", "build/bin/Release", "Library/bin")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class LlamaCpp:
    server: Path
    quantizer: Path
    converter: Path


def _folders(named: str | os.PathLike[str] | None) -> list[Path]:
    folders = []
    for source, name in (("--llama_cpp", named), ("$LLAMA_CPP", os.environ.get("LLAMA_CPP"))):
        if name and not Path(name).expanduser().is_dir():
            raise InputError(f"{source} names {name}, which is not a folder; give llama.cpp's checkout or its prefix.")
        folders += [Path(name).expanduser().absolute() / inside for inside in _INSIDE] if name else []
    return folders


def find_program(name: str, named: str | os.PathLike[str] | None = None) -> Path:
    found = shutil.which(name, path=os.pathsep.join([*map(str, _folders(named)), *os.get_exec_path()]))
    if found is None:
        raise InputError(
            f"llama.cpp's {name} is not in --llama_cpp, in $LLAMA_CPP or on PATH. Install it with `micromamba create "
            "-p ~/llama.cpp -c conda-forge llama.cpp` (conda takes the same words) and add --llama_cpp ~/llama.cpp, or "
            "with `brew install llama.cpp` or `winget install llama.cpp`."
        )
    return Path(found)


def find_llama_cpp(named: str | os.PathLike[str] | None) -> LlamaCpp:
    """The converter is a checkout's own, or else the pinned one, which is fetched on first use."""
    server, quantizer = find_program("llama-server", named), find_program("llama-quantize", named)
    own = next((folder / SCRIPT for folder in _folders(named) if (folder / SCRIPT).is_file()), None)
    return LlamaCpp(server, quantizer, own or cached_converter())


@contextmanager
def running(command: Sequence[Any], log: IO[bytes], variables: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """The user's LLAMA_* variables are withheld: they could open another port, or replace the file's template."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    # Linux then ends the child even if this process is killed outright.
    tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL) if sys.platform == "linux" else None
    try:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**inherited, **variables},
            preexec_fn=tie,
        )
    except OSError as error:
        raise InputError(f"{command[0]} does not start ({error.strerror}); install llama.cpp again.") from error
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def complaint(log: IO[bytes]) -> str:
    """What a program that failed had to say: a traceback's last line, or else its first error."""
    log.seek(0)
    text = log.read().decode(errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["it gave no reason"]
    errors = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
    return (errors[0] if errors and "Traceback" not in text else lines[-1])[:400].rstrip(".")

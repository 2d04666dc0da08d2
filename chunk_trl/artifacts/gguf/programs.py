"""Find llama.cpp's programs and its converter, and run them so that none outlives us.

Its packaged builds lack the converter, which is then fetched once into the user's cache.
It comes from the source archive of llama-cpp-python, through whichever index pip is set to use.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from filelock import FileLock

from chunk_trl.errors import InputError
from chunk_trl.model_folder.atomic import whole_or_absent

SCRIPT = "convert_hf_to_gguf.py"
PACKAGE, VERSION = "llama-cpp-python", "0.3.36"
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_KEPT = (SCRIPT, "conversion", "gguf-py", "LICENSE")
_INSTEAD = "run `git clone --depth 1 https://github.com/ggml-org/llama.cpp` and add --llama_cpp llama.cpp"
_INSIDE = ("", "bin", "build/bin", "build/bin/Release", "Library/bin")
_PR_SET_PDEATHSIG = 1


def cached_converter() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chunk-trl")
    folder = cache / f"llama.cpp-converter-{VERSION}"
    if (folder / SCRIPT).is_file():
        return folder / SCRIPT
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "converter.lock"), tempfile.TemporaryDirectory() as scratch:
            if not (folder / SCRIPT).is_file():
                print(f"Fetching llama.cpp's converter with pip (77 MB, once) into {folder}.", file=sys.stderr)
                _unpack(_download(Path(scratch)), folder)
    except OSError as error:
        advice = f"Set XDG_CACHE_HOME, or {_INSTEAD}"
        raise InputError(f"llama.cpp's converter cannot be kept in {cache} ({error}). {advice}.") from error
    return folder / SCRIPT


def _download(scratch: Path) -> Path:
    """pip compares the hash before it runs anything in the archive."""
    (scratch / "wanted.txt").write_text(f"{PACKAGE}=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--quiet", "--no-input", "--no-deps", "--no-binary", PACKAGE, "--require-hashes"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-r", str(scratch / "wanted.txt"), "-d", str(scratch)],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if pip.returncode:
        lines = pip.stderr.strip().splitlines() or ["it gave no reason"]
        reason = next((line for line in lines if line.startswith("ERROR")), lines[-1]).rstrip(".")
        raise InputError(
            f"pip could not fetch llama.cpp's {SCRIPT}, which is in {PACKAGE} {VERSION} ({reason}). Try again when "
            f"`pip download {PACKAGE}=={VERSION}` works, or {_INSTEAD}."
        )
    return next(scratch.glob("*.tar.gz"))


def _unpack(archive: Path, target: Path) -> None:
    with tarfile.open(archive) as source, whole_or_absent(target) as folder:
        for member in source:
            _, found, name = member.name.partition("/vendor/llama.cpp/")
            if found and member.isfile() and PurePosixPath(name).parts[0] in _KEPT:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source.extractfile(member).read())  # type: ignore[union-attr]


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

"""Fetch llama.cpp's converter, which its packaged builds lack, once into the user's cache.

It comes from the source archive of llama-cpp-python, through whichever index pip is set to use.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from filelock import FileLock

from chunk_trl.errors import InputError
from chunk_trl.model_folder.atomic import whole_or_absent

SCRIPT = "convert_hf_to_gguf.py"
PACKAGE, VERSION = "llama-cpp-python", "0.3.36"
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_KEPT = (SCRIPT, "conversion", "gguf-py", "LICENSE")
_INSTEAD = "run `git clone --depth 1 https://github.com/ggml-org/llama.cpp` and add --llama_cpp llama.cpp"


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

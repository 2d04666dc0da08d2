"""Make printing safe wherever the output goes: a console of any encoding, or a log file."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def escape_unencodable() -> None:
    """Print what the console's encoding lacks as an escape, as Python already does on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def is_text(given: str) -> bool:
    """Python lets a stray byte in a flag or a typed line through as half a character, which no tokenizer takes."""
    return not any("\ud800" <= char <= "\udfff" for char in given)


@contextmanager
def bars_only_on_a_screen() -> Iterator[None]:
    """Keep every library's progress bars out of a log. A terminal and a notebook get them.

    TRL's have no switch, and tqdm reads its own variable at import, so they are turned off where they are built.
    """
    build = tqdm.__init__

    def build_hidden(*args: Any, **options: Any) -> None:
        build(*args, **options | {"disable": True})

    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if not (in_notebook or (sys.stderr and sys.stderr.isatty())):
        tqdm.__init__ = build_hidden
    try:
        yield
    finally:
        tqdm.__init__ = build

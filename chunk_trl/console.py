"""Make printing safe wherever the output goes: a console of any encoding, or a log file."""

import io
import sys


def escape_unencodable() -> None:
    """Print what the console's encoding lacks as an escape, as Python already does on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

"""A dataclass field that is also a flag and a YAML key."""

from dataclasses import field
from typing import Any


def flag(text: str, default: Any = None, **metadata: Any) -> Any:
    """`text` is its help. `--help` shows the first sentence, and any that starts with Unset or Default."""
    return field(default=default, metadata={"help": text, **metadata})

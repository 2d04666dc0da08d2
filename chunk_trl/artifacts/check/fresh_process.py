"""The script that the check runs: `observe`, in a process that cannot import chunk_trl.

usage: fresh_process.py REQUEST.json SEEN.json
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import transformers

if __name__ == "__main__":
    sys.modules["chunk_trl"] = None  # type: ignore[assignment]  # Importing it now raises.
    # The observer's few files import each other by relative names, so they also load under another package's name.
    sys.modules["observer"] = package = ModuleType("observer")
    package.__path__ = [str(Path(__file__).parents[2])]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    seen = import_module("observer.artifacts.check.observe").observe(json.loads(Path(sys.argv[1]).read_text()))
    Path(sys.argv[2]).write_text(json.dumps(seen))

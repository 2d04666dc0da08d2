"""Show what the trainer would see, without loading weights."""

import json
import os
import sys
from contextlib import redirect_stdout

from chunk_trl.api.inspection import InspectArguments, inspect
from chunk_trl.api.recipe import parse_for_task


def main(argv: list[str]) -> int:
    flags = parse_for_task(argv, "inspect", InspectArguments)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        result = inspect(flags, colour)
    print(json.dumps(result.to_json()) if flags.extra.json else result)
    return 0

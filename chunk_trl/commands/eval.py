"""Compare a tuned model with its base on held-out data."""

import json
import sys
from contextlib import redirect_stdout

from chunk_trl.api.evaluation import command_parser, evaluate_model


def main(argv: list[str]) -> int:
    options = command_parser().read(argv)
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        result = evaluate_model(**options)
    print(json.dumps(result.to_json(), indent=2) if options["json"] else result)
    return 0

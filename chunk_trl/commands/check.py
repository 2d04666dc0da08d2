"""Prove by inference that a saved model works."""

import json
from collections.abc import Sequence

from chunk_trl.artifacts.check.check_model import check_model
from chunk_trl.launch.parser.command import CommandParser


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("check", "Load a model in a fresh process, and compare it with the model that trained.")
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a model, or an adapter to merge and check")
    parser.sampling_flags()
    parser.flag("json", "print the result as JSON, not as a table", action="store_true")
    options = parser.read(argv)
    as_json = options.pop("json")
    result = check_model(**options)
    print(json.dumps(result.to_json(), indent=2) if as_json else result)
    return 0 if result.passed else 1

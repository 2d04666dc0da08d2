"""Write a GGUF file, and check it in llama.cpp."""

import json
import sys
from contextlib import redirect_stdout

from chunk_trl.api.export import ExportError, command_parser, export_gguf


def main(argv: list[str]) -> int:
    options = command_parser().read(argv)
    try:
        with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
            result = export_gguf(**options)
    except ExportError as failure:
        result = failure.result
    print(json.dumps(result.to_json(), indent=2) if options["json"] else result)
    return 0 if result.files else 1

"""`chunk-trl export`: a GGUF file that has been checked in llama.cpp, with a Modelfile for Ollama."""

import json
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from chunk_trl.artifacts.check.check_model import Sampling
from chunk_trl.artifacts.gguf.export import export_gguf
from chunk_trl.artifacts.gguf.findings import NO_THINKING
from chunk_trl.commands.parser import LLAMA_CPP_HELP, CommandParser


def main(argv: Sequence[str]) -> int:
    parser = CommandParser("export", "Merge if needed, convert to GGUF, quantize, and check the file in llama.cpp.")
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder or a Hub id")
    parser.add_argument("output", metavar="OUT.gguf", help="a new file")
    parser.flag(
        "quantize", "such as Q4_K_M or Q8_0 (default: 16 bits, or F32 if that blurs the fine-tune)", metavar="TYPE"
    )
    parser.flag("llama_cpp", LLAMA_CPP_HELP, metavar="DIR")
    parser.flag("base", "the base's folder or Hub id, if it has moved or the run has no record of it")
    parser.sampling_flags()
    parser.flag("json", "print the result as JSON, not as a table", action="store_true")
    options = parser.read(argv)
    as_json = options.pop("json")
    sampling = Sampling(*map(options.pop, ("prompts", "system", "max_new_tokens")))
    with redirect_stdout(sys.stderr):  # Whatever a library prints must not end up in the JSON.
        checked, written = export_gguf(**options, sampling=sampling)
    if as_json:
        print(json.dumps(checked.to_json() | {"files": list(map(str, written))}, indent=2))
    elif written:
        model, modelfile = (shlex.quote(str(path)) for path in written[:2])
        tower = f" --mmproj {shlex.quote(str(written[2]))}" if written[2:] else ""
        thinking = f" {NO_THINKING}" if any(NO_THINKING in row.detail for row in checked.check.findings) else ""
        print(f"{checked.check}\n\nWrote {', '.join(map(str, written))}. To run it:")
        print(f"  llama-server --model {model}{tower}{thinking}\n  ollama create my-model -f {modelfile}")
    else:
        print(f"{checked.check}\nNothing was written.")
    return 0 if written else 1

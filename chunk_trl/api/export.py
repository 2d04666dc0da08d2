"""`export_gguf`: a GGUF file that has been checked in llama.cpp, with a Modelfile for Ollama."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chunk_trl.api import Result, leaving_no_trace
from chunk_trl.artifacts.check.check_model import CheckResult, Sampling
from chunk_trl.artifacts.gguf import export
from chunk_trl.artifacts.gguf.findings import NO_THINKING
from chunk_trl.errors import RunError
from chunk_trl.launch.parser.command import LLAMA_CPP_HELP, CommandParser


class ExportError(RunError):
    """The model or its GGUF file failed the check, so nothing was written. `result` has the findings."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


def command_parser() -> CommandParser:
    parser = CommandParser("export", "Merge if needed, convert to GGUF, quantize, and check the file in llama.cpp.")
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder or a Hub id")
    parser.add_argument("path", metavar="OUT.gguf", help="a new file")
    parser.flag(
        "quantize", "such as Q4_K_M or Q8_0 (default: 16 bits, or F32 if that blurs the fine-tune)", metavar="TYPE"
    )
    parser.flag("llama_cpp", LLAMA_CPP_HELP, metavar="DIR")
    parser.flag("base", "the base's folder or Hub id, if it has moved or the run has no record of it")
    parser.sampling_flags()
    parser.flag("json", "print the result as JSON, not as a table", action="store_true")
    return parser


@leaving_no_trace()
def export_gguf(model: str | os.PathLike[str], path: str | os.PathLike[str], **flags: Any) -> Result:
    """Merge if needed, convert to GGUF, quantize, and check the file in llama.cpp. A failed check raises `RunError`.

    Args:
        model: a model or an adapter: a folder or a Hub id.
        path: the new file, ending in .gguf. A Modelfile for Ollama is written beside it.
        flags: those of `chunk-trl export`.

    Example:
        >>> export_gguf("outputs/mine", "mine.gguf", quantize="Q4_K_M").files
    """
    options = command_parser().read_keywords(flags)
    del options["json"]
    sampling = Sampling(*map(options.pop, ("prompts", "system", "max_new_tokens")))
    checked, written = export.export_gguf(os.fspath(model), os.fspath(path), **options, sampling=sampling)
    result = Result(
        **checked.to_json(), files=list(map(str, written)), page=_page(checked.check, written, checked.server_flags)
    )
    if not written:
        raise ExportError(result)
    return result


def _page(check: CheckResult, written: list[Path], tower_flags: Sequence[str]) -> str:
    if not written:
        return f"{check}\nNothing was written."
    model, modelfile = (shlex.quote(str(path)) for path in written[:2])
    tower = f" {shlex.join(['--mmproj', str(written[2]), *tower_flags])}" if written[2:] else ""
    thinking = f" {NO_THINKING}" if any(NO_THINKING in row.detail for row in check.findings) else ""
    return (
        f"{check}\n\nWrote {', '.join(map(str, written))}. To run it:\n"
        f"  llama-server --model {model}{tower}{thinking}\n  ollama create my-model -f {modelfile}"
    )

"""The GGUF files of a push: each is made from the staged model and checked, and joins it in the same commit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from chunk_trl.artifacts.check.check_model import CheckResult
from chunk_trl.artifacts.gguf import modelfile
from chunk_trl.artifacts.gguf.export import Checked, Conversion
from chunk_trl.artifacts.gguf.programs import LlamaCpp, find_llama_cpp
from chunk_trl.artifacts.gguf.types import parse_type
from chunk_trl.artifacts.saved import SavedModel, find_model
from chunk_trl.errors import RunError


@dataclass(frozen=True)
class WantedGGUF:
    types: list[str]
    tools: LlamaCpp
    source: SavedModel

    def add_to(self, staged: Path, repo_id: str, check: CheckResult, limit: int) -> dict[str, Checked]:
        """Each file's result, by its name in the repo. A file that fails is never sent, not even with --force."""
        name, results = repo_id.rpartition("/")[2], {}
        conversion = Conversion(self.tools, self.source, staged, staged.parent)
        for type_ in self.types:
            file = staged / f"{name}-{type_}.gguf"
            results[file.name] = checked = conversion.make(type_, file, check, limit)
            print(f"\n{file.name}\n{checked.check}")
            if failures := checked.check.failures:
                raise RunError(
                    f"Nothing was sent to {repo_id}, because the {type_} file failed its check in llama.cpp "
                    f"({failures[0].name}: {failures[0].detail}). {failures[0].cause} Or push without --gguf {type_}."
                )
        first = next(iter(results))
        tower = f"mmproj-{name}.gguf"
        has_tower = conversion.make_tower(staged / tower, staged / first)
        conversion.make_modelfile(staged / modelfile.NAME, *([first, tower] if has_tower else [first]))
        for note in conversion.notes:
            print(note)
        return results


def want_gguf(folder: Path, types: str | Sequence[str], llama_cpp: str | os.PathLike[str] | None) -> WantedGGUF | None:
    """Refuses now whatever would stop the export later."""
    if not types:
        return None
    parsed = [parse_type(name, "--gguf") for name in ([types] if isinstance(types, str) else types)]
    wanted = WantedGGUF(list(dict.fromkeys(parsed)), find_llama_cpp(llama_cpp), find_model(folder))
    wanted.source.config()
    return wanted

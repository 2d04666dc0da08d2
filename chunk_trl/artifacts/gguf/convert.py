"""Drive llama.cpp's converter and quantizer, around what they would get wrong about a tuned model."""

import json
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from chunk_trl.artifacts.gguf import run_converter
from chunk_trl.artifacts.gguf.programs import LlamaCpp, complaint, running
from chunk_trl.artifacts.gguf.reference import Reference
from chunk_trl.artifacts.saved import SavedModel
from chunk_trl.artifacts.staging import stage
from chunk_trl.errors import RunError
from chunk_trl.model_folder import files

_PIECES, _SPLITS = "tokenizer.model", "do_image_splitting"


def run(what: str, command: Sequence[Any]) -> None:
    with tempfile.TemporaryFile() as log, running(command, log, {"HF_HUB_OFFLINE": "1"}) as process:
        if process.wait():
            reason = "it was killed, probably for lack of memory" if process.returncode == -9 else complaint(log)
            raise RunError(f"llama.cpp's {what} failed: {reason}.")


def stage_for_converter(folder: Path, source: SavedModel, tokenizer: Any, target: Path) -> None:
    """Links to the model's files, and what the converter reads of a SentencePiece tokenizer but is no longer saved."""
    stage(folder, target)
    _keep_one_tile(target)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not getattr(backend.model, "byte_fallback", False):
        return
    if not (target / _PIECES).exists() and (pieces := source.base_file(_PIECES)):
        shutil.copyfile(pieces, target / _PIECES)
    path, added = target / "tokenizer_config.json", tokenizer.added_tokens_decoder
    settings = files.read_json(path)
    settings["added_tokens_decoder"] = {id_: token.__getstate__() for id_, token in added.items()}
    if not isinstance(settings.get("extra_special_tokens"), dict):
        settings["extra_special_tokens"] = [token.content for token in added.values() if token.special]
    files.write_json(path, settings)  # It replaces the link, and not the user's file.


def _keep_one_tile(folder: Path) -> None:
    """SmolVLM's processor gives a lone tile once, and llama.cpp twice, unless the size to cut tiles from is 0."""
    for path in filter(Path.is_file, (folder / name for name in files.PROCESSOR)):
        content = files.read_json(path)
        own = content.get("image_processor", content)
        tile, whole = ((own.get(name) or {}) for name in ("max_image_size", "size"))
        if tile and (whole.get("longest_edge", math.inf) <= tile["longest_edge"] or not own.get(_SPLITS, True)):
            own["size"] = {"longest_edge": 0}
            files.write_json(path, content)


def convert(
    tools: LlamaCpp, folder: Path, target: Path, float_type: str, name: str, printed: list[int], *, tower: bool = False
) -> None:
    """`printed` are the special tokens that llama.cpp is to print."""
    flags = ["--outfile", target, "--outtype", float_type.lower(), f"--model-name={name}", *["--mmproj"] * tower]
    config = files.read_json(folder / files.CONFIG)
    # The layers that draft further tokens never train, and a config may announce them where the weights lack them.
    drafts = (config.get("text_config") or config).get("mtp_num_hidden_layers")
    if drafts and not tower and "--no-mtp" in tools.converter.read_text(encoding="utf-8"):
        flags.append("--no-mtp")
    with tempfile.TemporaryDirectory() as scratch:
        (listed := Path(scratch, "printed.json")).write_text(json.dumps(printed))
        # -P keeps this folder's modules from standing in for others of their names.
        run("converter", [sys.executable, "-P", run_converter.__file__, tools.converter, listed, folder, *flags])


def corrections(reference: Reference) -> list[str]:
    """The quantizer's flags that make the file stop and start as training did. The converter reads only EOS."""
    others = [token for token in reference.taught_stops if token != reference.tokenizer.eos_token_id]
    settings = [f"{role}_token_id=int:{token}" for role, token in zip(("eot", "eom"), others, strict=False)]
    if reference.tokenizer.bos_token_id is not None and reference.adds_bos != reference.opens_with_bos:
        settings.append(f"add_bos_token=bool:{str(reference.opens_with_bos).lower()}")
    return [word for setting in settings for word in ("--override-kv", f"tokenizer.ggml.{setting}")]


def quantize(tools: LlamaCpp, source: Path, target: Path, type_: str, flags: Sequence[str]) -> None:
    run("quantizer", [tools.quantizer, *flags, source, target, type_, torch.get_num_threads()])

"""A model in, GGUF files out: merge if needed, convert, quantize, and check each file in llama.cpp."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from chunk_trl.artifacts.check.check_model import CheckResult, Sampling, examine
from chunk_trl.artifacts.check.findings import Finding
from chunk_trl.artifacts.gguf import convert, divergence, modelfile
from chunk_trl.artifacts.gguf.divergence import parse_type
from chunk_trl.artifacts.gguf.findings import NO_THINKING, Examination
from chunk_trl.artifacts.gguf.image_check import judge_image
from chunk_trl.artifacts.gguf.programs import LlamaCpp, find_llama_cpp
from chunk_trl.artifacts.gguf.reference import Reference, take_reference
from chunk_trl.artifacts.gguf.server import ServerFault, serving
from chunk_trl.artifacts.merge.merge_adapter import merge_adapter
from chunk_trl.artifacts.saved import SavedModel, find_model
from chunk_trl.errors import InputError, RunError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.atomic import scratch_beside
from chunk_trl.model_folder.source import is_hub_id

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checked:
    """What llama.cpp made of one file. A figure is None if the check did not get that far."""

    type: str | None
    check: CheckResult
    kl_divergence: float | None = None
    top_token_agreement: float | None = None
    server_flags: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        figures = {
            name: getattr(self, name) for name in ("type", "kl_divergence", "top_token_agreement", "server_flags")
        }
        return self.check.to_json() | {"format_version": FORMAT_VERSION, **figures}


def check_file(
    tools: LlamaCpp, file: Path, type_: str, reference: Reference, source: CheckResult, limit: int
) -> Checked:
    rows: list[Finding] = []
    samples: list[Any] = []
    step, kl, agreement = "load", None, None
    try:
        with serving(tools.server, file) as server:
            rows.append(Finding(step, "pass", "llama-server loads the file"))
            asked = Examination(server, reference, type_)
            for rule in (asked.tokens, asked.template, asked.stop_token, asked.new_tokens, asked.tool_call):
                step = rule.__name__.replace("_", " ")
                rows += filter(None, [rule()])
            step = "distribution"
            likeliest = asked.likeliest()
            kl = divergence.kl_divergence(reference.log_probs, likeliest)
            agreement = divergence.top_token_agreement(reference.log_probs, likeliest)
            generation, samples = asked.answers(source, limit)
            rows += [asked.distribution(kl, agreement), *asked.update(likeliest), generation]
    except ServerFault as fault:
        cause = "The file is cut short or damaged, or this llama.cpp is older than the model; update it."
        rows.append(Finding(step, "fail", str(fault), cause))
    return Checked(type_, CheckResult(rows, samples, source.system), kl, agreement)


class Conversion:
    """One checked model on its way to any number of files, which are made in `scratch`."""

    def __init__(
        self, tools: LlamaCpp, source: SavedModel, whole: Path, scratch: Path, base: str | None = None
    ) -> None:
        self.tools, self.scratch = tools, scratch
        # Not the user's name for the file: llama.cpp changes how it tokenizes if it finds "phi3" in this one.
        origin = source.recorded_base()[0] or source.name
        self.name = f"Tuned from {origin}" if is_hub_id(origin) else "Tuned model"
        self.reference = take_reference(SavedModel(source.name, whole), source, base)
        self.folder = scratch / "for-converter"
        convert.stage_for_converter(whole, source, self.reference.tokenizer, self.folder)
        stored = str(shards.commonest_dtype(shards.read_checkpoint(self.folder).values()))
        self.float_type = "BF16" if "bfloat16" in stored else "F16"
        self.notes: list[str] = []

    def make(self, type_: str, file: Path, source: CheckResult, limit: int) -> Checked:
        float_type = "F32" if type_ == "F32" else self.float_type
        floats = self.scratch / f"converted-{float_type}.gguf"
        if not floats.exists():
            _progress(f"Converting to {float_type}.")
            convert.convert(self.tools, self.folder, floats, float_type, self.name, self.reference.printed)
        _progress(f"Writing {type_}, and checking it in llama.cpp.")
        convert.quantize(self.tools, floats, file, type_, convert.corrections(self.reference))
        return check_file(self.tools, file, type_, self.reference, source, limit)

    def make_tower(self, file: Path, language_model: Path, checked: Checked) -> Checked:
        """Write the model's image or audio encoder to `file`, if it has one that llama.cpp loads.

        A model that was trained on images is no use without it, so there it is a row of the check.
        """
        if not {"vision_config", "audio_config"} & set(files.read_json(self.folder / files.CONFIG)):
            return checked
        image, rows = self.reference.image, checked.check.findings
        float_type = "F32" if image and checked.type == "F32" else self.float_type
        flags = image.server_flags if image else []
        _progress("Converting the vision tower.")
        try:
            convert.convert(self.tools, self.folder, file, float_type, self.name, [], tower=True)
            with serving(self.tools.server, language_model, file, flags, image.prompt_tokens if image else 0) as server:
                if image is None:
                    return checked
                options = {"enable_thinking": False} if any(NO_THINKING in row.detail for row in rows) else {}
                row = judge_image(server, image, checked.type or float_type, self.reference.letter, **options)
        except (RunError, ServerFault) as error:
            file.unlink(missing_ok=True)
            if image is None:
                self.notes.append(f"The GGUF model takes text only, since its tower cannot be exported: {error}")
                return checked
            row = Finding("image", "fail", str(error), "This llama.cpp may not know the model's tower; update it.")
        return replace(checked, check=replace(checked.check, findings=[*rows, row]), server_flags=flags)

    def make_modelfile(self, file: Path, *file_names: str) -> None:
        text, notes = modelfile.write_modelfile(self.reference, *file_names)
        file.write_text(text, encoding="utf-8", newline="\n")
        self.notes += notes


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Python's default is to die at once, which would leave gigabytes behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _refuse_unusable(target: Path) -> None:
    if target.suffix.lower() != ".gguf" or not target.name.isprintable() or '"' in target.name:
        raise InputError(f"{target} is no name for the file; give one that ends in .gguf, without quotes in it.")
    for path in (target, _tower_beside(target)):
        if os.path.lexists(path):
            raise InputError(f"{path} exists; choose another name, or remove it first.")
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to; choose another place for {target.name}.")


def _tower_beside(target: Path) -> Path:
    return target.with_name(f"mmproj-{target.name}")


def _modelfile_beside(target: Path) -> Path:
    """The first name that is free, or that holds a file of ours which nobody has edited."""
    others = (f"{target.name}{f'.{number}' if number > 1 else ''}.{modelfile.NAME}" for number in count(1))
    for path in map(target.with_name, chain([modelfile.NAME], others)):
        with suppress(OSError):
            if not os.path.lexists(path) or modelfile.is_unedited(path.read_bytes()):
                break
    return path


def _blurs_the_update(checked: Checked) -> bool:
    rows = (row for row in checked.check.findings if row.name in ("update", "quantization"))
    return any(row.status in ("warn", "fail") for row in rows)


def export_gguf(
    model: str, output: str, *, quantize: str | None, llama_cpp: str | None, base: str | None, sampling: Sampling
) -> tuple[Checked, list[Path]]:
    """The result, and the files written: none unless both the model and its GGUF passed their checks."""
    target, type_ = Path(output).expanduser(), quantize and parse_type(quantize, "--quantize")
    _refuse_unusable(target)
    tools = find_llama_cpp(llama_cpp)
    source = find_model(model, base=base)
    source.config()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _tidy_on_sigterm(), scratch_beside(target) as scratch:
        whole, notes = source.folder, []
        if source.under:
            merged = merge_adapter(whole, scratch / "merged", base=source.under.name, revision=source.under.commit)
            whole, notes = merged.folder, str(merged).splitlines()
        _progress("Checking the model in transformers.")
        in_transformers = examine(whole, sampling, notes)
        if not in_transformers.passed:
            in_transformers.notes.append("The model fails its check in transformers, so it was not converted.")
            return Checked(type_, in_transformers), []
        conversion = Conversion(tools, source, whole, scratch, base)
        file, tower = scratch / "model.gguf", scratch / "mmproj.gguf"
        checked = conversion.make(type_ or conversion.float_type, file, in_transformers, sampling.max_new_tokens)
        if type_ is None and _blurs_the_update(checked):
            conversion.notes.append(f"The file is F32, since {checked.type} is too coarse for this fine-tune.")
            file.unlink()
            checked = conversion.make("F32", file, in_transformers, sampling.max_new_tokens)
        checked, moves = conversion.make_tower(tower, file, checked) if checked.check.passed else checked, {}
        if checked.check.passed:
            moves = {file: target, scratch / modelfile.NAME: _modelfile_beside(target)}
            moves |= {tower: _tower_beside(target)} if tower.exists() else {}
            names = (moves[made].name for made in (file, tower) if made in moves)
            conversion.make_modelfile(scratch / modelfile.NAME, *names)
        for made, final in reversed(moves.items()):
            shutil.move(made, final)
    return replace(checked, check=replace(checked.check, notes=notes + conversion.notes)), list(moves.values())

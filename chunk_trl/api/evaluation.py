"""`evaluate_model`: the tuned model beside its base, on held-out rows and on general text."""

import json
import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from chunk_trl.api import Result, leaving_no_trace
from chunk_trl.artifacts import figures
from chunk_trl.artifacts.saved import SavedModel, find_model
from chunk_trl.data import DataArguments
from chunk_trl.errors import InputError, RunError
from chunk_trl.evaluation.compare import USUAL_MAX_LENGTH, Comparison, Settings, compare
from chunk_trl.evaluation.page import write_page
from chunk_trl.evaluation.speaker import base_speaker, tuned_speaker
from chunk_trl.launch.parser.command import CommandParser, positive
from chunk_trl.model_folder.source import is_hub_id

_FILES = ("eval.json", "answers.jsonl", "eval.html")
_TEXT_FLAGS = ("dataset_config", "dataset_test_split", "dataset_format", "dataset_encoding", "chat_template_kwargs")


def command_parser() -> CommandParser:
    parser = CommandParser("eval", "Compare a tuned model with its base, with a confidence interval on each change.")
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: a folder or a Hub id")
    parser.flag("dataset_name", "held-out rows: a file, a folder, a quoted glob or a Hub id", required=True)
    parser.flag("base", "the folder or Hub id to compare with (default: the base that the run recorded)")
    parser.flag("general_text", "raw text on which to measure forgetting; for a Hub id with configs, ID::CONFIG")
    parser.flag("general_blocks", "blocks of 512 tokens of it (default: %(default)s)", type=positive, default=32)
    parser.flag("max_rows", "use only the first N rows, and at most N blocks", type=positive, metavar="N")
    parser.flag("max_length", f"the longest row (default: {USUAL_MAX_LENGTH}, or the run's if more)", type=positive)
    parser.flag("score_trained_rows", "also score rows that were trained on; never for the card", action="store_true")
    parser.flag("max_new_tokens", "the longest answer (default: a quarter over the longest reference)", type=positive)
    parser.flag(
        "batch_size", "the most answers generated at a time (default: 16, more if weights stream)", type=positive
    )
    parser.four_bit_flag("as an adapter was trained")
    parser.flag("output_dir", f"where {', '.join(_FILES)} go (default: eval/ in the model's folder)")
    parser.flag("json", "print eval.json, not a table", action="store_true")
    data = {field.name: field for field in fields(DataArguments)}
    for name in _TEXT_FLAGS:
        parser.flag(name, data[name].metadata["help"], default=data[name].default)
    for name in ("column_map", "role_map"):
        parser.flag(name, data[name].metadata["help"], nargs="+", action="extend")
    parser.flag("skip_bad_rows", data["skip_bad_rows"].metadata["help"], action="store_true")
    return parser


@leaving_no_trace()
def evaluate_model(model: str | os.PathLike[str], **flags: Any) -> Result:
    """Score a tuned model and its base on the same held-out rows, and write eval.json and a page of every answer.

    Args:
        model: a model or an adapter: a folder or a Hub id.
        flags: those of `chunk-trl eval`. `dataset_name` is needed, and may be a `datasets.Dataset`.

    Example:
        >>> scores = evaluate_model("outputs/mine", dataset_name=held_out)
        >>> scores.tuned["loss"], scores.base["loss"], scores.intervals["loss"]
    """
    options = command_parser().read_keywords(flags)
    data = DataArguments(**{each.name: options[each.name] for each in fields(DataArguments) if each.name in options})
    settings = Settings(**{each.name: options[each.name] for each in fields(Settings)})
    saved = find_model(model, base=options["base"])
    folder = _output_folder(options["output_dir"], saved, [data.dataset_name, settings.general_text])
    tuned = tuned_speaker(saved).in_precision(options["load_in_4bit"])
    base = base_speaker(tuned, options["base"]).in_precision(options["load_in_4bit"])
    weights = figures.weights_digest(saved.folder)
    comparison = compare(tuned, base, data, settings)
    _write(folder, comparison, saved.name, base.saved.name)
    is_for_card = not (comparison.figures["trained_rows"] or options["load_in_4bit"])  # a push holds the float weights
    if is_for_card and saved.commit is None and os.access(saved.folder, os.W_OK):
        other = options["base"] and (options["base"] if is_hub_id(options["base"]) else "a local model")
        figures.keep_for_card(saved.folder, comparison.figures, weights, other)
    for note in comparison.notes:
        print(f"Note: {note}", file=sys.stderr)
    heading = f"{saved.name} beside {base.saved.name}. {figures.method(comparison.figures)}"
    closing = f"Every answer, the worst regressions first: {folder / 'eval.html'}"
    return Result(**comparison.figures, page="\n\n".join([heading, _table(comparison.figures), closing]))


def _table(found: dict[str, Any]) -> str:
    lines = [figures.HEADER, *figures.table(found)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last])
        for first, *numbers, last in lines
    )


def _output_folder(named: str | None, saved: SavedModel, inputs: list[str | None]) -> Path:
    """Known to be writable before the long work, and made only after it."""
    folder = Path(named).expanduser() if named else Path("eval") if saved.commit else saved.folder / "eval"
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to; choose another with --output_dir.")
    written = {(folder / name).resolve() for name in _FILES}
    if clash := next((name for name in inputs if name and Path(name).expanduser().resolve() in written), None):
        raise InputError(f"The results would replace {clash}, which is an input; choose another --output_dir.")
    return folder


def _write(folder: Path, comparison: Comparison, tuned: str, base: str) -> None:
    texts = (
        json.dumps(comparison.figures, indent=2) + "\n",
        "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in comparison.rows),
        write_page(comparison, tuned, base),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in zip(_FILES, texts, strict=True):
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise RunError(f"Writing to {folder} failed ({error}). The figures: {texts[0]}") from error

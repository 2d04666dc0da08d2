"""`run_recipe`, and the flags of a recipe for the functions that stop short of training."""

import argparse
import runpy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chunk_trl import objectives
from chunk_trl.api import leaving_no_trace
from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.parser import Given
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.task_flags import parse_task_flags
from chunk_trl.model_folder.files import REPORT, read_json
from chunk_trl.reporting.meter import reset_peak_memory
from chunk_trl.reporting.report import SCORES

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when it is installed, beside it in a checkout.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


@dataclass(frozen=True)
class RecipeResult:
    """`report` is the content of report.json, or of scores.json after `do_train=False`."""

    output_dir: Path
    report: dict[str, Any]


@leaving_no_trace()
def run_recipe(name: str, /, **flags: Any) -> RecipeResult:
    """Train, save and judge a model as `chunk-trl NAME` does, and with `push_to_hub` publish it.

    Args:
        name: the recipe, such as "sft", "dpo" or "pretrain".
        flags: the command's flags. Data may be a path, a Hub id or a `datasets.Dataset`.

    Example:
        >>> run = run_recipe("sft", model_name_or_path="Qwen/Qwen3-0.6B", dataset_name=rows, output_dir="outputs/mine")
        >>> run.report["verdict"]
    """
    reset_peak_memory()
    parsed = run(name, flags)
    folder = Path(parsed.training.output_dir)
    report = folder / (REPORT if parsed.trains else SCORES)
    return RecipeResult(folder, read_json(report) if report.is_file() else {})


def run(name: str, given: Given) -> Flags:
    objective, prog = objectives.get(name), f"chunk-trl {name}"
    if objective.task:
        flags = parse_task_flags(objective.config, objective.task, given, prog)
    else:
        flags = parse_flags(objective.config, given, prog=prog)
    train = runpy.run_path(str(RECIPES / f"{name}.py"))["train"]
    with open_run(flags) as opened:
        if not opened.finished:
            train(opened, flags)
        opened.push()
    return flags


def parse_for_task(given: Given, command: str, extra: type) -> Flags:
    """`extra` has the field `task`, which decides what other flags there are, and so is read before them."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--task", nargs="?")
    asked = given.get("task") if isinstance(given, Mapping) else early.parse_known_args(given)[0].task
    task = asked or objectives.DEFAULT
    if task not in objectives.names() or not objectives.get(task).prepare:
        choices = [name for name in objectives.names() if objectives.get(name).prepare]
        raise InputError(f"--task {task} is an invalid choice. It takes {', '.join(choices)}.")
    flags = parse_flags(objectives.get(task).config, given, prog=f"chunk-trl {command}", extra=extra)
    if flags.extra.task != task:
        raise InputError(f"Give --task {flags.extra.task} on the command line: it decides which keys a YAML file has.")
    return flags

"""The registry of objectives. Each is one file here, named as its command, and a recipe of that name in recipes/.

The file sets `OBJECTIVE`, and the first line of its docstring is the command's summary. It is imported only when it
is asked for, since a trainer takes seconds to import.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from chunk_trl.errors import InputError
from chunk_trl.reporting.verdict import Verdict, judge

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

    from chunk_trl.data import PreparedData
    from chunk_trl.tasks.task import Task

DEFAULT = "sft"


@dataclass(frozen=True)
class Objective:
    """All that differs from one recipe to another.

    The shape of its batch, its rate and the figure that it is judged by are its config's `objective_shape`.

    Args:
        config: the trainer's arguments, whose fields are the command's flags.
        trainer: what the recipe builds.
        prepare: reads and tokenizes its rows, as `prepare_sft` does. `inspect` and `plan` need it.
        settings: the keywords of `prepare` that a config decides.
        task: in place of those two, a task that reads and scores its own rows.
        judge: gives the verdict from the curves of that figure. The default's rules are for a loss.
        objections: what else in a report.json keeps its model from being pushed.
        why_not_scored: why `--do_train false` makes no sense, if it does not.
        main_flags: those of its own flags that `--help` shows. Write them out: they are read without an import.
    """

    config: type[TrainingArguments]
    trainer: type[Trainer]
    prepare: Callable[..., PreparedData] | None = None
    settings: Callable[[Any], dict[str, Any]] = lambda config: {}
    task: type[Task] | None = None
    judge: Callable[..., Verdict] = judge
    objections: Callable[[dict[str, Any]], list[str]] = lambda report: []
    why_not_scored: str | None = None
    main_flags: tuple[str, ...] = ()


def names() -> list[str]:
    found = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(found, key=lambda name: (name != DEFAULT, name))


def get(name: str) -> Objective:
    if name not in names():
        raise InputError(f"{name!r} is not a recipe. The recipes are {', '.join(names())}.")
    return import_module(f"{__name__}.{name}").OBJECTIVE


def of(args: TrainingArguments) -> Objective:
    """The objective of a trainer with these arguments. One that is not known is judged as supervised fine-tuning is."""
    from chunk_trl.planner.objective import objective_of

    name = objective_of(args).name
    return get(name if name in names() else DEFAULT)

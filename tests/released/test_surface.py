import json

import pytest

from chunk_trl.errors import InputError, RunError
from tests.released.runs import HERE
from tests.released.surface import broken_calls, find, flags_of, members

SURFACE = json.loads((HERE / "surface.json").read_text())
COMMANDS = sorted({command for commands in SURFACE["flags"] for command in commands.split(", ")})


@pytest.mark.parametrize("path", SURFACE["names"])
def test_a_released_name_is_where_it_was_and_takes_the_calls_that_it_took(path):
    thing, promised = find(path), SURFACE["names"][path]
    assert promised.keys() - {"()"} <= members(thing)
    calls = {name: words.split() for name, words in promised.items() if words is not None}
    faults = {name: broken_calls(old, thing if name == "()" else getattr(thing, name)) for name, old in calls.items()}
    assert faults == {name: [] for name in calls}


def test_a_star_import_gives_every_released_name():
    for module in ("chunk_trl", "chunk_trl.data"):
        released = {path.partition(":")[2] for path in SURFACE["names"] if path.startswith(f"{module}:")}
        assert released <= set(find(f"{module}:__all__"))


def test_the_errors_are_caught_by_the_handlers_that_caught_them():
    assert issubclass(InputError, ValueError) and issubclass(RunError, RuntimeError)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_every_flag_and_value_that_it_took(command):
    groups = [usages for commands, usages in SURFACE["flags"].items() if command in commands.split(", ")]
    now = flags_of(command)
    lost = [usage for usages in groups for usage in usages.split(", ") if usage not in now]
    assert [usage for usage in lost if " " not in usage or f"{usage.split()[0]} VALUE" not in now] == []


@pytest.mark.parametrize(
    "function, faults",
    [
        (lambda a, b=1, new=2, *, c=3, other=4: None, []),
        (lambda *args, **kwargs: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, new=2, b=1, *, c=3: None, ["b has moved"]),
        (lambda a, *, b=1, c=3: None, ["b has moved"]),
        (lambda a, b, *, c=3, new: None, ["b is now required", "new is now required"]),
    ],
)
def test_an_addition_passes_and_any_other_change_of_a_signature_is_named(function, faults):
    assert broken_calls(["a", "b=", "*", "c="], function) == faults

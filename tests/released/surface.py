"""Reads the names, signatures and flags of whichever chunk_trl is imported, with no knowledge of its layout."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from unittest.mock import patch

from chunk_trl import cli

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def find(path):
    """The object at `module:name`."""
    module, name = path.split(":")
    return getattr(import_module(module), name)


def members(cls):
    return {*dir(cls), *(field.name for field in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()))}


def parameters(function):
    """As in a `def`, with `=` after those that have a default, and `*` before those that are given by name."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(_STARS.get(each.kind, "") + each.name + "=" * (each.default is not each.empty))
    return words


def broken_calls(old, function):
    """Why a call that fitted the parameters `old` could fail now, or mean something else."""
    signature = inspect.signature(function)
    now, faults = signature.parameters, []
    kinds = {each.kind for each in now.values()}
    in_order = [name for name, each in now.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    by_place = next((place for place, word in enumerate(old) if word.startswith("*")), len(old))
    for place, word in enumerate(old):
        name = word.strip("*=")
        if word.startswith("*"):
            continue
        if name not in now and inspect.Parameter.VAR_KEYWORD not in kinds:
            faults.append(f"{name} is gone")
        elif place < by_place:
            passed_on = place >= len(in_order) and inspect.Parameter.VAR_POSITIONAL in kinds
            if in_order[place : place + 1] != [name] and not passed_on:
                faults.append(f"{name} has moved")
    required = [name for name, each in now.items() if each.default is each.empty and each.kind not in _STARS]
    return faults + [f"{name} is now required" for name in required if name not in old]


class _Found(BaseException):
    pass


def flags_of(command):
    """What the command's parser takes: each spelling, and `FLAG VALUE` or `FLAG` for how it may be written."""
    parse = argparse.ArgumentParser.parse_known_args

    def stop_at_the_commands_parser(parser, *args, **kwargs):
        if parser.prog.startswith("chunk-trl "):
            raise _Found(parser)
        return parse(parser, *args, **kwargs)

    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", stop_at_the_commands_parser):
            cli.main(command.split())
    except _Found as found:
        actions = found.args[0]._actions
    usages = {f"argument {place}" for place, _ in enumerate((a for a in actions if not a.option_strings), 1)}
    for action in actions:
        values = ["VALUE"] if action.choices is None else [str(choice) for choice in action.choices]
        ends = {0: [""], "?": ["", *values], "+": [*values, "..."], "*": [*values, "..."]}.get(action.nargs, values)
        usages |= {f"{flag} {end}".strip() for flag in action.option_strings for end in ends}
    return usages

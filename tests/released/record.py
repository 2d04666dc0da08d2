"""Writes a release's archive. Run it only in a checkout of that release: see README.md."""

import ast
import contextlib
import dataclasses
import inspect
import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import chunk_trl
from chunk_trl import cli, data
from tests.launch.runs import chat, write_rows
from tests.released.runs import HERE, REPORTS, ROOT_MARK, RUNS, archive_of, command
from tests.released.surface import find, flags_of, members, parameters
from tests.tiny import save_tiny

CHECKOUT = HERE.parents[1]
COMMANDS = [
    *("sft", "dpo", "pretrain", "glue", "qa", "ner", "generation", "tasks", "merge", "check", "push"),
    *(f"{name} --task {task}" for name in ("plan", "inspect") for task in ("sft", "dpo", "pretrain")),
]
# Programs are handed these, and never build one.
NOT_BUILT = {"Flags", "Inspection", "PreparedData"}


def public_names():
    names = {f"{module.__name__}:{name}" for module in (chunk_trl, data) for name in module.__all__}
    names |= {"chunk_trl.errors:InputError", "chunk_trl.errors:RunError"}
    for script in HERE.glob("recipes/*.py"):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("chunk_trl"):
                names |= {f"{node.module}:{alias.name}" for alias in node.names}
    # training_args.bin names its class by the module that defines it.
    configs = [find(f"chunk_trl:{name}") for name in chunk_trl.__all__ if re.match("Chunk.*(Config|Arguments)", name)]
    return sorted(names | {f"{config.__module__}:{config.__name__}" for config in configs})


def describe(path, shown):
    """A name's parameters, and those of a class's own members that the docs or the recipes show."""
    thing = find(path)
    if not inspect.isclass(thing):
        return {"()": " ".join(parameters(thing))}
    entry = {}
    if thing.__name__ not in NOT_BUILT and not issubclass(thing, Exception):
        words = parameters(thing)
        # Of a config's many fields, only the first is given by its place.
        entry["()"] = " ".join([words[0], "*", *words[1:]] if dataclasses.is_dataclass(thing) else words)
    if path.startswith(("chunk_trl.trainers", "chunk_trl.tasks")):  # only named, by a pickle or a recipe
        return {}
    inherited = [members(base) for base in thing.__mro__ if not base.__module__.startswith("chunk_trl")]
    fields = {word.strip("=") for word in entry.get("()", "").split()}
    for name in sorted(members(thing).difference(fields, *inherited) & shown):
        member = getattr(thing, name, None)
        entry[name] = " ".join(parameters(member)) if inspect.isfunction(member) else None
    return entry


def record_surface():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *HERE.glob("recipes/*.py")]
    shown = {name for page in pages for name in re.findall(r"(?<=[\w)])\.([a-z]\w+)", page.read_text())}
    flags, groups = {name: flags_of(name) for name in COMMANDS}, {}
    for usage in sorted(set().union(*flags.values())):
        groups.setdefault(", ".join(name for name in COMMANDS if usage in flags[name]), []).append(usage)
    surface = {
        "names": {path: describe(path, shown) for path in public_names()},
        "flags": {commands: ", ".join(usages) for commands, usages in groups.items()},
    }
    (HERE / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


def record_runs(release):
    save_tiny("base", "llama_tied", num_hidden_layers=2)
    sums = [(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(5)]
    pairs = [{"prompt": question, "chosen": answer, "rejected": "Nope"} for question, answer in sums]
    for name, rows in {"chats": [chat(*texts) for texts in sums], "pairs": pairs}.items():
        write_rows(Path(f"{name}.jsonl"), rows[:16])
        write_rows(Path(f"held_out_{name}.jsonl"), rows[16:])
    for run in RUNS[release]:
        assert cli.main(command(release, run)) == 0
        shutil.rmtree(f"{run}/checkpoint-8")
        Path(run, "training_loss.png").unlink()  # larger than all the rest, and nothing reads it
        record = Path(run, ".run.json")
        record.write_text(record.read_text().replace(str(Path.cwd()), ROOT_MARK))
    assert cli.main(["merge", "curlora", "merged"]) == 0
    for name, words in REPORTS.items():
        with open(f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
            assert cli.main(words.split()) == 0
    with tarfile.open(archive_of(release), "w:xz") as archive:
        archive.add(".", filter=lambda member: member.replace(uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    if sys.argv[1] == "4ac7836":
        record_surface()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_runs(sys.argv[1])

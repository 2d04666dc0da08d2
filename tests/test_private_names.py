"""docs/architecture.md lists the files that use private names of other libraries, and no others do."""

import ast
import re
from pathlib import Path

from transformers import Trainer

from chunk_trl.trainers.stock_hooks import StockHooks

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "chunk_trl"
EVENTS = {name for name in vars(StockHooks) if not hasattr(Trainer, name)}


def is_own(owner):
    return ast.unparse(owner) in ("self", "trainer")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value):
            yield node.attr


def used(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr not in (EVENTS if ast.unparse(node.value) == "super()" else ours):
                yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (*(node.module or "").split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield from {name.value for name in node.args[1:2] if isinstance(name, ast.Constant)} - ours


def private_uses():
    trees = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in defined(tree)} | {"_replace", "_asdict", "_fields", "_exit"}
    found = {file: {name for name in used(tree, ours) if re.match("_[a-zA-Z]", name)} for file, tree in trees.items()}
    return {file: names for file, names in found.items() if names}


def test_every_file_that_uses_a_private_name_is_listed():
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("## Private names")[2]
    listed = set(re.findall(r"`([\w/]+\.py)`", section)) - {"tests/test_private_names.py"}
    assert {file: names for file, names in private_uses().items() if file not in listed} == {}
    assert [file for file in listed if not (PACKAGE / file).exists()] == []

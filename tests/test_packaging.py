import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.launch.runs import Job

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def shipped_files():
    """Where each source file should lie in an install."""
    library = {path.relative_to(ROOT) for path in ROOT.glob("chunk_trl/**/*.py")} | {Path("chunk_trl/py.typed")}
    recipes = [*ROOT.glob("recipes/**/*.py"), *ROOT.glob("recipes/**/*.yaml"), *ROOT.glob("recipes/**/*.json")]
    return library | {"chunk_trl" / path.relative_to(ROOT) for path in recipes}


def test_the_tests_run_on_versions_inside_the_declared_ranges():
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        assert version(requirement.name) in requirement.specifier, requirement


def test_the_oldest_versions_that_are_tried_are_the_declared_lower_bounds():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/oldest_versions.py"], text=True)
    for pin, declared in zip(printed.split(), map(Requirement, PROJECT["project"]["dependencies"]), strict=True):
        least = next(bound.version for bound in declared.specifier if bound.operator == ">=")
        assert pin.removesuffix(".*") == f"{declared.name}=={least}"


@pytest.mark.slow
def test_the_wheel_holds_the_whole_tree_and_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("chunk_trl", "recipes", "adapters"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {Path(name) for name in wheel.namelist() if ".dist-info/" not in name} == shipped_files()
        wheel.extractall(tmp_path / "site")

    job = Job(tmp_path)
    program = "import sys; from chunk_trl import cli; print(cli.__file__); sys.exit(cli.main())"
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", program, "sft", *job.argv()]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert job.report["steps"] == 4


@pytest.mark.parametrize(
    "system, card, pip_finds_it_on_try, tries",
    [
        ("Linux", False, 1, 1),
        ("Linux", False, 2, 2),
        ("Linux", False, 0, 2),
        ("Linux", True, 1, 0),
        ("Darwin", False, 1, 0),
    ],
)
def test_cpu_torch_is_sought_only_where_the_default_would_waste_cuda(
    tmp_path, system, card, pip_finds_it_on_try, tries
):
    log = tmp_path / "log"
    log.touch()
    programs = {
        "uname": f"echo {system}",
        "nvidia-smi": "echo 'GPU 0: a card'" if card else "exit 9",
        "python": f'echo "$@" >> {log}; [ $(wc -l < {log}) -eq {pip_finds_it_on_try} ]',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", ROOT / "scripts/install_cpu_torch.sh", tmp_path / "python"], env=env, check=True)

    calls = [line.split() for line in log.read_text().splitlines()]
    assert ["--index-url" in call for call in calls] == [False, True][:tries]
    allowed = next(r for r in map(Requirement, PROJECT["project"]["dependencies"]) if r.name == "torch").specifier
    for call in calls:
        assert "--timeout" in call and call[-1].endswith("+cpu") and call[-1].partition("==")[2] in allowed

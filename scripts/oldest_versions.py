"""Prints `NAME==VERSION` for the lower bound of each dependency in pyproject.toml, for pip to install."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, version = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    print(f"{name}=={version}" if version.count(".") > 1 else f"{name}=={version}.*")

"""Finished trials on disk, so that an interrupted benchmark goes on where it stopped."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any


class Ledger:
    def __init__(self, path: Path, data: Path) -> None:
        self.path, self.data = path, data
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def result(self, trial: Any) -> dict[str, Any]:
        """`trial` is a dataclass with a `run(data)`."""
        key = json.loads(json.dumps(asdict(trial)))
        for entry in map(json.loads, self.path.read_text().splitlines()):
            if entry["trial"] == key:
                return entry["result"]
        result = trial.run(self.data)
        with self.path.open("a") as file:
            file.write(json.dumps({"trial": key, "result": result}) + "\n")
        return result

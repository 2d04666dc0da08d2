import json
import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.recipes.inputs import RECIPES, write_inputs

ROOT = Path(__file__).parents[2]


def run_script(monkeypatch, path, *words):
    monkeypatch.setattr(sys, "argv", [path, *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / path), run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_and_saves_as_a_script(name, tmp_path, monkeypatch):
    out, sizes = tmp_path / "out", "--use_cpu --max_steps 4 --chunk_num 2 --learning_rate 3e-3 --eval_strategy no"
    words = [*write_inputs(name, tmp_path), "--output_dir", out, *sizes.split()]
    assert run_script(monkeypatch, f"recipes/{name}.py", *words) == 0

    report = json.loads((out / "report.json").read_text())
    assert (report["steps"], report["coverage"]) == (4, 1)
    figure = f"eval_{report['criterion']['name']}"
    assert report[f"{figure}_after"] != report[f"{figure}_before"]
    assert name == "sft" or report["metrics"]
    assert load_file(out / "model.safetensors")


@pytest.mark.parametrize("name", ["merge", "check", "push"])
def test_an_adapter_script_reaches_its_command(name, monkeypatch, capsys):
    assert run_script(monkeypatch, f"adapters/{name}.py", "--help") == 0
    assert f"usage: chunk-trl {name}" in capsys.readouterr().out

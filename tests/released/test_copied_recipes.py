import json
import runpy
import sys

import pytest
from safetensors.torch import load_file

import chunk_trl
from chunk_trl.launch.flags import parse_flags
from tests.recipes.inputs import RECIPES, write_inputs
from tests.released.runs import HERE


def run_script(monkeypatch, name, *words, folder=HERE / "recipes"):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("name", [*RECIPES, "pretrain --from_scratch", "sft --peft_type curlora --lora_r 4"])
def test_a_copied_recipe_trains_and_saves(name, tmp_path, monkeypatch):
    name, *more = name.split()
    out, sizes = tmp_path / "out", "--use_cpu --max_steps 4 --chunk_num 2 --learning_rate 3e-3 --eval_strategy no"
    assert run_script(monkeypatch, name, *write_inputs(name, tmp_path), "--output_dir", out, *sizes.split(), *more) == 0

    report = json.loads((out / "report.json").read_text())
    assert (report["steps"], report["coverage"]) == (4, 1)
    assert report["eval_loss_after"] != report["eval_loss_before"]
    assert name == "sft" or report["metrics"]
    assert load_file(out / ("adapter_model.safetensors" if "curlora" in more else "model.safetensors"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("late", [False, True], ids=["before the run", "after the plan"])
def test_a_copied_recipe_may_write_to_its_flags(late, tmp_path, monkeypatch):
    paths, out = write_inputs("sft", tmp_path), tmp_path / "out"
    early = [f"flags.data.dataset_name = {paths[3]!r}", "flags.run.overwrite_output_dir = True"]
    early += ["flags.model.peft_type, flags.model.lora_r = 'lora', 3", "flags.given['logging_steps'] = 1"]
    either = ["flags.model.dtype = 'bfloat16'", "flags.training.learning_rate = 0.02", "flags.training.max_steps = 3"]
    text = (HERE / "recipes/sft.py").read_text()
    for line, edits in (("with open_run(", early + either * (not late)), ("model = load_model(", either * late)):
        text = text.replace(line, "\n    ".join([*edits, line]))
    (tmp_path / "sft.py").write_text(text)
    out.mkdir()
    (out / "README.md").write_text("Of an earlier run.")

    argv = [*paths, "--dataset_name", "missing.jsonl", "--output_dir", out, "--use_cpu", "--eval_strategy", "no"]
    assert run_script(monkeypatch, "sft", *argv, folder=tmp_path) == 0
    report = json.loads((out / "report.json").read_text())
    assert (report["steps"], report["dtype"], report["settings"]["learning_rate"]) == (3, "bfloat16", 0.02)
    assert {min(weight.shape) for weight in load_file(out / "adapter_model.safetensors").values()} == {3}


@pytest.mark.parametrize("name", ["merge", "check", "push"])
def test_a_copied_adapter_script_reaches_its_command(name, monkeypatch, capsys):
    assert run_script(monkeypatch, name, "--help") == 0
    assert f"usage: chunk-trl {name}" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(HERE.glob("recipes/configs/*.yaml")), ids=lambda path: path.name)
def test_a_copied_yaml_file_still_parses(path):
    config = {"dpo": "ChunkDPOConfig", "pretrain": "ChunkPretrainConfig"}.get(path.stem.split("_")[0], "ChunkSFTConfig")
    flags = parse_flags(getattr(chunk_trl, config), ["--config", str(path), "--use_cpu"])
    assert f"model_name_or_path: {flags.model.model_name_or_path}" in path.read_text()

import json
import runpy
import sys

import pytest
from safetensors.torch import load_file

import chunk_trl
from chunk_trl.launch.flags import parse_flags
from tests.launch.runs import chat, write_rows
from tests.released.runs import HERE
from tests.tasks import small
from tests.tiny import save_tiny

SUMS = [(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(5)]
# Recipe -> the family of its model (None: a Llama that reads bytes), its rows, and its own flags.
RECIPES = {
    "sft": (None, [chat(*texts) for texts in SUMS], ""),
    "dpo": (None, [{"prompt": question, "chosen": answer, "rejected": "Nope"} for question, answer in SUMS], ""),
    "pretrain": (None, [{"text": " ".join(texts) * 3} for texts in SUMS], "--max_length 32"),
    "glue": ("bert", small.reviews(), ""),
    "ner": ("bert", small.sentences(), ""),
    "qa": ("bert", small.questions(), "--max_seq_length 48 --doc_stride 4"),
    "generation": ("t5", small.descriptions(), "--max_target_length 4"),
    "tasks": ("llama", small.sst2(), "--task_name sst2"),
}


def run_script(monkeypatch, name, *words):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(HERE / "recipes" / f"{name}.py"), run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("name", [*RECIPES, "pretrain --from_scratch", "sft --peft_type curlora --lora_r 4"])
def test_a_copied_recipe_trains_and_saves(name, tmp_path, monkeypatch):
    name, *more = name.split()
    family, rows, flags = RECIPES[name]
    base, out = tmp_path / "base", tmp_path / "out"
    small.save_small(base, family) if family else save_tiny(base, num_hidden_layers=1)
    train, held_out = write_rows(tmp_path / "a.jsonl", rows[1::2]), write_rows(tmp_path / "b.jsonl", rows[::2])
    paths = ["--model_name_or_path", base, "--dataset_name", train, "--eval_dataset_name", held_out]
    sizes = f"--use_cpu --max_steps 4 --chunk_num 2 --learning_rate 3e-3 --eval_strategy no {flags}"
    assert run_script(monkeypatch, name, *paths, "--output_dir", out, *sizes.split(), *more) == 0

    report = json.loads((out / "report.json").read_text())
    assert (report["steps"], report["coverage"]) == (4, 1)
    assert report["eval_loss_after"] != report["eval_loss_before"]
    assert name == "sft" or report["metrics"]
    assert load_file(out / ("adapter_model.safetensors" if "curlora" in more else "model.safetensors"))


@pytest.mark.parametrize("name", ["merge", "check", "push"])
def test_a_copied_adapter_script_reaches_its_command(name, monkeypatch, capsys):
    assert run_script(monkeypatch, name, "--help") == 0
    assert f"usage: chunk-trl {name}" in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(HERE.glob("recipes/configs/*.yaml")), ids=lambda path: path.name)
def test_a_copied_yaml_file_still_parses(path):
    config = {"dpo": "ChunkDPOConfig", "pretrain": "ChunkPretrainConfig"}.get(path.stem.split("_")[0], "ChunkSFTConfig")
    flags = parse_flags(getattr(chunk_trl, config), ["--config", str(path), "--use_cpu"])
    assert f"model_name_or_path: {flags.model.model_name_or_path}" in path.read_text()

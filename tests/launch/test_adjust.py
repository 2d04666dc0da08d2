"""The further PEFT methods, frozen layers and scoring alone, in the SFT recipe."""

import json

import pytest
import torch
from safetensors.torch import load_file


@pytest.mark.parametrize("method", ["adalora", "ia3", "p_tuning", "prefix_tuning", "prompt_tuning"])
def test_each_method_trains_under_chunkfts_flags(job, method):
    assert job.run(f"--peft_type {method} --lora_rank 2 --TaskType CAUSAL_LM --chunk_tuning --max_seq_length 256") == 0
    assert job.report["method"] == method and job.report["eval_loss_after"] < job.report["eval_loss_before"]


def test_an_adapter_in_a_frozen_layer_stays_at_zero(job):
    assert job.run("--peft_type lora --freeze_layers 0-1") == 0
    weights = load_file(job.out / "adapter_model.safetensors")
    assert {name.split(".")[4] for name, w in weights.items() if "lora_B" in name and torch.any(w)} == {"2"}


def test_do_train_false_gives_the_loss_that_a_run_starts_from_and_writes_no_model(job):
    assert job.run("--do_train false") == 0
    assert list(job.files()) == ["scores.json"]
    loss = json.loads((job.out / "scores.json").read_text())["eval_loss"]
    assert job.run() == 0 and job.report["eval_loss_before"] == pytest.approx(loss)

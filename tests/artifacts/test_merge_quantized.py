"""Merging an adapter that trained on a base in 4 or 8 bits."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from chunk_trl import check_model, merge_adapter
from chunk_trl.errors import InputError
from tests.artifacts.runs import adapter_run, edit_json, load_whole, logits, save_base
from tests.launch.runs import Job
from tests.tiny import save_tiny

WIDE = dict(hidden_size=64, intermediate_size=64)
NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def quantized_run(tmp_path, config=None, *, family="llama", dtype="float32", size=1e-3, **settings):
    """By default its update is far smaller than quantization's own effect."""
    base = save_base(tmp_path / "base", family, **(dict(n_embd=64) if family == "gpt2" else WIDE))
    quantization = BitsAndBytesConfig(**(settings or NF4), bnb_4bit_compute_dtype=dtype)
    load = {"quantization_config": quantization, "device_map": "cpu", "dtype": dtype}
    return adapter_run(tmp_path, config, base=base, load=load, size=size)


def statuses(folder):
    findings = check_model(folder, max_new_tokens=1).findings
    return {finding.name: finding.status for finding in findings if finding.name != "generation"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "gpt2"},
        {"config": LoraConfig(use_dora=True, task_type="CAUSAL_LM"), "size": 1e-4},
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "up_proj"]},
    ],
    ids=["nf4", "transposed", "in memory", "fp4, nested, a layer spared"],
)
def test_a_gap_larger_than_the_update_is_closed_by_merging_into_the_weights_that_trained(tmp_path, options):
    run = quantized_run(tmp_path, **options)
    result = merge_adapter(run.folder, tmp_path / "out")
    assert "merged into those weights, dequantized" in str(result) and not result.warnings
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    torch.testing.assert_close(logits(load_whole(tmp_path / "out")), logits(run.model.train()), atol=1e-5, rtol=0)
    assert set(statuses(tmp_path / "out").values()) == {"pass"}


@pytest.mark.parametrize("options", [{"load_in_8bit": True, "size": 1e-5}, {"dtype": "bfloat16"}], ids=str)
def test_such_a_merge_passes_the_check_though_the_live_model_also_rounds_its_inputs(tmp_path, options):
    result = merge_adapter(quantized_run(tmp_path, **options).folder, tmp_path / "out")
    assert "dequantized" in str(result) and set(statuses(tmp_path / "out").values()) == {"pass"}


@pytest.mark.parametrize("size, asked", [(1e-3, "float"), (1.0, None)], ids=["asked for", "a small gap"])
def test_a_merge_into_the_float_base_is_held_to_that(tmp_path, size, asked):
    run = quantized_run(tmp_path, size=size)
    result = merge_adapter(run.folder, tmp_path / "out", base_weights=asked)
    assert "original float weights" in str(result) and bool(result.warnings) == bool(asked)
    on_float_base = AutoPeftModelForCausalLM.from_pretrained(run.folder)
    torch.testing.assert_close(logits(load_whole(tmp_path / "out")), logits(on_float_base))
    found = statuses(tmp_path / "out")
    assert found.pop("quantization") == ("warn" if asked else "pass") and set(found.values()) == {"pass"}
    shutil.copy(f"{run.base}/model.safetensors", tmp_path / "out")
    assert "was not applied" in check_model(tmp_path / "out", max_new_tokens=1).failures[0].cause


def test_quantized_weights_cannot_be_asked_for_where_there_were_none(run, tmp_path):
    with pytest.raises(InputError, match="no record of how its base was quantized"):
        merge_adapter(run.folder, tmp_path / "out", base_weights="quantized")


@pytest.fixture
def trained(tmp_path):
    job = Job(tmp_path)
    save_tiny(job.model, num_hidden_layers=1, **WIDE)
    assert job.run("--peft_type lora --load_in_4bit --use_bnb_nested_quant --learning_rate 1e-5") == 0
    return job


def test_a_run_measures_its_loss_on_both_bases_and_the_merge_takes_the_better(trained, tmp_path):
    path = trained.out / "fingerprint.json"
    held = json.loads(path.read_text())["quantized"]
    assert held["losses"]["quantized"] == pytest.approx(trained.report["eval_loss_after"], rel=1e-6)
    merged = merge_adapter(trained.out, tmp_path / "float", base_weights="float").folder
    assert trained.run(f"--model_name_or_path {merged} --do_train false --output_dir {tmp_path / 'scored'}") == 0
    on_floats = json.loads((tmp_path / "scored/scores.json").read_text())["eval_loss"]
    assert held["losses"]["float"] == pytest.approx(on_floats, rel=1e-6) != held["losses"]["quantized"]

    for loss, wanted in ((1.0, "float"), (9.0, "quantized")):
        edit_json(path, quantized=held | {"losses": held["losses"] | {"float": loss}})
        result = merge_adapter(trained.out, tmp_path / str(loss))
        assert json.loads((result.folder / "merge.json").read_text())["base_weights"] == wanted and not result.warnings
        assert statuses(result.folder)["quantization"] == "pass"


@pytest.mark.parametrize("folder", ["checkpoint-4", "."], ids=["a checkpoint", "a folder of release 0.2.0"])
def test_where_no_fingerprint_tells_how_the_base_was_quantized_the_runs_flags_do(trained, tmp_path, folder):
    edit_json(trained.out / "fingerprint.json", quantized=None)
    merged = merge_adapter(trained.out / folder, tmp_path / "merged").folder
    settings = BitsAndBytesConfig(**NF4, bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(trained.model, quantization_config=settings, device_map="cpu")
    live = PeftModel.from_pretrained(base, trained.out / folder)
    live.get_base_model().train()
    for module in live.modules():
        module.training &= not isinstance(module, torch.nn.Dropout)
    torch.testing.assert_close(logits(load_whole(merged)), logits(live), atol=1e-5, rtol=0)
    assert "fail" not in statuses(merged).values()

"""`--load_in_4bit`, and adapters that trained on a quantized base."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from chunk_trl import evaluate_model
from chunk_trl.artifacts import saved
from chunk_trl.errors import InputError
from chunk_trl.models.adapters.internals import is_quantized, prevent_repacking
from tests.artifacts.runs import adapter_run, contents, logits, save_base

pytest.importorskip("bitsandbytes")


class Loader:
    @staticmethod
    def from_pretrained(*args, **kwargs):
        prevent_repacking(model := AutoModelForCausalLM.from_pretrained(*args, **kwargs))
        return model


def quantized_run(tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "up_proj"])  # fp4, unlike the flag
    base = save_base(tmp_path / "base", hidden_size=64, intermediate_size=128)
    return adapter_run(tmp_path, base=base, loader=Loader, load={"quantization_config": config, "device_map": "cpu"})


def test_an_adapter_and_its_base_load_in_the_four_bits_that_it_trained_on(tmp_path, capsys):
    run = quantized_run(tmp_path)
    found = saved.find_model(run.folder).in_precision(None)
    assert "was trained on a 4-bit base" in capsys.readouterr().err
    torch.testing.assert_close(logits(found.load(room=())), logits(run.model))
    with run.model.disable_adapter():
        torch.testing.assert_close(logits(found.base(run.base).load(room=())), logits(run.model))
    assert not any(map(is_quantized, saved.find_model(run.folder).in_precision(False).load().modules()))


def test_without_bitsandbytes_such_an_adapter_names_both_ways_on(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install bitsandbytes.*--load_in_4bit false"):
        saved.find_model(quantized_run(tmp_path).folder).in_precision(None)


def test_figures_in_four_bits_are_of_both_models_and_stay_off_the_card(tmp_path, write_rows):
    run = adapter_run(tmp_path, base=save_base(tmp_path / "base", hidden_size=64, intermediate_size=128))
    flags = dict(dataset_name=write_rows([{"question": "a?", "answer": "yes"}]), output_dir=tmp_path / "eval")
    before = contents(run.folder)
    coarse = evaluate_model(run.folder, load_in_4bit=True, max_new_tokens=1, **flags)
    assert contents(run.folder) == before
    exact = evaluate_model(run.folder, max_new_tokens=1, **flags)
    assert contents(run.folder) != before
    for side in ("tuned", "base"):
        assert 0 < abs(getattr(coarse, side)["loss"] - getattr(exact, side)["loss"]) < 0.1

"""A run does not depend on its base's files once it has loaded them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.model_folder.working_copies import leave_files
from tests.chunk_runs import make_trainer, weights_of
from tests.tiny import save_tiny


class Overwrite(TrainerCallback):
    """Writes into the file itself, as `cp` does."""

    def __init__(self, file, content):
        self.file, self.content = file, content

    def on_train_begin(self, *_, **__):
        self.file.write_bytes(self.content)


def trained(folder, content=None, *, adapter=False, **settings):
    base = Path(save_tiny(folder / "base"))
    args = ChunkSFTConfig(str(folder / "out"), max_steps=4, learning_rate=1e-2, use_cpu=True, **settings)
    torch.manual_seed(0)
    trainer = ChunkSFTTrainer(
        str(base),
        args,
        train_dataset=Dataset.from_dict({"text": ["One two.", "Three."]}),
        peft_config=LoraConfig() if adapter else None,
        callbacks=[] if content is None else [Overwrite(base / "model.safetensors", content)],
    )
    trainer.train()
    trainer.save_model()
    return load_file(next((folder / "out").glob("*model.safetensors")))


@pytest.mark.filterwarnings("ignore:.*was written to during the run")
@pytest.mark.parametrize(
    "options",
    [{"chunk_num": 2}, {"adapter": True}, *({"adapter": True, "chunk_weights": place} for place in ("cpu", "disk"))],
    ids=str,
)
def test_copying_another_model_over_the_base_changes_nothing(tmp_path, options):
    other = Path(save_tiny(tmp_path / "other", seed=1), "model.safetensors").read_bytes()
    torch.testing.assert_close(
        trained(tmp_path / "a", other, **options), trained(tmp_path / "b", **options), atol=0, rtol=0
    )


@pytest.mark.slow
def test_cutting_the_base_short_neither_kills_the_run_nor_its_save(tmp_path):
    script = f"import sys, pathlib, {__name__} as test; test.trained(pathlib.Path(sys.argv[1]), b'', chunk_num=2)"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "was written to during the run" in done.stderr


def test_a_base_that_is_stored_quantized_leaves_its_file_with_its_scales(tmp_path):
    for seed in (0, 1):
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        floats = save_tiny(tmp_path / "float", seed=seed, hidden_size=64, intermediate_size=64)
        AutoModelForCausalLM.from_pretrained(floats, quantization_config=settings).save_pretrained(tmp_path / str(seed))
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "0").train(), torch.arange(3, 20)[None]
    leave_files(model)
    before = model(ids).logits
    (tmp_path / "0/model.safetensors").write_bytes((tmp_path / "1/model.safetensors").read_bytes())
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize("place", ["device", "disk"])
def test_a_file_whose_tensors_start_at_odd_bytes_trains_as_any_other(tmp_path, place):
    """As distilgpt2's does, from before safetensors padded its header."""
    file = Path(save_tiny(tmp_path / "odd"), "model.safetensors")
    stored = file.read_bytes()
    size = int.from_bytes(stored[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + stored[8 : 8 + size] + b" " + stored[8 + size :])
    settings = dict(chunk_num=2, max_steps=2, chunk_weights=place, adam_epsilon=1e-4)
    odd, even = (make_trainer(path, tmp_path, **settings) for path in (str(file.parent), save_tiny(tmp_path / "even")))
    odd.train()
    even.train()
    torch.testing.assert_close(weights_of(odd.model), weights_of(even.model))

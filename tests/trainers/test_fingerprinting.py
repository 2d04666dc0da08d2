import json
import shutil

import pytest
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, check_model
from tests.artifacts.conftest import confined  # noqa: F401
from tests.artifacts.runs import save_base
from tests.hub.test_training_to_hub import ROWS
from tests.loopback_hub import hub  # noqa: F401


def trainer_for(tmp_path, **options):
    settings = dict(max_steps=2, save_steps=1, learning_rate=1e-2, use_cpu=True, bf16=False, disable_tqdm=True)
    args = ChunkSFTConfig(str(tmp_path / "run"), chunk_num=1 if options else 2, **settings)
    return ChunkSFTTrainer(str(tmp_path / "base"), args, train_dataset=Dataset.from_list(ROWS), **options)


@pytest.mark.parametrize("options", [{}, {"peft_config": LoraConfig(task_type="CAUSAL_LM")}], ids=["chunks", "lora"])
def test_a_model_saved_from_python_gets_the_full_check(tmp_path, options):
    save_base(tmp_path / "base")
    trainer = trainer_for(tmp_path, **options)
    trainer.train()
    trainer.save_model()
    result = check_model(tmp_path / "run", max_new_tokens=1)
    rows = {row.name: row.status for row in result.findings}
    assert set(rows.values()) == {"pass"} and rows.keys() >= {"update", "config", "base"}, str(result)
    assert not list(tmp_path.glob("run/checkpoint-*/fingerprint.json"))


def test_a_resumed_model_is_still_told_from_its_base_and_is_saved_with_its_cache_on(tmp_path):
    base = save_base(tmp_path / "base")
    trainer_for(tmp_path).train()
    trainer = trainer_for(tmp_path)
    trainer.train(str(tmp_path / "run/checkpoint-1"))
    trainer.save_model(str(tmp_path / "saved"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").config.use_cache
    assert trainer.model.config.use_cache is False
    assert json.loads((tmp_path / "saved/fingerprint.json").read_text())["tokenizer"]["stop_token_ids"] == [2]
    shutil.copy(f"{base}/model.safetensors", tmp_path / "saved")
    assert "update" in [row.name for row in check_model(tmp_path / "saved", max_new_tokens=1).failures]


def test_a_model_that_cannot_be_probed_is_saved_all_the_same(tmp_path, monkeypatch):
    save_base(tmp_path / "base")
    trainer = trainer_for(tmp_path)
    trainer.save_model()
    monkeypatch.setattr(type(trainer.model), "forward", lambda self, pixel_values: None)
    with pytest.warns(UserWarning, match="saved without a fingerprint.json"):
        trainer.save_model()
    assert (tmp_path / "run/model.safetensors").is_file() and not (tmp_path / "run/fingerprint.json").exists()


def test_a_tokenizer_of_three_tokens_is_enough_for_a_fingerprint(tmp_path):
    save_base(tmp_path / "base")
    trainer = trainer_for(tmp_path)
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    trainer.processing_class = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="c")
    trainer.save_model()
    assert json.loads((tmp_path / "run/fingerprint.json").read_text())["live"]["trained"]

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from chunk_trl.errors import InputError
from chunk_trl.trainers import workload
from tests.chunk_runs import assert_same_bits, make_rows, make_trainer, weights_of
from tests.tiny import tiny_model

RUN = dict(chunk_num=3, chunk_update_interval=2, max_steps=11, weight_decay=0.1, warmup_steps=2)


def saving(steps):
    return dict(save_strategy="steps", save_steps=steps)


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama_tied", torch.float32, {}),
        ("llama", torch.float32, {"chunk_state": "cpu", "chunk_assist_rank": 3, "chunk_strategy": "column"}),
        ("llama", torch.bfloat16, {"chunk_state": "cpu"}),
        ("llama_tied", torch.bfloat16, {"chunk_assist_rank": 3}),
        ("gpt2", torch.float32, {"chunk_assist_rank": 3, "activation_checkpointing": True}),
        ("mixtral", torch.float32, {"chunk_assist_rank": 3}),
        ("llama", torch.float32, {"chunk_state": "cpu", "optim": "adamw_bnb_8bit"}),
    ],
)
def test_resume_is_bit_exact_mid_chunk_and_at_a_switch(tmp_path, family, dtype, settings):
    def run(resume=None, **more):
        model = tiny_model(family, attention_dropout=0.1).to(dtype)
        trainer = make_trainer(model, tmp_path, train_sampling_strategy="random", **RUN, **settings, **more)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        assert trainer.chunk_coverage == 1
        return weights_of(model)

    unbroken = run()
    assert_same_bits(run(**saving(1)), unbroken)
    for step in (7, 8):
        assert_same_bits(run(resume=step), unbroken)


@pytest.mark.parametrize("chunk_num", ["auto", 2])
def test_an_adapter_resumes_bit_exactly(tmp_path, chunk_num):
    def run(resume=None):
        parts = {"peft_config": LoraConfig(r=2, target_modules="all-linear")}
        trainer = make_trainer(tiny_model(), tmp_path, parts=parts, chunk_num=chunk_num, max_steps=5, **saving(3))
        trainer.train(resume)
        return weights_of(trainer.model)

    assert_same_bits(run(), run(str(tmp_path / "checkpoint-3")))


@pytest.fixture
def checkpoint(tmp_path):
    make_trainer(tiny_model(), tmp_path, chunk_state="cpu", **RUN, **saving(7)).train()
    return tmp_path / "checkpoint-7"


@pytest.mark.parametrize("family", ["llama_tied", "gpt_neox", "mixtral"])
def test_checkpoints_and_saved_models_hold_no_trace_of_the_engine(tmp_path, family):
    trainer = make_trainer(tiny_model(family), tmp_path, chunk_num=2, chunk_assist_rank=2, max_steps=2, **saving(2))
    trainer.train()
    trainer.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        assert_same_bits(weights_of(model), weights_of(trainer.model))
        assert "chunk" not in (folder / "config.json").read_text()


def test_auto_takes_the_checkpoints_plan_on_another_machine(checkpoint, monkeypatch):
    monkeypatch.setattr(workload, "host_memory", lambda: 2**40)
    trainer = make_trainer(tiny_model(), checkpoint.parent, max_steps=9)
    trainer.train(str(checkpoint))
    assert (trainer.chunk_plan.chunk_num, trainer.chunk_plan.interval, trainer.chunk_plan.state) == (3, 2, "cpu")


def test_a_resume_that_cannot_be_right_is_refused_by_name(checkpoint):
    def refused(message, model=None, **settings):
        with pytest.raises(InputError, match=message):
            make_trainer(model or tiny_model(), checkpoint.parent, **{**RUN, **settings}).train(str(checkpoint))

    refused("chunk_num=3, not 4", chunk_num=4)
    refused("chunk_assist_rank=0, not 2", chunk_assist_rank=2)
    refused("written with chunk updates", chunk_tuning=False)
    frozen = tiny_model()
    frozen.lm_head.requires_grad_(False)
    refused("other weights", frozen)
    for name in ("resting-*.safetensors", "slots.safetensors", "engine.json"):
        file = next((checkpoint / "chunk_state").glob(name))
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        refused("damaged or incomplete.*earlier checkpoint")
        file.write_bytes(whole)
    file.write_text(json.dumps({"format_version": 99}))
    refused("format 99")
    (checkpoint / "chunk_state").rename(checkpoint / "gone")
    refused("engine.json is missing")
    (checkpoint / "checkpoint.json").unlink()
    refused("without chunk state")


def test_the_best_model_is_loaded_without_the_assist_on_top(tmp_path):
    model, parts = tiny_model(), {"eval_dataset": Dataset.from_list(make_rows(4, seed=1))}
    best = dict(eval_strategy="steps", eval_steps=3, load_best_model_at_end=True, **saving(3))
    trainer = make_trainer(model, tmp_path, parts=parts, chunk_assist_rank=3, **RUN, **best)
    trainer.train()
    saved = AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert_same_bits(weights_of(model), weights_of(saved))

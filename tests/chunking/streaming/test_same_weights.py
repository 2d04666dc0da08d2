"""A streamed run is the resident one, to the bit."""

import hashlib
import json
import time
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, modeling_utils

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer, CURLoRAConfig
from chunk_trl.artifacts import placement
from chunk_trl.artifacts.check import observe
from chunk_trl.chunking.streaming import stream
from chunk_trl.chunking.streaming.lanes import Lane
from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.errors import InputError
from chunk_trl.model_folder import working_copies
from chunk_trl.model_folder.mapped_pages import is_shared
from chunk_trl.trainers import weight_streaming
from tests.chunk_runs import assert_same_bits, make_rows, make_trainer, weights_of
from tests.tiny import save_tiny, tiny_model

RUN = dict(chunk_num=3, chunk_update_interval=1, max_steps=5, weight_decay=0.1, rows=make_rows(16))


def run(source, folder, place, *, dtype="bfloat16", resume=None, **settings):
    options = {"model_init_kwargs": {"dtype": dtype}, "chunk_weights": place}
    trainer = make_trainer(source, folder, **RUN | options | settings)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert trainer.chunk_weights == place
    return trainer


def files_of(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("family", "assist", "dtype", "settings"),
    [
        ("llama", "full", "bfloat16", dict(activation_checkpointing=True)),
        ("llama", 2, "float32", dict(chunk_state="cpu", max_steps=9)),
        ("llama_tied", "full", "float32", dict(gradient_accumulation_steps=2)),
        ("mixtral", "full", "bfloat16", dict(activation_checkpointing=True)),
        ("mixtral", 2, "float32", dict(chunk_strategy="column")),
        ("gpt2", 2, "bfloat16", {}),
    ],
)
def test_streamed_weights_train_to_the_same_bits_across_a_resume(tmp_path, family, assist, dtype, settings):
    source = save_tiny(tmp_path / "base", family)
    before, settings = files_of(source), dict(dtype=dtype, chunk_assist_rank=assist, **settings)
    saving = dict(save_strategy="steps", save_steps=3)
    wanted = weights_of(run(source, tmp_path / "device", "device", **settings, **saving).model)
    assert not torch.equal(
        *(each[list(wanted)[-1]] for each in (wanted, weights_of(tiny_model(family).to(getattr(torch, dtype)))))
    )

    for place, other in (("disk", "cpu"), ("cpu", "disk")):
        assert_same_bits(weights_of(run(source, tmp_path / place, place, **settings, **saving).model), wanted)
        checkpoint = tmp_path / place / "checkpoint-3"
        assert_same_bits(
            *(load_file(at / "model.safetensors") for at in (checkpoint, tmp_path / "device/checkpoint-3"))
        )
        resumed = run(source, tmp_path / f"{place}-resumed", other, resume=checkpoint, **settings)
        assert_same_bits(weights_of(resumed.model), wanted)
    assert files_of(source) == before


def test_files_can_stream_to_a_device_as_host_memory_does(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "base")
    wanted = weights_of(run(source, tmp_path / "device", "device", chunk_assist_rank="full").model)
    monkeypatch.setattr(stream, "computes_in_place", lambda device: False)
    trainer = run(source, tmp_path / "disk", "disk", chunk_assist_rank="full")
    assert stream_of(trainer.model).traffic.written_bytes
    assert_same_bits(weights_of(trainer.model), wanted)


@pytest.mark.parametrize("adapter", [LoraConfig, CURLoRAConfig])
def test_an_adapter_trains_alike_on_a_streamed_base_which_is_never_written(tmp_path, adapter):
    tiny_model().bfloat16().save_pretrained(source := str(tmp_path / "base"))
    found = {}
    for place in ("device", "cpu", "disk"):
        torch.manual_seed(0)
        parts = {"peft_config": adapter(r=2, task_type="CAUSAL_LM")}
        trainer = run(source, tmp_path / place, place, parts=parts, chunk_num=1, activation_checkpointing=True)
        trainer.save_model()
        found[place] = load_file(tmp_path / place / "adapter_model.safetensors")
        assert_same_bits(found[place], found["device"])
        if place == "cpu":
            assert stream_of(trainer.model).traffic.written_bytes == 0
    assert is_shared(trainer.model.get_output_embeddings().weight)  # a working copy


def test_dpo_trains_alike_on_streamed_weights(tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": f" yes {n}", "rejected": " no"} for n in range(8)]
    source, kind = save_tiny(tmp_path / "base"), (ChunkDPOTrainer, ChunkDPOConfig)
    device, *others = (
        weights_of(run(source, tmp_path / place, place, kind=kind, rows=rows, max_steps=3).model)
        for place in ("device", "cpu", "disk")
    )
    for other in others:
        assert_same_bits(other, device)


@pytest.mark.parametrize("family", ["llama_tied", "mixtral"])
def test_a_streamed_model_is_saved_and_fingerprinted_as_a_resident_one(tmp_path, family):
    source = save_tiny(tmp_path / "base", family)
    for place in ("device", "cpu", "disk"):
        run(source, tmp_path / place, place, chunk_assist_rank=2, max_steps=3).save_model()
        assert files_of(tmp_path / place).keys() == files_of(tmp_path / "device").keys()
        assert_same_bits(*(load_file(tmp_path / at / "model.safetensors") for at in (place, "device")))
        ours, theirs = (json.loads((tmp_path / at / "fingerprint.json").read_text()) for at in (place, "device"))
        assert ours == theirs
    AutoModelForCausalLM.from_pretrained(tmp_path / "cpu")


def test_fused_experts_are_loaded_saved_and_checked_without_a_copy_in_memory(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "base", "mixtral")
    trainer = run(source, tmp_path / "out", "disk", max_steps=3)
    saved, save = {}, modeling_utils.safe_save_file

    def note(tensors, *args, **kwargs):
        saved.update({name: is_shared(values) for name, values in tensors.items() if "experts" in name})
        save(tensors, *args, **kwargs)

    monkeypatch.setattr(modeling_utils, "safe_save_file", note)
    monkeypatch.setattr(working_copies, "SPILLED_BYTES", 1)
    trainer.save_model()
    assert len(saved) == 27 and all(saved.values())

    monkeypatch.setattr(placement, "LARGE_BYTES", 1)
    checked = observe._load(tmp_path / "out")[0]
    assert is_shared(checked.model.layers[0].mlp.experts.gate_up_proj) or checked.device.type == "cuda"
    assert_same_bits(weights_of(checked.cpu()), weights_of(trainer.model))


def test_a_run_that_waits_for_its_weights_says_what_to_raise(tmp_path, monkeypatch):
    copy = Lane._run
    monkeypatch.setattr(Lane, "_run", lambda *work: time.sleep(0.002) or copy(*work))
    monkeypatch.setattr(weight_streaming, "WAIT_LIMIT", 0)
    with pytest.warns(UserWarning, match=r"\d+% of a step goes to waiting.*raise per_device_train_batch_size"):
        trainer = run(save_tiny(tmp_path / "base"), tmp_path, "cpu", max_steps=3)
    assert 0 < trainer.weight_wait_share < 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(chunk_weights="ram"), "use one of auto, device, cpu, disk"),
        (dict(chunk_weights="disk", chunk_tuning=False), "chunk_weights=disk does not work with chunk_tuning=false"),
        (dict(chunk_weights="cpu", torch_compile=True), "chunk_weights=cpu does not work with torch_compile"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        make_trainer(tiny_model(), tmp_path, **settings)


def test_streaming_is_refused_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setattr("chunk_trl.ChunkSFTConfig.world_size", 2)
    with pytest.raises(InputError, match="chunk_weights=cpu does not work under DDP"):
        make_trainer(tiny_model(), tmp_path, chunk_weights="cpu")

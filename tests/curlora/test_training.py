"""CURLoRA in TRL's own trainers, on float and on quantized bases."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, CURLoRAConfig
from chunk_trl.curlora.layer import Float32Parameter
from tests.curlora.adapted import IDS, adapted, differ, export, logits, named
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

TEXTS = Dataset.from_dict({"text": ["one two three", "four five six"]})
PAIRS = Dataset.from_dict({"prompt": ["1+1=", "2+2="], "chosen": ["two", "four"], "rejected": ["nine", "a cat"]})


def arguments(config_class, folder, **overrides):
    settings = dict(use_cpu=True, bf16=False, max_steps=4, logging_steps=1, report_to="none", save_strategy="no")
    return config_class(output_dir=str(folder), learning_rate=1e-3, **{**settings, **overrides})


def sft(model, folder, peft_config=None, **overrides):
    args = arguments(SFTConfig, folder, **overrides)
    return SFTTrainer(model, args, train_dataset=TEXTS, processing_class=tiny_tokenizer(), peft_config=peft_config)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def load_base(folder, bits=None, family="llama"):
    sizes = dict(n_embd=64) if family == "gpt2" else dict(hidden_size=64, intermediate_size=128)
    path = save_tiny(folder / "base", family, **sizes)
    if bits is None:
        return AutoModelForCausalLM.from_pretrained(path)
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(path, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_stock_sft_trains_only_u_and_its_saved_adapter_reloads(bits, tmp_path):
    trainer = sft(load_base(tmp_path, bits), tmp_path / "run", CURLoRAConfig(r=8, task_type="CAUSAL_LM"))
    before = {name: parameter.detach().clone() for name, parameter in trainer.model.named_parameters()}
    trainer.train()
    assert losses(trainer)[-1] < losses(trainer)[0] - 0.01
    changed = {name for name, p in trainer.model.named_parameters() if not torch.equal(p, before[name])}
    assert changed == set(named(trainer.model, "curlora_U"))
    trainer.save_model()
    assert "import chunk_trl" in (tmp_path / "run" / "README.md").read_text()
    assert torch.equal(
        logits(PeftModel.from_pretrained(load_base(tmp_path, bits), tmp_path / "run")), logits(trainer.model)
    )


@pytest.mark.parametrize("bits", [None, 4])
def test_a_resumed_run_equals_an_unbroken_one_even_under_another_sampling_seed(bits, tmp_path):
    def trainer(seed):
        config = CURLoRAConfig(r=8, seed=seed, task_type="CAUSAL_LM")
        return sft(load_base(tmp_path, bits), tmp_path / "run", config, save_strategy="steps", save_steps=2, bf16=True)

    unbroken = trainer(seed=0)
    unbroken.train()
    resumed = trainer(seed=1)
    resumed.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-2"))
    torch.testing.assert_close(named(resumed.model, "curlora_"), named(unbroken.model, "curlora_"), rtol=0, atol=0)
    assert {state["exp_avg"].dtype for state in resumed.optimizer.state.values()} == {torch.float32}


def test_dpo_from_a_trained_adapter_starts_at_ln_2(tmp_path):
    # Drawn from other weights, so the reference is right only if C and R are copied into it.
    adapted(base=tiny_model(seed=7)).save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(tiny_model(), tmp_path / "adapter", is_trainable=True)
    args = arguments(DPOConfig, tmp_path / "run", beta=1.0)
    trainer = DPOTrainer(model, args=args, train_dataset=PAIRS, processing_class=tiny_tokenizer())
    trainer.train()
    assert losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses(trainer)[-1] < math.log(2) - 0.001


@pytest.mark.parametrize("bits", [4, 8])
def test_trls_cast_on_a_quantized_base_leaves_a_trained_u_untouched(bits, tmp_path):
    original = adapted(base=load_base(tmp_path))
    original.save_pretrained(tmp_path / "adapter")
    base = load_base(tmp_path, bits)
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True, low_cpu_mem_usage=bits == 4)
    sft(model, tmp_path / "run", bf16=True)
    torch.testing.assert_close(named(model, "curlora_"), named(original, "curlora_"), rtol=0, atol=0)


def test_new_half_precision_values_are_taken_and_deepspeed_gets_its_way(monkeypatch):
    parameter = Float32Parameter(torch.zeros(2))
    parameter.data = torch.ones(2, dtype=torch.bfloat16)
    assert (parameter.dtype, parameter.tolist()) == (torch.float32, [1, 1])
    monkeypatch.setattr("chunk_trl.curlora.layer.deepspeed_config", dict)
    parameter.data = buffer = torch.ones(2, dtype=torch.bfloat16)
    assert parameter.data_ptr() == buffer.data_ptr()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_merge_into_a_quantized_base_warns_and_stays_quantized(bits, tmp_path):
    model = adapted(base=load_base(tmp_path, bits))
    unmerged, base = logits(model), logits(load_base(tmp_path, bits))
    with pytest.warns(UserWarning, match="chunk-trl merge"):
        merged = model.merge_and_unload()
    assert not merged.model.layers[0].mlp.up_proj.weight.is_floating_point()
    assert (logits(merged) - unmerged).norm() < 0.35 * (base - unmerged).norm()


@pytest.mark.parametrize("before_wrapping", [False, True])
def test_an_evaluation_does_not_cut_the_gradient_through_a_4bit_base(before_wrapping, tmp_path):
    def gradients(model):
        model.train()(input_ids=IDS, labels=IDS).loss.backward()
        return torch.stack([core.grad for core in named(model, "curlora_U").values()])

    base = load_base(tmp_path, 4)
    assert isinstance(base.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu, bool | int)
    if before_wrapping:
        logits(base)
    untouched = adapted(base=load_base(tmp_path, 4), target_modules=["v_proj"])
    untouched.save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    logits(model)
    expected = gradients(untouched)
    # Repacking rounds the blocks' scales to bf16, which undoing it cannot take back.
    assert (gradients(model) - expected).norm() <= (0.02 if before_wrapping else 0) * expected.norm()


def test_lora_on_a_4bit_base_trains_alike_with_and_without_an_evaluation_first(tmp_path):
    def trained(evaluate):
        args = arguments(ChunkSFTConfig, tmp_path / "run", max_steps=2, eval_on_start=evaluate, chunk_tuning=False)
        data = dict(train_dataset=TEXTS, eval_dataset=TEXTS, processing_class=tiny_tokenizer())
        trainer = ChunkSFTTrainer(load_base(tmp_path, 4), args, **data, peft_config=LoraConfig(task_type="CAUSAL_LM"))
        trainer.train()
        return named(trainer.model, "lora_B")

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_from_a_4bit_base_exports_to_the_float_base(family, tmp_path):
    adapted(base=load_base(tmp_path, 4, family)).save_pretrained(tmp_path / "adapter")
    assert export(tmp_path / "adapter", tmp_path / "lora").fan_in_fan_out == (family == "gpt2")
    ours, lora = (
        logits(PeftModel.from_pretrained(load_base(tmp_path, None, family), tmp_path / name))
        for name in ("adapter", "lora")
    )
    assert differ(ours, logits(load_base(tmp_path, None, family)))
    torch.testing.assert_close(lora, ours)

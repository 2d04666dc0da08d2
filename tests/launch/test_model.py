import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import VOCAB_SIZE, save_tiny, tiny_tokenizer


def remove(*patterns):
    return lambda folder: [path.unlink() for pattern in patterns for path in folder.glob(pattern)]


def drop_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if name != "lm_head.weight"}, folder / "model.safetensors"
    )


def cut_the_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:9000])


@pytest.mark.parametrize(
    "damage, message",
    [
        (shutil.rmtree, "there is no such folder"),
        (remove("*"), "has no config.json"),
        (remove("tokenizer*"), "tokenizer"),
        (remove("*.safetensors"), "model.safetensors"),
        (cut_the_weights, "a weights file is damaged"),
        (drop_a_tensor, "such as lm_head.weight"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
    ],
)
def test_a_broken_model_is_refused_before_anything_is_written(job, capsys, damage, message):
    damage(Path(job.model))
    assert job.run() == 2
    error = capsys.readouterr().err.partition("Error: ")[2]
    assert job.model in error and message in error
    assert not job.out.exists()


def test_a_folder_without_tokenizer_files_is_refused_though_transformers_invents_one(job, capsys):
    save_tiny(job.folder / "gpt2", "gpt2")
    remove("tokenizer*")(job.folder / "gpt2")
    assert job.run(f"--model_name_or_path {job.folder / 'gpt2'}") == 2
    assert "tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--load_in_4bit", "leaves nothing to train"),
        ("--peft_type lora --lora_target_modules nowhere", "nowhere"),
        ("--eos_token <absent>", "<absent>"),
        ("--chat_template_path absent.jinja", "absent.jinja"),
    ],
)
def test_flags_that_do_not_fit_the_model_are_bad_input(job, capsys, flags, message):
    assert job.run(flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["lora", "curlora", "curlora --load_in_4bit", "lora --load_in_8bit"])
def test_an_adapter_trains_and_reloads(job, flags):
    if "bit" in flags:
        pytest.importorskip("bitsandbytes")
    save_tiny(job.model, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    assert job.run(f"--peft_type {flags} --learning_rate 3e-3") == 0
    assert job.report["method"] == flags.split()[0]
    assert job.report["eval_loss_after"] < job.report["eval_loss_before"]
    assert not (job.out / "model.safetensors").exists()
    ids = torch.tensor([[5, 6, 7]])
    tuned, base = AutoPeftModelForCausalLM.from_pretrained(job.out), AutoModelForCausalLM.from_pretrained(job.model)
    assert not torch.allclose(tuned(ids).logits, base(ids).logits)


def test_an_adapter_folder_is_trained_further(job, capsys):
    assert job.run("--peft_type curlora") == 0
    first, loss = job.out, job.report["eval_loss_after"]
    job.out = job.folder / "second"
    assert job.run(f"--model_name_or_path {first} --peft_type lora") == 2
    assert "is an adapter already" in capsys.readouterr().err
    assert job.run(f"--model_name_or_path {first}") == 0
    assert job.report["method"] == "curlora"
    assert job.report["eval_loss_before"] == pytest.approx(loss, abs=1e-6)
    assert job.report["eval_loss_after"] < loss


def test_a_borrowed_chat_template_brings_its_tokens(job, capsys):
    lender = tiny_tokenizer()
    lender.add_special_tokens({"eos_token": "<end>"})
    lender.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    lender.save_pretrained(job.folder / "lender")
    flag = f"--chat_template_path {job.folder / 'lender'}"
    assert job.run(f"{flag} --peft_type ia3") == 2
    assert "--lora_modules_to_save embed_tokens lm_head" in capsys.readouterr().err

    assert job.run(flag) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained(job.out), AutoTokenizer.from_pretrained(job.out)
    assert tokenizer.chat_template == lender.chat_template
    assert model.config.vocab_size == len(tokenizer) == VOCAB_SIZE + 1
    assert model.generation_config.eos_token_id[0] == tokenizer.convert_tokens_to_ids("<end>")

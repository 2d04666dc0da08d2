"""The further PEFT methods, frozen layers and scoring alone, in the SFT recipe."""

import json

import pytest
import torch
from peft import AdaLoraConfig, get_peft_model
from safetensors.torch import load_file

from chunk_trl.trainers.callbacks.adalora import keep_penalty_out_of_loss
from tests.tiny import tiny_model


@pytest.mark.parametrize("method", ["adalora", "ia3", "p_tuning", "prefix_tuning", "prompt_tuning"])
def test_each_method_trains_under_chunkfts_flags(job, method):
    assert job.run(f"--peft_type {method} --lora_rank 2 --TaskType CAUSAL_LM --chunk_tuning --max_seq_length 256") == 0
    assert job.report["method"] == method and job.report["eval_loss_after"] < job.report["eval_loss_before"]


def test_adalora_shows_the_plain_loss_and_has_the_gradients_of_pefts_penalized_one():
    torch.manual_seed(0)
    base, ids = tiny_model("llama"), torch.randint(20, (2, 6))
    model = get_peft_model(base, AdaLoraConfig(task_type="CAUSAL_LM", total_step=9, init_lora_weights=False))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    stock = model(ids, labels=ids).loss
    keep_penalty_out_of_loss(model)
    ours = model(ids, labels=ids)["loss"]
    assert ours == base(ids, labels=ids).loss and ours < stock - 1
    torch.testing.assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(stock, weights))


def test_an_adalora_run_starts_from_the_loss_of_its_base(job):
    assert job.run("--do_train false") == 0
    loss = json.loads((job.out / "scores.json").read_text())["eval_loss"]
    assert job.run("--peft_type adalora") == 0 and job.report["eval_loss_before"] == pytest.approx(loss)


@pytest.mark.parametrize("flag", ["--activation_checkpointing", "--gradient_checkpointing"])
def test_a_prefix_refuses_checkpointing(job, capsys, flag):
    assert job.run(f"--peft_type prefix_tuning {flag}") == 2
    assert "--activation_checkpointing false" in capsys.readouterr().err


PROJECTED = """prefix_tuning --peft_kwargs '{"prefix_projection": true, "encoder_hidden_size": 8}'"""


@pytest.mark.parametrize("method", ["p_tuning", "prefix_tuning", "prompt_tuning", PROJECTED])
def test_saved_virtual_tokens_go_on_only_by_resuming(job, capsys, method):
    assert job.run(f"--peft_type {method} --save_steps 2") == 0
    first, loss, job.out = job.out, job.report["eval_loss_after"], job.folder / "on"
    assert job.run(f"--model_name_or_path {first}") == 2 and "--resume_from_checkpoint" in capsys.readouterr().err
    assert job.run(f"--peft_type {method} --save_steps 2 --resume_from_checkpoint {first}/checkpoint-2") == 0
    assert job.report["eval_loss_after"] == pytest.approx(loss)


def test_the_best_virtual_tokens_are_the_ones_saved(job):
    assert job.run("--peft_type p_tuning --chunk_num 2 --save_steps 2 --eval_steps 2 --load_best_model_at_end") == 0
    best = json.loads((job.out / "trainer_state.json").read_text())["best_metric"]
    assert job.run(f"--model_name_or_path {job.out} --do_train false") == 0
    assert json.loads((job.out / "scores.json").read_text())["eval_loss"] == pytest.approx(best)


def test_a_checkpoint_without_its_prompt_encoder_resumes_only_if_asked_to(job):
    assert job.run("--peft_type p_tuning --save_steps 2") == 0
    checkpoint, job.out = job.out / "checkpoint-2", job.folder / "on"
    for name in ("prompt_encoder.safetensors", "checkpoint.json"):
        (checkpoint / name).unlink()
    assert job.run(f"--peft_type p_tuning --resume_from_checkpoint {checkpoint}") == 2
    assert job.run(f"--peft_type p_tuning --resume_from_checkpoint {checkpoint} --resume_anyway") == 0
    assert any("start untrained" in warning for warning in job.report["warnings"])


def test_an_adapter_in_a_frozen_layer_stays_at_zero(job):
    assert job.run("--peft_type lora --freeze_layers 0-1") == 0
    weights = load_file(job.out / "adapter_model.safetensors")
    assert {name.split(".")[4] for name, w in weights.items() if "lora_B" in name and torch.any(w)} == {"2"}


def test_do_train_false_gives_the_loss_that_a_run_starts_from_and_writes_no_model(job):
    assert job.run("--do_train false") == 0
    assert list(job.files()) == ["scores.json"]
    loss = json.loads((job.out / "scores.json").read_text())["eval_loss"]
    assert job.run() == 0 and job.report["eval_loss_before"] == pytest.approx(loss)

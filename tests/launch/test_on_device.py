"""What a recipe does for a GPU's sake. These tests take the GPU where there is one."""

import gc
import os
import weakref

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import PreTrainedModel

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer, ChunkSFTConfig, ChunkSFTTrainer, cli
from chunk_trl.artifacts.check import observe
from chunk_trl.launch import run
from chunk_trl.trainers import fingerprinting

ANY_DEVICE = "--use_cpu false"


@pytest.fixture
def kernel_requests(monkeypatch):
    """Whether transformers went for Hub kernels, for each model that it loaded."""
    requests = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest, **more: requests.append(bool(use)))
    return requests


def test_no_command_goes_for_hub_kernels(job, kernel_requests):
    assert job.run("--peft_type ia3 --max_steps 1") == 0
    assert cli.main(["merge", str(job.out), str(job.folder / "merged")]) == 0
    assert job.run(f"--do_train false --model_name_or_path {job.out}") == 0
    observe._load(job.folder / "merged")
    assert len(kernel_requests) >= 3 and not any(kernel_requests)
    assert "USE_HUB_KERNELS" not in os.environ


def test_a_trainer_given_a_path_goes_for_hub_kernels_only_if_asked(job, kernel_requests):
    pairs = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    ChunkDPOTrainer(job.model, args=ChunkDPOConfig(job.out, chunk_tuning=False), train_dataset=pairs)
    assert kernel_requests and not any(kernel_requests)
    for options, wanted in ((None, False), ({"use_kernels": True}, True)):
        args = ChunkSFTConfig(job.out, model_init_kwargs=options)
        ChunkSFTTrainer(job.model, args, train_dataset=Dataset.from_list([{"text": "a"}]))
        assert kernel_requests[-1] is wanted


@pytest.mark.parametrize("method", ["--chunk_num 2", "--chunk_tuning false"])
def test_the_optimizers_state_is_gone_when_the_fingerprint_is_taken(job, monkeypatch, method):
    held, alive = [], []
    release, record = run.free_optimizer, fingerprinting.record_fingerprint

    def watch(trainer):
        own = set(trainer.model.parameters())
        for weight, state in trainer.optimizer.state.items():
            held.extend(map(weakref.ref, [state["exp_avg"], *({weight} - own)]))
        del weight, state
        release(trainer)

    def count(*args, **kwargs):
        gc.collect()
        alive.append(sum(tensor() is not None for tensor in held))
        return record(*args, **kwargs)

    monkeypatch.setattr(run, "free_optimizer", watch)
    monkeypatch.setattr(fingerprinting, "record_fingerprint", count)
    assert job.run(f"{ANY_DEVICE} {method}") == 0
    assert held and alive == [0]


def test_a_resume_is_bit_exact_under_full_determinism(job, monkeypatch, request):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    on_while_planning, plan = [], run.Run.plan

    def watch(*args, **kwargs):
        on_while_planning.append(torch.are_deterministic_algorithms_enabled())
        return plan(*args, **kwargs)

    monkeypatch.setattr(run.Run, "plan", watch)
    flags = f"{ANY_DEVICE} --full_determinism --chunk_num 2 --max_steps 6 --save_steps 2"
    assert job.run(flags) == 0
    again = job.folder / "again"
    assert job.run(f"{flags} --output_dir {again} --resume_from_checkpoint {job.out / 'checkpoint-2'}") == 0
    unbroken, resumed = (load_file(folder / "model.safetensors") for folder in (job.out, again))
    assert all(torch.equal(unbroken[name], resumed[name]) for name in unbroken)
    assert on_while_planning == [True, True]

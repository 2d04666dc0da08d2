import platform
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments

from chunk_trl.launch import device

CPU = SimpleNamespace(device=torch.device("cpu"), bf16=False)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands for both the PATH and the PCI bus of a machine whose torch sees no GPU."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    return tmp_path


def add_nvidia_smi(machine):
    (machine / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-0)'\n")
    (machine / "nvidia-smi").chmod(0o755)


def test_a_machine_without_a_card_gets_no_warning(machine):
    assert device.device_warnings(CPU, "float32") == []


def test_a_card_beside_a_cpu_torch_is_named(machine):
    add_nvidia_smi(machine)
    [warning] = device.device_warnings(CPU, "float32")
    assert "(NVIDIA GeForce RTX 4090) is present but unused" in warning and "built without CUDA" in warning


def test_a_hidden_card_blames_the_variable(machine, monkeypatch):
    add_nvidia_smi(machine)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides it" in device.device_warnings(CPU, "float32")[0]


def test_a_card_without_a_driver_is_found_on_the_bus(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (machine / "0000:01:00.0").mkdir()
    (machine / "0000:01:00.0/vendor").write_text("0x10de\n")
    (machine / "0000:01:00.0/class").write_text("0x030000\n")
    assert "driver has CUDA 13.0" in device.device_warnings(CPU, "float32")[0]


def test_use_cpu_beside_a_working_gpu_is_said(machine, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert "--use_cpu" in device.device_warnings(CPU, "float32")[0]


def test_idle_gpus_are_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    args = SimpleNamespace(device=torch.device("cuda"))
    assert "uses 1 of 4 GPUs" in device.device_warnings(args, "bfloat16")[0]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert device.device_warnings(args, "bfloat16") == []


@pytest.mark.parametrize("native, warnings", [(False, 1), (True, 0)])
def test_emulated_bf16_is_said_to_be_slow(machine, monkeypatch, native, warnings):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    assert len(device.device_warnings(SimpleNamespace(device=CPU.device, bf16=True), "float32")) == warnings
    assert device.device_warnings(CPU, "bfloat16") == []  # bf16 weights are computed on in fp32


def test_one_process_takes_one_of_several_gpus(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True, per_device_train_batch_size=2)
    args._n_gpu = 4
    assert args.train_batch_size == 8
    device.claim_device(args)
    assert (args.n_gpu, args.train_batch_size) == (1, 2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_model_that_fills_the_ram_gets_freed_tensors_returned_to_the_system(monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    calls, model = [], torch.nn.Linear(10, 10)
    libc = SimpleNamespace(mallopt=lambda *given: calls.append(given), malloc_trim=calls.append)
    monkeypatch.setattr(device.ctypes, "CDLL", lambda _: libc)
    device.limit_fragmentation(model, CPU.device)
    assert calls == []
    monkeypatch.setattr(device, "host_memory", lambda: 1000)
    device.limit_fragmentation(model, CPU.device)
    assert calls == [(-3, 2**20), 0]

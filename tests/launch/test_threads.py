import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from chunk_trl.launch.device import claim_device
from chunk_trl.planner import host

ALONE = SimpleNamespace(device=torch.device("cpu"), n_gpu=0, world_size=1, full_determinism=False)
V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    return tmp_path


@pytest.mark.parametrize(
    "command, variables, wanted",
    [
        ("accelerate launch sft.py", {}, [6]),
        ("accelerate launch --num-cpu-threads-per-process 1 sft.py", {}, []),
        ("accelerate launch sft.py", {"OMP_NUM_THREADS": "1"}, []),
        ("bash", {}, []),
    ],
)
def test_accelerates_single_thread_is_undone_unless_asked_for(cgroups, monkeypatch, command, variables, wanted):
    launcher, calls = SimpleNamespace(cmdline=command.split, environ=lambda: variables), []
    monkeypatch.setenv("ACCELERATE_USE_CPU", "False")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(psutil, "Process", lambda pid: launcher)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 6)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    claim_device(ALONE)
    assert calls == wanted


@pytest.mark.parametrize(
    "membership, files, variables, wanted",
    [
        ("0::/\n", {"cpu.max": "200000 100000"}, {}, [2]),
        ("0::/\n", {"cpu.max": "50000 100000"}, {}, [1]),
        ("0::/\n", {"cpu.max": "max 100000"}, {}, []),
        ("0::/pod/job\n", {"pod/cpu.max": "350000 100000", "pod/job/cpu.max": "800000 100000"}, {}, [3]),
        ("0::/\n", {"cpu.max": "800000 100000"}, {"LOCAL_WORLD_SIZE": "2"}, [4]),
        ("0::/\n", {"cpu.max": "200000 100000"}, {"OMP_NUM_THREADS": "64"}, []),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, {}, [4]),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, {}, []),
    ],
)
def test_a_cpu_quota_limits_the_threads(cgroups, monkeypatch, membership, files, variables, wanted):
    for name, text in {"self": membership, **files}.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text)
    calls = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    claim_device(ALONE)
    assert calls == wanted

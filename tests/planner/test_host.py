import psutil
import pytest
import torch

from chunk_trl.planner import host
from chunk_trl.planner.job import GIB


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/\n", {"memory.max": GIB}),
        ("0::/slurm/job/step\n", {"slurm/job/memory.max": GIB, "slurm/job/step/memory.max": "max"}),
        ("0::/a/b\n", {"a/memory.max": 3 * GIB, "a/b/memory.max": GIB}),
        ("4:cpu,cpuacct:/x\n3:memory:/x\n", {"memory/x/memory.limit_in_bytes": GIB}),
        ("3:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_tightest_cgroup_at_any_depth_is_the_hosts_memory(tmp_path, monkeypatch, membership, files):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "self")
    assert host.host_memory() == GIB


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="no ulimit -v")
def test_a_limit_on_addresses_leaves_what_the_process_has_not_mapped(monkeypatch):
    held = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (held.vms + GIB, -1))
    assert host.host_memory() == pytest.approx(held.rss + GIB, abs=0.3 * GIB)


@pytest.mark.parametrize(
    "free, allocated, cached, loaded, cap, expected",
    [
        (23, 0, 0, 0, 1, 23.5),  # only our own context is on it
        (21, 0, 0, 0, 1, 21.5),  # and a desktop
        (5, 15, 1, 15, 1, 21.5),  # the model is loaded
        (5, 15, 1, 10, 1, 16.5),  # beside another of this process
        (23, 0, 0, 0, 0.5, 12.25),
    ],
)
def test_a_card_is_what_is_free_on_it_and_what_the_run_already_holds(
    monkeypatch, free, allocated, cached, loaded, cap, expected
):
    answers = dict(mem_get_info=(free * GIB, int(23.5 * GIB)), memory_allocated=allocated * GIB, current_device=0)
    answers |= dict(memory_reserved=(allocated + cached) * GIB, get_per_process_memory_fraction=cap)
    for name, value in (answers | dict(is_initialized=True)).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value, raising=False)
    assert host.card_memory(torch.device("cuda"), loaded * GIB) == expected * GIB

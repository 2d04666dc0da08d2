"""Weights in files: few of their pages are in the process, and no value is lost when they are given back."""

import errno
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from chunk_trl.errors import RunError
from chunk_trl.model_folder import mapped_pages, working_copies

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pages are given back only on Linux")
MIB, LAYERS = 2**20, 12


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    for name, size in (("WINDOW_BYTES", 8), ("MOST_SHARED_BYTES", 12), ("MOST_BYTES", 24)):
        monkeypatch.setattr(mapped_pages, name, size * MIB)


def in_files():
    return psutil.Process().memory_info().shared


@pytest.mark.parametrize("copied", [False, True])
def test_a_pass_over_48_mib_of_weights_holds_a_few_layers(tmp_path, copied):
    save_file({str(number): torch.eye(1024) for number in range(LAYERS)}, tmp_path / "weights")
    model, limit = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(LAYERS))), mapped_pages.PageLimit()
    for layer, values in zip(model, load_file(tmp_path / "weights").values(), strict=True):
        layer.weight.data = working_copies.working_copy(values, tmp_path, limit) if copied else values
    limit.attach(model)
    inputs, seen = torch.randn(1, 1024), []
    model[0](inputs)  # the library's code is in files too
    before = in_files()
    for layer in model:
        layer.register_forward_hook(lambda *_: seen.append(in_files() - before))
    assert torch.equal(model(inputs), inputs) and max(seen) < 20 * MIB


def test_what_was_written_outlasts_its_pages_and_reaches_no_file_of_the_users(tmp_path):
    save_file({"first": torch.ones(16, MIB), "second": torch.ones(1, MIB)}, path := tmp_path / "weights")
    stored, limit = path.read_bytes(), mapped_pages.PageLimit()
    first, second = (load_file(path)[name] for name in ("first", "second"))
    model = nn.ParameterList([working_copies.working_copy(first, tmp_path, limit), second])
    limit.attach(model)
    before = in_files()
    for weight in model:
        weight.data.add_(1)
    deadline = time.monotonic() + 30
    while in_files() > before + 24 * MIB and time.monotonic() < deadline:  # with no module running
        time.sleep(0.01)
    assert in_files() <= before + 24 * MIB
    limit._release(in_step=True)
    assert all((weight == 2).all() for weight in model)
    assert path.read_bytes() == stored and list(tmp_path.iterdir()) == [path]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(working_copies.tempfile, "TemporaryFile", full)
    with pytest.raises(RunError, match=r"No space left on device.*name another output_dir"):
        working_copies.working_copy(torch.ones(2, 2), tmp_path, mapped_pages.PageLimit())

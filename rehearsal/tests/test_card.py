"""The rehearsal card catches what it is there to catch."""

import pytest
import torch

from chunk_trl.chunking.streaming.lanes import Ticket
from rehearsal import streams
from tests.gpu.test_streaming import trained


def test_a_race_planted_in_streaming_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Ticket, "join", lambda ticket: None)  # layers no longer wait for their weights
    trained(tmp_path, "cpu", max_steps=1)
    assert "mm does not wait for copy_ on a side stream" in streams.take_races()


@pytest.mark.parametrize("waits", [True, False])
def test_reading_what_another_stream_writes_needs_a_wait(waits):
    side, values = torch.cuda.Stream(), torch.zeros(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values[:4].add_(1)
    values[4:].sum()
    assert not streams.take_races()
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    values.sum()
    assert len(streams.take_races()) == (not waits)
    side.synchronize()


def test_memory_may_not_be_freed_while_another_stream_reads_it():
    side, values = torch.cuda.Stream(), torch.zeros(8, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    del values
    assert streams.take_races() == ["memory was freed under sum on a side stream"]


def test_a_copy_to_pinned_memory_arrives_only_when_the_host_waits():
    host = torch.zeros(8, pin_memory=True).copy_(torch.ones(8, device="cuda"), non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert (host == 1).all()


def test_it_refuses_mixed_devices_and_runs_out_of_memory(limits):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    limits.capacity.value = torch.cuda.memory_allocated() + 1000
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1000, device="cuda")

from types import SimpleNamespace

import psutil
import torch
from transformers import TrainerCallback

from chunk_trl.reporting.meter import Meter, peak_memory_bytes


def play(monkeypatch, events, first_step=0, switch=0):
    """Send `(event, seconds since the one before)` to a meter, with 100 tokens and `switch` seconds a step."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("chunk_trl.reporting.meter.perf_counter", lambda: clock.now)
    meter, args = Meter(), SimpleNamespace(device=torch.device("cpu"))
    state = SimpleNamespace(global_step=first_step, num_input_tokens_seen=100 * first_step)

    class Switch(TrainerCallback):
        def on_step_begin(self, *_):
            clock.now += switch

    meter.enclose(callbacks := [Switch()])
    for event, seconds in [("train_begin", 50), ("epoch_begin", 1), *events]:
        clock.now += seconds
        state.num_input_tokens_seen += 100 * (event == "step_end")
        for callback in callbacks:
            getattr(callback, f"on_{event}")(args, state, None)
    return meter.waiting, meter.stepping, meter.tokens


STEP = [("step_begin", 1), ("step_end", 3)]


def test_evaluating_and_saving_are_neither_waiting_nor_stepping(monkeypatch):
    assert play(monkeypatch, [*STEP, ("log", 7), ("evaluate", 20), ("save", 30), *STEP]) == (2, 6, 200)


def test_a_switch_of_chunks_is_no_wait_for_data(monkeypatch):
    assert play(monkeypatch, [*STEP, *STEP], switch=5) == (2, 16, 200)


def test_a_resumed_run_counts_only_its_own_work(monkeypatch):
    assert play(monkeypatch, [("step_begin", 60), ("step_end", 3), *STEP], first_step=9) == (1, 6, 200)


def test_peak_memory_remembers_what_was_freed():
    block = torch.ones(2**27, dtype=torch.uint8)
    held = psutil.Process().memory_info().rss
    del block
    assert peak_memory_bytes(torch.device("cpu")) > held - 2**24

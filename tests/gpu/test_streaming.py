"""Streamed weights on CUDA: pinned buffers, side streams and events. On a CPU, threads and futures take their place."""

import time
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig

from chunk_trl import ChunkSFTConfig
from chunk_trl.chunking.streaming import stream
from chunk_trl.chunking.streaming.lanes import Lane
from chunk_trl.chunking.streaming.tensor import Streamed
from chunk_trl.chunking.streaming.units import find_units
from tests.chunk_runs import AfterStep, assert_same_bits, make_rows
from tests.gpu.test_cuda import AT_FULL_SIZE, ON_GPU, SIZES, on_host, train
from tests.tiny import tiny_model

LARGE = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
SHAPE = LARGE if AT_FULL_SIZE else dict(num_hidden_layers=5)
RUN = dict(chunk_num=3, chunk_update_interval=1, max_steps=3, chunk_assist_rank="full", learning_rate=1e-3)
FIXED = dict(rows=make_rows(16), bf16=ON_GPU, full_determinism=ON_GPU, activation_checkpointing=True)


@pytest.fixture(autouse=True)
def files_stream_as_to_a_card(monkeypatch):
    monkeypatch.setattr(stream, "computes_in_place", lambda device: False)


def build(family="llama"):
    return tiny_model(family, **SIZES | SHAPE).bfloat16()


def trained(folder, place, model=None, **settings):
    trainer = train(model or build(), folder, chunk_weights=place, **RUN | FIXED | settings)
    assert trainer.chunk_weights == place
    return trainer.model


def hold_up(on=None):
    """A CUDA stream, the current one by default; without a card, this thread."""
    if not ON_GPU:
        return time.sleep(0.004)
    with torch.cuda.stream(on):
        torch.cuda._sleep(10**7)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(gradient_accumulation_steps=2)),
        ("llama_tied", dict(chunk_assist_rank=4, max_steps=9)),
        ("mixtral", dict(activation_checkpointing_kwargs={"offload": ON_GPU})),
    ],
)
def test_streaming_changes_no_bit(tmp_path, family, settings):
    plain = {name: value for name, value in settings.items() if name != "activation_checkpointing_kwargs"}
    wanted = on_host(trained(tmp_path, "device", build(family), **plain))
    for place in ("cpu", "disk"):
        assert_same_bits(on_host(trained(tmp_path, place, build(family), **settings)), wanted)


def test_an_adapter_trains_alike_on_a_streamed_base(tmp_path):
    def adapted(place):
        parts = {"peft_config": LoraConfig(r=4, task_type="CAUSAL_LM")}
        return on_host(trained(tmp_path, place, parts=parts, chunk_num=1))

    assert_same_bits(adapted("cpu"), adapted("device"))


@pytest.mark.parametrize("late", ["fetches", "returns", "computation"])
def test_neither_side_overtakes_the_other_when_that_is_late(tmp_path, monkeypatch, late):
    wanted, model, run = on_host(trained(tmp_path, "device")), build(), Lane._run
    lanes = []  # the first to copy is the one that fetches

    def slowly(lane, *work):
        lanes.append(lane)
        if late == ("fetches" if lane is lanes[0] else "returns"):
            hold_up(lane._stream)
        return run(lane, *work)

    monkeypatch.setattr(Lane, "_run", slowly)
    for layer in model.model.layers if late == "computation" else ():
        layer.mlp.register_forward_pre_hook(lambda *_: hold_up())
    assert_same_bits(on_host(trained(tmp_path, "cpu", model)), wanted)
    assert late != "fetches" or stream.stream_of(model).waits.seconds > 0.01


def test_the_device_holds_three_layers_and_the_rest_is_pinned(tmp_path):
    model = build()
    sizes = [unit.size for unit in find_units(model) if not unit.table]
    traffic = stream.stream_of(trained(tmp_path, "cpu", model)).traffic
    assert 2 * max(sizes) <= traffic.most_bytes <= 3 * max(sizes)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    assert all(weight.is_cuda == weight.on_host().is_pinned() == ON_GPU for weight in matrices)


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")
def test_the_card_has_what_streams_to_spare(tmp_path):
    def peak(place):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        models.append(trained(tmp_path, place, chunk_num=64))  # kept, so that nothing is freed during the next run
        return torch.cuda.max_memory_allocated() - before

    models, layer = [], max(unit.size for unit in find_units(build()))
    peak("device")  # cuBLAS takes its workspaces
    assert peak("cpu") < peak("device") - (SHAPE["num_hidden_layers"] - 4) * layer


def test_layers_below_the_chunk_are_read_once_and_never_written(tmp_path):
    model = build()
    _, *layers, head = (unit.size for unit in find_units(model))
    steps = AfterStep(lambda _: replace(stream.stream_of(model).traffic))
    in_the_head = dict(chunk_num=512, chunk_order="descending", parts={"callbacks": [steps]})
    trained(tmp_path, "cpu", model, **in_the_head)
    first, second, _ = steps.seen
    assert 0 < second.written_bytes - first.written_bytes <= 2 * head
    assert sum(layers) <= second.fetched_bytes - first.fetched_bytes <= sum(layers) + 4 * head


def test_the_top_layers_stay_on_the_device_as_far_as_the_plan_has_room(tmp_path, monkeypatch):
    wanted, model = on_host(trained(tmp_path, "device")), build()
    monkeypatch.setattr(ChunkSFTConfig, "kept_weight_bytes", sum(unit.size for unit in find_units(model)[-3:]))
    assert_same_bits(on_host(trained(tmp_path, "cpu", model)), wanted)
    streams = [isinstance(layer.mlp.up_proj.weight, Streamed) for layer in model.model.layers]
    assert all(streams[:-2]) and not any(streams[-2:])

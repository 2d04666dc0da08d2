"""Where `auto` puts the weights, from flags to the plan."""

import pytest
from transformers import LlamaConfig, Qwen3Config

from chunk_trl import plan_run
from chunk_trl.errors import InputError
from chunk_trl.planner import plan
from chunk_trl.planner.job import GIB
from tests.planner.test_choice import LLAMA_3_8B

# 1.9 GiB in bf16
MODEL = LlamaConfig(vocab_size=1024, hidden_size=2048, intermediate_size=8192, num_hidden_layers=15, dtype="bfloat16")
ONE_ROW = dict(max_length=128, max_steps=200, per_device_train_batch_size=1)


@pytest.fixture(autouse=True)
def no_comparison(monkeypatch):
    monkeypatch.setattr(plan, "alternatives", lambda *_: [])


def qwen3(inner, layers):
    heads = dict(num_attention_heads=layers, num_key_value_heads=8, head_dim=128)
    return Qwen3Config(vocab_size=151936, hidden_size=5120, intermediate_size=inner, num_hidden_layers=layers, **heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "card", "host", "place"),
    [
        (LLAMA_3_8B, 8, 32, "cpu"),
        (qwen3(17408, 40), 24, 48, "cpu"),
        (qwen3(25600, 64), 24, 96, "cpu"),
        (LLAMA_3_8B, 24, 32, "device"),
    ],
)
def test_default_flags_fit_8b_14b_and_32b_on_small_cards(config, card, host, place):
    found = plan_run(config, gpu_memory=card * GIB, host_memory=host * GIB, max_length=2048, max_steps=1000)
    assert (
        (found.fits, found.chunk_weights) == (True, place)
        and found.chunk_num == 256
        and found.chunk_batch_tokens >= 2048
    )


@pytest.mark.slow
def test_auto_streams_only_what_does_not_fit_and_a_named_place_streams_all():
    roomy, tight = (plan_run(MODEL, gpu_memory=f"{size}GiB", **ONE_ROW) for size in (4.5, 3.8))
    assert (roomy.chunk_weights, roomy.streamed_bytes) == ("device", 0)
    every = plan_run(MODEL, gpu_memory="3.8GiB", chunk_weights="cpu", **ONE_ROW)
    assert (tight.fits, tight.chunk_weights) == (True, "cpu") and 0 < tight.streamed_bytes < every.streamed_bytes
    assert 0 <= 1.8 * GIB - tight.device_peak_bytes < 2**27  # less than a layer is left
    assert every.device_parts["weights"] < roomy.device_parts["weights"] / 4 < every.streamed_bytes
    assert every.step_seconds_estimate > every.streamed_bytes / 24e9 > roomy.step_seconds_estimate / 2
    assert "of a step waits for them" in str(every) and every.disk_written_bytes == 0


def test_a_host_without_room_leaves_them_on_disk_and_the_plan_says_what_is_written():
    found = plan_run(MODEL, gpu_memory="3GiB", host_memory="4.5GiB", **ONE_ROW)
    assert (found.fits, found.chunk_weights) == (True, "disk") and "wears an SSD" in str(found)
    assert found.disk_written_bytes == pytest.approx(200 * found.streamed_bytes * 2 / 3, rel=0.2)


@pytest.mark.slow
def test_a_step_is_cut_into_as_few_batches_as_fit():
    found = plan_run(MODEL, gpu_memory="3.5GiB", max_length=1024, max_steps=200, chunk_assist_rank=16)
    assert found.fits and 1 < found.per_device_train_batch_size == 8 // found.gradient_accumulation_steps < 8


@pytest.mark.slow
def test_activations_are_offloaded_when_they_are_what_does_not_fit():
    long, short = (plan_run(MODEL, gpu_memory="3.5GiB", **ONE_ROW | {"max_length": n}) for n in (6144, 128))
    assert long.fits and "offloaded" in str(long) and "offloaded" not in str(short)


def test_several_cards_never_stream():
    assert plan_run(MODEL, gpu_memory="3GiB", num_gpus=2, **ONE_ROW | {"max_length": 16}).chunk_weights == "device"
    with pytest.raises(InputError, match="chunk_weights=cpu does not work under DDP"):
        plan_run(MODEL, gpu_memory="3GiB", num_gpus=2, chunk_weights="cpu", **ONE_ROW)

"""The full-rank assist and pinned memory on CUDA. All but what only a card has also runs on the CPU."""

import psutil
import pytest
import torch

from chunk_trl.chunking import rounding
from chunk_trl.chunking.assist.whitening import Whiteners
from chunk_trl.chunking.offload import pinned
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.offload.transfers import Transfers
from chunk_trl.trainers.replay.sampling import Author
from tests.chunk_runs import make_rows
from tests.gpu.test_cuda import ON_GPU, SIZES, logged, on_host, train
from tests.tiny import tiny_model

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
FULL = dict(chunk_num=4, chunk_assist_rank="full", max_steps=12, adam_epsilon=1e-4, learning_rate=1e-3)
needs_card = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")


@pytest.mark.parametrize("family", ["llama_tied", "mixtral"])
def test_the_gpu_follows_the_cpu(tmp_path, family):
    settings = FULL | dict(max_steps=3)  # by the fifth step, another kernel's rounding has grown a hundredfold
    cpu, gpu = (train(tiny_model(family, **SIZES), tmp_path, gpu=gpu, **settings) for gpu in (False, True))
    assert logged(gpu, "loss") == pytest.approx(logged(cpu, "loss"), abs=1e-4)
    torch.testing.assert_close(on_host(gpu.model), on_host(cpu.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "flag"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_half_precision_learns_as_fp32_does(tmp_path, dtype, flag):
    settings = FULL | dict(rows=make_rows(2), max_steps=24)
    full = logged(train(tiny_model(**SIZES), tmp_path, **settings), "loss")
    half = logged(train(tiny_model(**SIZES).to(dtype), tmp_path, **settings, **{flag: ON_GPU}), "loss")
    assert half[0] - half[-1] == pytest.approx(full[0] - full[-1], rel=0.1)


@pytest.mark.parametrize(("dtype", "flag"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_replay_holds_the_model_in_half_precision(tmp_path, dtype, flag):
    sizes = SIZES | dict(num_hidden_layers=1, initializer_range=0.1)
    settings = FULL | dict(rows=make_rows(8), per_device_train_batch_size=8, learning_rate=3e-3) | {flag: ON_GPU}
    held, free = (train(tiny_model(**sizes).to(dtype), tmp_path, replay_share=s, **settings) for s in (0.5, 0))
    assert logged(held, "loss")[-1] < logged(held, "loss")[0] - 0.5
    assert Author(held).divergence(held._samples, most=3) < 0.8 * Author(free).divergence(held._samples, most=3)


@needs_card
@pytest.mark.parametrize("shape", [(300, 700), (77, 1), (1, 513)])
@pytest.mark.parametrize("turned", [False, True])
def test_the_kernel_rounds_as_the_plain_operations_do(shape, turned):
    from chunk_trl.chunking import kernels

    weights, update = torch.randn(2, *shape, device=DEVICE).bfloat16()
    weights, update = (weights.T, update.T) if turned else (weights, update)
    scales = torch.full((len(weights), 1), 2.0**-9, device=DEVICE)
    update[0, 0] = torch.nan
    noise = torch.randint(2**16, (sum(shape),), device=DEVICE, dtype=torch.int32)
    wanted = weights.clone()
    rounding.add_rounded(wanted, update, scales, 0.5, noise)
    kernels.add_rounded(weights, update, scales, 0.5, noise)
    assert torch.equal(weights, wanted)


@needs_card
def test_the_step_never_waits_for_the_device():
    weights, gradient = torch.randn(2, 128, 256, device=DEVICE).bfloat16()
    whiteners, generator = Whiteners([(128, 256)], DEVICE, 0), torch.Generator(DEVICE)

    def step(gradient):
        scales, _ = whiteners.each[0].whiten(gradient, whiteners.probes(256, 0), 1, 1.0)
        rounding.add_update(weights, gradient, scales * 0.1, 1.0, generator)
        whiteners.orthonormalize()

    step(gradient.clone())  # compiles the kernel
    before = weights.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(gradient)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (weights - before).float().square().mean().sqrt().item() == pytest.approx(0.1, rel=0.15)


@needs_card
def test_pinned_memory_takes_its_own_size_and_not_a_power_of_two():
    values, transfers = (
        torch.ones(2**28 + 2**20, dtype=torch.uint8, device=DEVICE),
        Transfers(DEVICE, OffloadSettings()),
    )
    before = psutil.Process().memory_info().rss
    host = transfers.to_host(values)
    transfers.arrival()()
    assert host.is_pinned() and host[-1] == 1
    assert psutil.Process().memory_info().rss - before < 1.2 * values.nbytes


def test_a_dropped_buffer_is_lent_again_once_its_copies_have_arrived(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(pinned, "pinned_bytes", lambda size: torch.empty(size, dtype=torch.uint8))
    waits, like = [], torch.empty(2**19 + 3)
    pool = pinned.PinnedPool(lambda: lambda: waits.append(1))
    first, second = pool.empty_like(like), pool.empty_like(like)
    address = first.data_ptr()
    assert second.data_ptr() != address and second.untyped_storage().nbytes() == like.nbytes and not waits
    del first
    assert pool.empty_like(like).data_ptr() == address and waits

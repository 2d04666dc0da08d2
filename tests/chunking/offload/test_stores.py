import errno
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file

from chunk_trl.chunking.offload import stores
from chunk_trl.chunking.offload.settings import OffloadSettings
from chunk_trl.chunking.offload.transfers import Transfers
from chunk_trl.errors import InputError
from tests.chunk_runs import AfterStep, assert_same_bits, make_trainer, weights_of
from tests.tiny import tiny_model

RUN = dict(chunk_num=4, chunk_update_interval=1, max_steps=14, chunk_assist_rank=2)


def trained(folder, dtype=torch.bfloat16, callbacks=(), resume=None, **settings):
    model = tiny_model("llama_tied").to(dtype)
    make_trainer(model, folder, parts={"callbacks": list(callbacks)}, **RUN | settings).train(resume)
    return weights_of(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_disk_and_cpu_give_the_same_bits_with_or_without_prefetch_and_leave_no_files(tmp_path, monkeypatch, dtype):
    in_ram = trained(tmp_path, dtype, chunk_state="cpu")
    assert_same_bits(trained(tmp_path, dtype, chunk_state="disk"), in_ram)
    monkeypatch.setenv("CHUNKFT_ASYNC_OFFLOAD", "0")
    assert_same_bits(trained(tmp_path, dtype, chunk_state="disk", enable_chunk_prefetch=False), in_ram)
    assert not list(tmp_path.iterdir())


def test_a_kept_chunk_comes_back_with_its_fp32_masters_to_the_bit(tmp_path):
    masters = AfterStep(lambda model: model.chunk_slots.masters["decayed"].clone())
    model = tiny_model().bfloat16()
    settings = dict(RUN, chunk_assist_rank=0, chunk_order="ascending", chunk_state="disk", max_steps=5)
    trainer = make_trainer(model, tmp_path, parts={"callbacks": [masters]}, **settings)
    # The second visit to the first chunk has a rate of 0.
    trainer.create_scheduler = lambda num_training_steps: setattr(
        trainer, "lr_scheduler", torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: float(step < 4))
    )
    trainer.train()
    assert torch.equal(masters.seen[4], masters.seen[0])
    assert not torch.equal(masters.seen[0], masters.seen[0].bfloat16().float())


def test_disk_holds_at_most_two_chunks_in_ram_and_reads_ahead_in_its_own_thread(tmp_path, monkeypatch):
    alive, most, readers = weakref.WeakValueDictionary(), [], set()

    def counted(copy):
        def count(self, tensor):
            made = copy(self, tensor)
            alive[id(made)] = made
            most.append(sum(each.numel() for each in list(alive.values())))
            if copy.__name__ == "stage":
                readers.add(threading.current_thread().name)
            return made

        return count

    for name in ("to_host", "stage"):
        monkeypatch.setattr(Transfers, name, counted(getattr(Transfers, name)))
    trained(tmp_path, chunk_state="disk", chunk_num=8, max_steps=24)
    one_chunk = 3 * tiny_model("llama_tied").num_parameters() / 8  # two moments and the remainder
    assert one_chunk < max(most) < 2.2 * one_chunk
    assert all(name.startswith("chunk-store") for name in readers)


def test_going_on_from_a_checkpoint_never_changes_its_files(tmp_path):
    unbroken = trained(tmp_path, chunk_state="disk", save_strategy="steps", save_steps=6)
    files = list((tmp_path / "checkpoint-6" / "chunk_state").glob("resting-*"))
    before = [load_file(file)["decayed.exp_avg"].clone() for file in files]
    for _ in range(2):
        assert_same_bits(trained(tmp_path, chunk_state="disk", resume=str(tmp_path / "checkpoint-6")), unbroken)
    assert len(files) == 3
    assert all(torch.equal(load_file(file)["decayed.exp_avg"], was) for file, was in zip(files, before, strict=True))


def test_a_failed_background_write_stops_the_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stores, "save_file", full)
    with pytest.raises(OSError, match="No space left"):
        trained(tmp_path, chunk_state="disk")


def test_chunkfts_variables_are_read(tmp_path, monkeypatch, capsys):
    assert not OffloadSettings.read(prefetch=False).enable_prefetch
    for name, value in dict(ENABLE_PREFETCH="False", PIN_MEMORY="0", CUDA_SYNC="1", DEBUG_GPU_USAGE="on").items():
        monkeypatch.setenv(f"CHUNKFT_{name}", value)
    assert OffloadSettings.read() == OffloadSettings(
        enable_prefetch=False, pin_memory=False, cuda_sync=True, debug_gpu_usage=True
    )
    monkeypatch.setenv("CHUNKFT_ENABLE_MONKEY_PATCHES", "1")
    with pytest.warns(UserWarning, match="no monkey patches"):
        trained(tmp_path, max_steps=4)
    assert capsys.readouterr().err.count("is active: no GPU in use") == 4
    monkeypatch.setenv("CHUNKFT_EMPTY_CACHE", "maybe")
    with pytest.raises(InputError, match="CHUNKFT_EMPTY_CACHE is 'maybe'"):
        OffloadSettings.read()

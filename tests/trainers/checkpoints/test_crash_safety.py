import gc
import json
import os
import random
import resource
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.memory.plan import live_tensor_bytes
from benchmarks.resuming.crashes import SETTINGS, Job
from chunk_trl import ChunkSFTTrainer
from chunk_trl.errors import InputError, RunError
from tests.chunk_runs import assert_same_bits, make_rows, make_trainer, weights_of
from tests.tiny import tiny_model

RUN = dict(chunk_num=2, chunk_update_interval=2, chunk_state="cpu", max_steps=6)
SAVING = dict(save_strategy="steps", save_steps=2)
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")


class AtStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("kills"))


@forks
@pytest.mark.parametrize("kind", list(SETTINGS)[:4])
def test_kills_at_seeded_moments_resume_to_the_same_bits(job, kind):
    """A moment is the nth change to the output folder, so it is the same on every machine."""
    flags, draw = f"{SETTINGS[kind]} --max_steps 6", random.Random(kind)

    def kill_at(left):
        def count(event, details):
            nonlocal left
            changes = event in ("open", "os.rename", "os.mkdir", "os.link", "os.remove", "shutil.rmtree")
            if changes and "killed" in str(details[0]) and (left := left - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        return lambda: sys.addaudithook(count)

    (process := job.start(f"killed {kind}", flags, kill_at(draw.randint(120, 240)))).join()
    assert process.exitcode == -signal.SIGKILL and job.flaws(f"killed {kind}") == []
    assert job.finish(f"killed {kind}", flags) == job.finish(kind, flags)
    assert "resuming after step" in job.log(f"killed {kind}")
    assert names(job.folder / f"killed {kind}") == ["checkpoint-5", "checkpoint-6"]


@forks
def test_sigterm_to_one_of_two_processes_makes_both_save_and_exit_143(job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])

    def become(rank):
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
        if rank == "1":
            step = ChunkSFTTrainer.training_step
            ChunkSFTTrainer.training_step = lambda *args: (os.kill(os.getpid(), signal.SIGTERM), step(*args))[1]

    processes = [job.start("term", "--save_strategy no", partial(become, rank)) for rank in "01"]
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [143, 143], job.log("term")
    assert names(job.folder / "term") == ["checkpoint-1"] and job.flaws("term") == []
    assert "rng_state_1.pth" in (job.folder / "term/checkpoint-1/checkpoint.json").read_text()
    assert "--resume_from_checkpoint auto" in job.log("term") and "Traceback" not in job.log("term")


@forks
def test_a_write_that_the_system_refuses_is_one_message_and_the_older_checkpoint_stays(job):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))

    job.finish("full", "--max_steps 2 --save_total_limit 1")
    (job.folder / "full.log").unlink()
    (process := job.start("full", "--max_steps 4 --save_total_limit 1", limit)).join()
    assert process.exitcode == 1 and "checkpoint-2, which is intact" in job.log("full")
    assert names(job.folder / "full") == ["checkpoint-2"] and job.flaws("full") == []


@pytest.mark.parametrize("number, ending", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_step_in_hand_and_the_resume_is_exact(tmp_path, number, ending):
    def run(resume=None, callbacks=None):
        model = tiny_model(attention_dropout=0.1)
        make_trainer(model, tmp_path, parts={"callbacks": callbacks}, gradient_accumulation_steps=2, **RUN).train(
            resume
        )
        return weights_of(model)

    handler = signal.getsignal(number)
    with pytest.raises(ending):
        run(callbacks=[AtStep(3, lambda: signal.raise_signal(number))])
    assert names(tmp_path) == ["checkpoint-3"] and signal.getsignal(number) is handler
    assert_same_bits(run(resume=True), run())


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    twice = AtStep(3, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        make_trainer(tiny_model(), tmp_path, parts={"callbacks": [twice]}, **RUN, **SAVING).train()
    assert names(tmp_path) == ["checkpoint-2"]


def test_a_full_disk_under_torch_save_leaves_no_part_of_a_checkpoint(tmp_path, monkeypatch):
    save = torch.save
    fill = AtStep(3, lambda: monkeypatch.setattr(torch, "save", lambda value, _: save(value, "/dev/full")))
    trainer = make_trainer(tiny_model(), tmp_path, parts={"callbacks": [fill]}, save_total_limit=1, **RUN, **SAVING)
    with pytest.raises(RunError, match=r"the disk is full.*checkpoint-2, which is intact"):
        trainer.train()
    assert names(tmp_path) == ["checkpoint-2"]


def test_rotation_spares_the_best_checkpoint_under_its_own_name(tmp_path):
    parts = {"eval_dataset": Dataset.from_list(make_rows(2))}
    best = dict(eval_strategy="steps", eval_steps=2, metric_for_best_model="step", greater_is_better=False)
    trainer = make_trainer(tiny_model(), tmp_path, parts=parts, save_total_limit=2, **RUN, **SAVING, **best)
    trainer.evaluate = lambda **_: {"eval_step": trainer.state.global_step}
    trainer.train()
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-6"]
    for name in names(tmp_path):
        state = json.loads((tmp_path / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")


class _LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_resume_refuses_damage_code_and_other_models_and_changes_nothing(tmp_path):
    make_trainer(tiny_model(), tmp_path, **RUN, **SAVING).train()
    checkpoint, trainer = tmp_path / "checkpoint-4", make_trainer(tiny_model(), tmp_path, **RUN)

    def refused(message, trainer=trainer):
        with pytest.raises(InputError, match=message):
            trainer.train(str(checkpoint))

    before = weights_of(trainer.model)
    for file in filter(Path.is_file, checkpoint.rglob("*")):
        if file.name != "training_args.bin":
            whole = file.read_bytes()
            file.write_bytes(whole[: len(whole) // 2])
            refused(f"{file.name} is cut short")
            file.write_bytes(whole)
    assert_same_bits(weights_of(trainer.model), before)
    refused(r"is \[259, 16\] there and \[259, 32\] here", make_trainer(tiny_model(hidden_size=32), tmp_path, **RUN))
    refused("it has no model.layers.3", make_trainer(tiny_model(num_hidden_layers=4), tmp_path, **RUN))
    (checkpoint / "checkpoint.json").write_text('{"format_version": 2}')
    refused("has format 2")

    (checkpoint / "checkpoint.json").unlink()
    torch.save(_LeavesAMark(tmp_path / "mark"), checkpoint / "optimizer.pt")
    refused("more than tensors and numbers")
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


@pytest.mark.parametrize("state", ["reset", "cpu", "disk"])
def test_memory_is_flat_over_ten_cycles(tmp_path, state):
    seen = []
    probes = [AtStep(step, lambda: seen.append((gc.collect(), live_tensor_bytes())[1])) for step in (7, 19, 31)]
    run = dict(chunk_num=3, chunk_update_interval=1, chunk_order="ascending", chunk_assist_rank=2, max_steps=31)
    model = tiny_model(num_hidden_layers=1)
    trainer = make_trainer(
        model, tmp_path, rows=make_rows(1) * 8, parts={"callbacks": probes}, chunk_state=state, **run
    )
    gc.freeze()  # so that the count sees only what training makes
    try:
        trainer.train()
    finally:
        gc.unfreeze()
    in_transit = 2 * 8 * model.num_parameters() // 3 + 1000 if state == "disk" else 0
    assert len(seen) == 3 and seen[0] > 0 and max(seen) - min(seen) <= in_transit

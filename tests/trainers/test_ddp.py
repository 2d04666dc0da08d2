"""Run as a script, this file is the worker that torchrun starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.chunk_runs import AfterStep, assert_same_bits, make_trainer, weights_of
from tests.tiny import tiny_model

RUN = dict(chunk_num=5, max_steps=10, chunk_assist_rank=2, gradient_accumulation_steps=2, max_grad_norm=0.1)
RUN |= dict(learning_rate=1e-3, adam_epsilon=1e-4, activation_checkpointing=True, chunk_update_interval=2)


def test_two_processes_match_one_and_resume_bit_exactly(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *launch, __file__, tmp_path], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert first["wrapper"] == "DistributedDataParallel"
    assert_same_bits(first["unbroken"], second["unbroken"])
    assert_same_bits(first["unbroken"], first["resumed"])
    alone = tiny_model("llama_tied")
    make_trainer(alone, tmp_path / "alone", per_device_train_batch_size=4, **RUN).train()
    torch.testing.assert_close(first["unbroken"], weights_of(alone), atol=2e-5, rtol=0)


def work(folder):
    results = {}
    for name, checkpoint in (("unbroken", None), ("resumed", f"{folder}/checkpoint-7")):
        model, parts = tiny_model("llama_tied"), {"callbacks": [AfterStep()]}
        trainer = make_trainer(model, folder, parts=parts, save_strategy="steps", save_steps=7, **RUN)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        results |= {name: weights_of(model), "wrapper": type(trainer.model_wrapped).__name__}
    torch.save(results, f"{folder}/rank{trainer.args.process_index}.pt")


if __name__ == "__main__":
    work(sys.argv[1])

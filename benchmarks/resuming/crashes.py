"""Kills `chunk-trl sft` at random moments, resumes it, and compares its weights with an unbroken run's. Linux only.

    python -m benchmarks.resuming.crashes [KILLS]    # 20 by default; exits 1 if any result differs

The model is tiny and saves at every step, so that many kills land inside a save.
"""

import gc
import io
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from chunk_trl import cli
from chunk_trl.trainers.checkpoints.files import STAGING, find_flaw, list_checkpoints

SETTINGS = {
    "reset, bf16": "--chunk_state reset --dtype bfloat16",
    "cpu, fp32, low-rank assist": "--chunk_state cpu --chunk_assist_rank 2",
    "disk, bf16": "--chunk_state disk --dtype bfloat16",
    "disk, bf16, low-rank assist": "--chunk_state disk --dtype bfloat16 --chunk_assist_rank 2",
    "disk, fp32, no assist": "--chunk_state disk --chunk_assist_rank 0",
}
_RUN = (
    "--use_cpu --max_steps 10 --per_device_train_batch_size 2 --learning_rate 1e-2 --chunk_num 2 "
    "--chunk_assist_rank full --chunk_update_interval 2 --save_steps 1 --save_total_limit 2 "
    "--resume_from_checkpoint auto"
)


class Job:
    """A model with dropout, so that a resume must restore the random numbers too, and data for several epochs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "3"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder / "model")
        sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2, vocab_size=32)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**sizes, attention_dropout=0.1)).save_pretrained(folder / "model")
        draw = random.Random(0)
        rows = [{"text": " ".join(draw.choices("3456789", k=draw.randint(5, 12)))} for _ in range(8)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

        # A run here first, so that no fork spends its time on imports.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            self._run("first", "--max_steps 2")

    def _run(self, name: str, flags: str) -> int:
        paths = {"model_name_or_path": "model", "dataset_name": "rows.jsonl", "output_dir": name}
        argv = [f"--{flag}={self.folder / path}" for flag, path in paths.items()]
        return cli.main(["sft", *argv, *_RUN.split(), *flags.split()])

    def start(self, name: str, flags: str, before: Callable[[], object] = lambda: None) -> multiprocessing.Process:
        """Fork a run into the output folder `name`. What it prints goes to `name`.log."""

        def run() -> None:
            sys.stdout = sys.stderr = log = (self.folder / f"{name}.log").open("a", buffering=1)
            os.dup2(log.fileno(), 2)
            torch.set_num_threads(1)
            gc.freeze()  # or each collection copies the parent's pages
            before()
            sys.exit(self._run(name, flags))

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        return process

    def finish(self, name: str, flags: str) -> bytes:
        """Run to the end, and return the weights' file."""
        (process := self.start(name, flags)).join()
        if process.exitcode:
            raise RuntimeError(self.log(name))
        return (self.folder / name / "model.safetensors").read_bytes()

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def flaws(self, name: str) -> list[str]:
        return [flaw for checkpoint in list_checkpoints(self.folder / name) if (flaw := find_flaw(checkpoint))]


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def kill_after(process: multiprocessing.Process, cpu_seconds: float, has_begun: Callable[[], bool]) -> float:
    """Kill once the run has trained for this long, and return for how long it had. CPU time ignores other load."""
    watched, begun, used = psutil.Process(process.pid), None, 0.0
    while used < cpu_seconds and process.is_alive():
        if begun is not None:
            used = _cpu_seconds(watched) - begun
        elif has_begun():
            begun = _cpu_seconds(watched)
        time.sleep(0.005)
    process.kill()
    process.join()
    return used


def main(kills: int) -> int:
    draw, failures, done = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as name:
        job, lengths, unbroken = Job(folder := Path(name)), {}, {}
        for kind, flags in SETTINGS.items():
            lengths[kind] = kill_after(job.start(kind, flags), float("inf"), (folder / kind / ".run.json").exists)
            unbroken[kind] = (folder / kind / "model.safetensors").read_bytes()
        print("| Kill | Store | Newest checkpoint | During | Same bits |\n|---|---|---|---|---|")
        for attempt in range(10 * kills):
            kind, out = list(SETTINGS)[done % len(SETTINGS)], folder / f"kill-{attempt}"
            process = job.start(out.name, SETTINGS[kind])
            kill_after(process, draw.uniform(0, lengths[kind]), (out / ".run.json").exists)
            if process.exitcode == 0:  # it ended first
                continue
            signs = {STAGING: "a checkpoint", ".saving": "the final save"}
            during = next((text for sign, text in signs.items() if (out / sign).exists()), "other work")
            newest = next((path.name for path in list_checkpoints(out)), "none")
            same = not job.flaws(out.name) and job.finish(out.name, SETTINGS[kind]) == unbroken[kind]
            failures, done = failures + (not same), done + 1
            print(f"| {done} | {kind} | {newest} | {during} | {'yes' if same else 'NO'} |", flush=True)
            if done == kills:
                break
    return 1 if failures or done < kills else 0


if __name__ == "__main__":
    raise SystemExit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 20))

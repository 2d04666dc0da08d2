"""A step on streamed weights beside the same step on resident ones. Needs no download.

    python -m benchmarks.speed.streaming [WORD...]    # on one thread of a CPU, from disk; exits 1 above 1.15 times

Every layer streams, under the full assist. Both runs take the same chunks and rows, and the first step is not counted.
A step's time is the wall's, less what the thread waited for a core: waits for the disk count, other programs do not.
gpu.py uses `compare` for its `streamed` row.
"""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PrinterCallback, TrainerCallback

from benchmarks.memory.plan import Case, random_model, random_rows, shape, tokenizer
from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.launch.device import limit_fragmentation
from chunk_trl.launch.flags import parse_flags
from chunk_trl.launch.sizing import follow_plan, settle
from chunk_trl.planner.host import CUDA_CONTEXT
from chunk_trl.reporting.meter import peak_memory_bytes

MOST_TIMES_RESIDENT = 1.15
_FROM_DISK = "--chunk_weights disk --chunk_num 4 --chunk_assist_rank full --chunk_order descending --use_cpu"
CASES = {
    "Llama 200M, bf16": Case(shape("llama", 1536, 4096, 7, 12, 12, vocab_size=2048), 1, 1024, "--dtype bfloat16"),
    "Llama 110M, fp32": Case(shape("llama", 768, 2048, 14, 12, 12, vocab_size=8192), 1, 1024, "--dtype float32"),
}


@dataclass(frozen=True)
class Steps:
    seconds: float  # of an average step
    cpu_seconds: float
    waiting: float | None  # the share of it that went to waiting for weights
    peak_bytes: int
    planned_bytes: int
    chunk_num: int
    plan: str


class _Stopwatch(TrainerCallback):
    def __init__(self, steps: int) -> None:
        self.steps, self.marks = steps, []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        queued = 0.0
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        else:
            queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        self.marks.append((time.perf_counter() - queued, time.process_time()))
        control.should_training_stop = len(self.marks) > self.steps


def time_steps(case: Case, steps: int, card_bytes: int | None) -> Steps:
    """The first steps of a long run, as the planner sets it up."""
    config = AutoConfig.for_model(**case.config, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        fixed = (
            f"--model_name_or_path {folder} --output_dir {folder} --learning_rate 1e-5 --disable_tqdm --max_steps 512 "
            f"--per_device_train_batch_size {case.rows} --max_length {case.length} --save_strategy no "
            f"--chunk_update_interval 1 {f'--gpu_memory {card_bytes}' if card_bytes else ''}"
        )
        flags = parse_flags(ChunkSFTConfig, f"{fixed} --replay_share 0 {case.flags}".split())
        args, rows = flags.training, random_rows(case, case.rows * (steps + 2), config.vocab_size)
        choice, plan = settle(flags, rows, None, None, config)
        follow_plan(flags, choice)
        if card_bytes:
            torch.cuda.empty_cache()  # the plan has timed the card
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction((card_bytes - CUDA_CONTEXT) / torch.cuda.mem_get_info()[1])
        watch = _Stopwatch(steps)
        parts = {"train_dataset": rows, "processing_class": tokenizer(), "callbacks": [watch]}
        trainer = ChunkSFTTrainer(random_model(config, flags), args=args, **parts)
        trainer.remove_callback(PrinterCallback)
        limit_fragmentation(trainer.model, args.device)  # as a recipe does
        trainer.train()
    times = ((last - first) / steps for first, last in zip(watch.marks[0], watch.marks[-1], strict=True))
    peaks = peak_memory_bytes(args.device), choice.device_bytes
    return Steps(*times, trainer.weight_wait_share, *peaks, choice.chunk_num, plan.table())


def compare(case: Case, steps: int, card_bytes: int | None = None) -> tuple[Steps, Steps]:
    """Streamed, on a card held to `card_bytes`; and resident, in as many chunks. Each has a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        streamed = pool.submit(time_steps, case, steps, card_bytes).result()
        checkpointing = "checkpointing on" in streamed.plan
        same = f"--chunk_weights device --chunk_num {streamed.chunk_num} --activation_checkpointing {checkpointing}"
        return streamed, pool.submit(time_steps, replace(case, flags=f"{case.flags} {same}"), steps, None).result()


def main(words: list[str]) -> int:
    print("| Model | Seconds a step, resident | Streamed | Ratio | Of CPU time | Peak GiB, resident | Streamed |")
    print("|---" * 7 + "|")
    ratios = []
    for name, case in CASES.items():
        if all(word in name for word in words):
            streamed, resident = compare(replace(case, flags=f"{case.flags} {_FROM_DISK}"), steps=3)
            ratios.append(streamed.seconds / resident.seconds)
            cells = [resident.seconds, streamed.seconds, ratios[-1], streamed.cpu_seconds / resident.cpu_seconds]
            cells += [resident.peak_bytes / 2**30, streamed.peak_bytes / 2**30]
            print("|", " | ".join([name, *(f"{cell:.2f}" for cell in cells)]), "|", flush=True)
    return int(max(ratios) > MOST_TIMES_RESIDENT)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

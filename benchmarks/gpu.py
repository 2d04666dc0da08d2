"""Llama-3-8B's shape at 2,048 tokens on one GPU capped at 22 GiB: chunks and CURLoRA beside LoRA and BAdam.

    make bench-gpu                       # exits 1 if a target is missed, and 0 with a reason where there is no GPU
    python benchmarks/gpu.py --rehearse  # a small shape on any device, to try this script; its figures mean nothing

The weights and tokens are random. Each method runs in a process of its own, with activation checkpointing on.
Chunks take the planner's count and make one whole cycle, as BAdam does; the first step of the others is left out.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from jobs import JOBS
from trial import Trial

# Name -> the method, and the flags that ask the planner about it.
METHODS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "lora": ("lora", {"peft_type": "lora", "lora_r": 16, "lora_target_modules": "all-linear"}),
    "chunks": ("chunks", {"chunk_assist_rank": 0}),
    "chunks with the assist": ("chunks", {}),
    "curlora": ("curlora", {"peft_type": "curlora"}),
    "badam": ("badam", None),
}
TIMES_LORAS_SPEED = {"chunks": 1.3, "chunks with the assist": 1.0}


def plan(job: str, flags: dict[str, Any]) -> tuple[int, int]:
    from chunk_trl import plan_run

    shape = JOBS[job]
    size = {"max_length": shape.length, "max_steps": 512, "per_device_train_batch_size": 1}
    planned = plan_run(shape.config, gpu_memory="24GiB", activation_checkpointing=True, **size, **flags)
    return planned.chunk_num, planned.device_peak_bytes


def measure(job: str, name: str, chunk_num: int) -> tuple[float, int]:
    """Tokens a second, and peak bytes."""
    method, flags = METHODS[name]
    settings = {"bf16": torch.cuda.is_available(), "activation_checkpointing": True}
    cycle = JOBS[job].config.num_hidden_layers if method == "badam" else 0
    if method == "chunks":
        settings |= {"chunk_num": chunk_num, "chunk_update_interval": 1, **(flags or {})}
        cycle = chunk_num
    result = Trial(job, method, rate=1e-5, steps=cycle + 1 if cycle else None, settings=settings).run(Path())
    return JOBS[job].length / mean(result["seconds"][1:]), result["peak_bytes"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    job = "small-shape" if parser.parse_args().rehearse else "llama3-8b"
    if job == "llama3-8b" and not (torch.cuda.is_available() and torch.cuda.mem_get_info()[1] > 22 * 2**30):
        print("Skipped: torch sees no CUDA device with more than 22 GiB.")
        return 0

    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        plans = {name: pool.submit(plan, job, flags) for name, (_, flags) in METHODS.items() if flags is not None}
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    print("\n| Method | Chunks | Tokens a second | Against LoRA | Peak GiB | Planner's error |\n" + "|---" * 6 + "|")
    speeds = dict.fromkeys(METHODS, float("nan"))
    for name in METHODS:
        chunk_num, planned = plans[name].result() if name in plans else (0, 0)
        try:
            speeds[name], peak = measure(job, name, chunk_num)
        except SystemExit as failure:
            print(f"| {name} | failed: {str(failure).strip().splitlines()[-1][:200]} |")
            continue
        error = f"{planned / peak - 1:+.1%}" if planned else ""
        speed = f"{speeds[name]:,.0f} | {speeds[name] / speeds['lora']:.2f}"
        print(f"| {name} | {chunk_num or ''} | {speed} | {peak / 2**30:.2f} | {error} |", flush=True)
    met = {name: speeds[name] >= times * speeds["lora"] for name, times in TIMES_LORAS_SPEED.items()}
    for name, times in TIMES_LORAS_SPEED.items():
        print(f"{'met' if met[name] else 'MISSED'}: {name} at {times} times LoRA's speed")
    return int(not all(met.values()))


if __name__ == "__main__":
    raise SystemExit(main())

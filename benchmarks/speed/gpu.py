"""Llama-3-8B's shape on one GPU held to a 4090's memory: our methods beside LoRA and dense training.

    make bench-gpu                             # exits 1 on a miss, and 0 with a reason where there is no GPU
    python -m benchmarks.speed.gpu --rehearse  # a small shape on any device, to try it; its figures mean nothing

The weights and tokens are random, and each method runs in a process of its own. Chunks and LoRA take steps of three
shapes, and the others of the first. Chunks settle their own count, passes and recomputed layers; all others have
activation checkpointing on. Some steps warm up and count the arithmetic, and as many are timed. Dense
training keeps Adam's state in bf16, its cheapest form, and runs without the cap where the real card is large enough.
The card's peak is what it reaches here on one large bf16 matrix product. `streamed` takes 8,192 tokens a step
on a card held to 8 GiB, as the planner sets it up, beside the same chunks with all the weights on the whole card.
"""

import argparse
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.jobs import JOBS
from benchmarks.harness.trial import Trial
from benchmarks.memory.plan import Case
from benchmarks.speed.streaming import compare

# Name -> the method, and the flags that ask the planner about it.
METHODS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "lora": ("lora", {"peft_type": "lora", "lora_r": 16, "lora_target_modules": "all-linear"}),
    "chunks": ("chunks", {}),
    "rank-16": ("chunks", {"chunk_assist_rank": 16}),
    "no-assist": ("chunks", {"chunk_assist_rank": 0}),
    "curlora": ("curlora", {"peft_type": "curlora"}),
    "badam": ("badam", None),
    "dense": ("dense", None),
}
SHAPES = ((1, 2048), (8, 512), (8, 128))  # rows in a step, and their tokens
TIMES_LORAS_SPEED = {"chunks": 1.2, "no-assist": 1.3}
DENSE_BYTES = 66 * 2**30
EQUAL_STEPS, MOST_STEPS = 4, 32  # timed: of a method without cycles, and of one whose cycle is longer
STREAMED, SMALL_CARD, STREAMED_STEPS, SHARE_OF_RESIDENT = "streamed", 8 * 2**30, 12, 0.8


def plan(job: str, rows: int, length: int, flags: dict[str, Any]) -> tuple[int, int]:
    from chunk_trl import plan_run

    shape = JOBS[job]
    size = {"max_length": length, "max_steps": 512, "per_device_train_batch_size": rows}
    card = f"{shape.card_bytes // 2**20}MiB"
    planned = plan_run(
        shape.config, gpu_memory=card, **size, **flags, **{"activation_checkpointing": True} if flags else {}
    )
    return planned.chunk_num, planned.device_peak_bytes


def describe_card() -> tuple[str, int, float]:
    """Its name, its bytes, and its peak operations a second."""
    on_gpu = torch.cuda.is_available()
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if on_gpu else torch.randn(512, 512)
    for _ in range(2):  # the first round warms up
        began = time.perf_counter()
        for _ in range(50):
            product = matrix @ matrix
        product[0, 0].item()
    peak = 50 * 2 * len(matrix) ** 3 / (time.perf_counter() - began)
    return (torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1], peak) if on_gpu else ("CPU", DENSE_BYTES, peak)


def measure(job: str, rows: int, length: int, name: str, chunk_num: int) -> tuple[float, float, int]:
    """Tokens a second, operations a second, and peak bytes."""
    method, flags = METHODS[name]
    settings = {"bf16": torch.cuda.is_available(), "activation_checkpointing": None if name == "chunks" else True}
    settings |= {"per_device_train_batch_size": rows, "max_length": length}
    cycle = JOBS[job].config.num_hidden_layers if method == "badam" else EQUAL_STEPS
    if method == "chunks":
        settings |= {"chunk_num": chunk_num, "chunk_update_interval": 1, **(flags or {})}
        cycle = chunk_num
    cycle = min(cycle, MOST_STEPS)
    trial = Trial(job, method, 1e-5, steps=2 * cycle, counted_steps=cycle, capped=method != "dense", settings=settings)
    result = trial.run(Path())
    seconds = sum(result["seconds"][cycle:])
    return rows * length * cycle / seconds, result["operations"] / seconds, result["peak_bytes"]


def measure_streamed(job: str) -> bool:
    """Prints its plan and its table, and returns whether it has met its target."""
    shape, on_gpu = JOBS[job], torch.cuda.is_available()
    flags = "--dtype bfloat16" + " --chunk_weights cpu --chunk_num 4" * (job != "llama3-8b")
    config = {name: value for name, value in shape.config.to_dict().items() if not name.endswith("_token_id")}
    try:
        runs = compare(Case(config, 4, shape.length, flags), STREAMED_STEPS, SMALL_CARD if on_gpu else None)
    except RuntimeError as failure:  # such as a lack of memory
        print(f"\nMISSED: {STREAMED} failed: {failure}")
        return False
    print(f"\n{runs[0].plan}\n\n| Weights | Tokens a second | Waiting for them | Peak GiB | Planner's error |")
    print("|---" * 5 + "|")
    for name, run in zip((STREAMED, "resident"), runs, strict=True):
        memory = f"{run.peak_bytes / 2**30:.2f} | {run.planned_bytes / run.peak_bytes - 1:+.1%}"
        print(f"| {name} | {4 * shape.length / run.seconds:,.0f} | {run.waiting or 0:.0%} | {memory} |")
    met = (share := runs[1].seconds / runs[0].seconds) >= SHARE_OF_RESIDENT
    print(f"{'met' if met else 'MISSED'}: {STREAMED} at {SHARE_OF_RESIDENT} of the resident speed; it has {share:.2f}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, STREAMED], default=[*METHODS, STREAMED])
    options, began = parser.parse_args(), time.perf_counter()
    job = "small-shape" if options.rehearse else "llama3-8b"
    shrink = SHAPES[0][1] // JOBS[job].length
    cases = [
        (rows, length // shrink, name)
        for rows, length in SHAPES
        for name in METHODS
        if name in options.methods and (rows == 1 or name in ("lora", "chunks"))
    ]
    if not (options.rehearse or torch.cuda.is_available()):
        print("Skipped: torch sees no CUDA device.")
        return 0

    # In other processes, so that this one holds nothing on the card.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        asked = pool.submit(describe_card)
        asking = {case: flags for case in cases if (flags := METHODS[case[2]][1]) is not None}
        plans = {case: pool.submit(plan, job, *case[:2], flags) for case, flags in asking.items()}
    card, card_bytes, peak_speed = asked.result()
    if card_bytes < JOBS[job].memory_cap:
        print(f"Skipped: the {card} has less than {JOBS[job].memory_cap / 2**30:g} GiB.")
        return 0
    print(f"{card}, peak {peak_speed / 1e12:.3g} TFLOP/s, torch {torch.__version__}\n")
    print("| Step | Method | Chunks | Tokens a second | Against LoRA | Of peak FLOP/s | Peak GiB | Planner's error |")
    print("|---" * 8 + "|")
    speeds, met = defaultdict(lambda: float("nan")), {}
    for case in cases:
        rows, length, name = case
        chunk_num, planned = plans[case].result() if case in plans else (0, 0)
        label = f"{rows} x {length:,} | {name}"
        if name == "dense" and card_bytes < DENSE_BYTES:
            print(f"| {label} | does not fit |")
            continue
        try:
            speeds[case], operations, peak = measure(job, *case, chunk_num)
        except SystemExit as failure:
            print(f"| {label} | failed |\n{failure}", flush=True)
        else:
            error = f"{planned / peak - 1:+.1%}" if planned else ""
            ratio = speeds[case] / speeds[rows, length, "lora"]
            speed = f"{speeds[case]:,.0f} | {ratio:.2f} | {operations / peak_speed:.0%}"
            print(f"| {label} | {chunk_num or ''} | {speed} | {peak / 2**30:.2f} | {error} |", flush=True)
        if times := TIMES_LORAS_SPEED.get(name):
            target = f"{name} at {times} times LoRA's speed, at {rows} x {length:,}"
            met[target] = speeds[case] >= times * speeds[rows, length, "lora"]
    for target, reached in met.items():
        print(f"{'met' if reached else 'MISSED'}: {target}")
    if STREAMED in options.methods:
        met[STREAMED] = measure_streamed(job)
    print(f"The benchmark took {time.perf_counter() - began:.0f} s.")
    return int(not all(met.values()))


if __name__ == "__main__":
    raise SystemExit(main())

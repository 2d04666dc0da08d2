"""Step time and peak memory of plain chunk updates beside dense training, LoRA and BAdam.

    python benchmarks/speed.py            # 2 GSM8K rows a step; exits 1 if a target is missed
    python benchmarks/speed.py --packed   # 1,024 packed tokens a step, activation checkpointing on

Every run is a process of its own and takes the same batches, with no padding. Ours makes one whole cycle of 32 chunks.
BAdam makes its cycle of 30 layers and then its two cheapest steps again, which favours it slightly.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean

from trial import Trial

CHUNKS = 32
TARGETS = {"dense": 2.0, "lora": 1.5, "badam": 1.2}
# Packed batches are all one size, so a method without cycles costs the same at every step.
EQUAL_STEPS = 3


def trial(method: str, packed: bool) -> Trial:
    settings: dict[str, object] = {"activation_checkpointing": packed}
    if method in ("chunks", "floor"):
        settings |= {"chunk_num": CHUNKS, "chunk_update_interval": 1, "chunk_state": "reset", "chunk_assist_rank": 0}
    steps = 1 + EQUAL_STEPS if packed and method in ("dense", "lora") else CHUNKS
    return Trial("gsm8k-packed" if packed else "gsm8k", method, rate=1e-4, steps=steps, settings=settings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    seconds, peaks = defaultdict(list), defaultdict(int)
    for method in ["chunks", *TARGETS] * options.repeats + ["floor"] * (not options.packed):
        result = trial(method, options.packed).run(options.data)
        steps = result["seconds"]
        seconds[method].append(mean(steps if len(steps) == CHUNKS else steps[1:]))
        peaks[method] = max(peaks[method], result.get("peak_bytes", 0))
        print(f"{method}: {seconds[method][-1]:.2f} s a step", flush=True)

    ratios = {method: mean(times) / mean(seconds["chunks"]) for method, times in seconds.items()}
    print("\n| Method | Seconds a step, by repeat | Time against ours | Peak MiB |\n|---|---|---|---|")
    for method, times in seconds.items():
        each = ", ".join(f"{time:.2f}" for time in times)
        print(f"| {method} | {each} | {ratios[method]:.2f} | {peaks[method] // 2**20 or ''} |")
    if options.packed:
        return 0
    checks = {f"{target} times as fast as {method}": ratios[method] >= target for method, target in TARGETS.items()}
    checks["no more memory than lora"] = peaks["chunks"] <= peaks["lora"]
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

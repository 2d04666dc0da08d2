"""Step time and peak memory of 24 chunks, with all else default, beside dense training, LoRA and BAdam.

    python -m benchmarks.speed.step --data DIR            # 1,024 packed tokens, checkpointing on; exits 1 on a miss
    python -m benchmarks.speed.step --data DIR --two_rows # 2 GSM8K rows a step, without checkpointing

Every run is a process of its own and takes the same batches, with no padding. Chunks and BAdam make one whole cycle.
`one-chunk` is dense training in our trainer, which tells the gain of our head from that of chunks.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.harness.trial import Trial

CHUNKS, LAYERS = 24, 30
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "chunks": ("chunks", {"chunk_num": CHUNKS}),
    "no-assist": ("chunks", {"chunk_num": CHUNKS, "chunk_assist_rank": 0}),
    "one-chunk": ("chunks", {"chunk_num": 1}),
    "dense": ("dense", {}),
    "lora": ("lora", {}),
    "badam": ("badam", {}),
}
TARGETS = {"dense": 1.5, "lora": 1.2}
EQUAL_STEPS = 3  # packed batches are all one size, so a method without cycles costs the same at every step


def measure(name: str, packed: bool, data: Path) -> tuple[float, int]:
    """Seconds a step, and peak bytes."""
    method, settings = METHODS[name]
    is_even = packed and name in ("one-chunk", "dense", "lora")
    steps = 1 + EQUAL_STEPS if is_even else LAYERS if name == "badam" else CHUNKS
    settings = settings | {"activation_checkpointing": packed}
    result = Trial("gsm8k-packed" if packed else "gsm8k", method, rate=1e-4, steps=steps, settings=settings).run(data)
    return mean(result["seconds"][is_even:]), result["peak_bytes"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--two_rows", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()

    seconds, peaks = defaultdict(list), defaultdict(int)
    for name in list(dict.fromkeys(["chunks", *TARGETS, *options.methods])) * options.repeats:
        time, peak = measure(name, not options.two_rows, options.data)
        seconds[name].append(time)
        peaks[name] = max(peaks[name], peak)
        print(f"{name}: {time:.2f} s a step", flush=True)

    ratios = {name: mean(times) / mean(seconds["chunks"]) for name, times in seconds.items()}
    print("\n| Method | Seconds a step, by repeat | Time against ours | Peak MiB |\n|---|---|---|---|")
    for name, times in seconds.items():
        each = ", ".join(f"{time:.2f}" for time in times)
        print(f"| {name} | {each} | {ratios[name]:.2f} | {peaks[name] // 2**20} |")
    checks = {f"{target} times as fast as {name}": ratios[name] >= target for name, target in TARGETS.items()}
    checks["no more memory than lora"] = peaks["chunks"] <= peaks["lora"]
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

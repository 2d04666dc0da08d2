"""Step time of bf16 weights computed in fp32, as on a CPU without native bf16, beside fp32 weights.

    python -m benchmarks.speed.widening --data DIR  # SmolLM2-135M, 1,024 tokens, 4 chunks; exits 1 above 1.5 times

On a CPU that has bf16 instructions, oneDNN is kept from using them.
"""

import argparse
import os
from pathlib import Path

from benchmarks.harness.trial import Trial

TARGET = 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    data = parser.parse_args().data
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"
    seconds = {}
    for method in ("chunks", "widened"):
        result = Trial("gsm8k-packed", method, rate=1e-4, steps=4, settings={"chunk_num": 4}).run(data)
        seconds[method] = sum(result["seconds"]) / 4
        print(f"{method}: {seconds[method]:.2f} s a step, {result['peak_bytes'] // 2**20} MiB at the peak")
    ratio = seconds["widened"] / seconds["chunks"]
    print(f"{'met' if ratio <= TARGET else 'MISSED'}: {ratio:.2f} times the fp32 step, against at most {TARGET}")
    return int(ratio > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())

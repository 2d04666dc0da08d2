"""What `chunk-trl check` costs, beside another checkout of this project.

    python benchmarks/check_cost.py OTHER_CHECKOUT [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--repeats 2]

Each checkout saves the same slightly changed model with its own fingerprint, and checks it. The time is the CPU time
of the whole command and its fresh process. Exits 1 if ours is over 1.3 times the other's.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = 1.3
SAVE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from chunk_trl.hub.callback import record_fingerprint, take_baseline

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
baseline = take_baseline(model, tokenizer)
model.get_input_embeddings().weight.data *= 1.01
model.save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
record_fingerprint(model, tokenizer, sys.argv[2], baseline)
"""


def cpu_seconds(checkout: Path, *argv: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *argv], cwd=checkout, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    checkouts = {"ours": Path(__file__).resolve().parents[1], "other": args.other.resolve()}
    times: dict[str, list[float]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch:
        for name, checkout in checkouts.items():
            cpu_seconds(checkout, "-c", SAVE, args.model, f"{scratch}/{name}")
        for _ in range(args.repeats):
            for name, checkout in checkouts.items():
                times[name].append(cpu_seconds(checkout, "adapters/check.py", f"{scratch}/{name}"))
    for name, seconds in times.items():
        print(f"{name:<6} {', '.join(f'{each:.1f}' for each in seconds)} s")
    ratio = statistics.median(times["ours"]) / statistics.median(times["other"])
    print(f"ratio  {ratio:.2f} (target: at most {TARGET})")
    return 0 if ratio <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

"""DPO on SmolLM2-135M-Instruct and pref_alpaca: does it learn, and what does it cost beside TRL's full DPO?

    python -m benchmarks.quality.dpo accuracy --data DIR  # the recipe: 8 chunks, 48 steps of 4 pairs, the default rate
    python -m benchmarks.quality.dpo cost --data DIR      # one epoch over --pairs, each trainer in a process of its own

Both trainers get the same text and batches, and TRL's defaults in fp32, but that TRL precomputes its reference's
scores, as ours does. The time runs from before the model loads to the last step, so it counts the reference. On a CPU
it is the process's CPU time. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Path(__file__).resolve().parents[2] / "recipes" / "configs" / "dpo_135m.yaml"
LEAST_ACCURACY, LEAST_SPEED, MOST_MEMORY = 0.75, 1.5, 0.5


def accuracy(file: Path, flags: list[str]) -> dict[str, bool]:
    from chunk_trl import cli

    with tempfile.TemporaryDirectory() as folder:
        paths = ["--config", str(CONFIG), "--model_name_or_path", MODEL, "--dataset_name", str(file)]
        if cli.main(["dpo", *paths, "--output_dir", folder, "--eval_strategy", "no", "--save_strategy", "no", *flags]):
            raise SystemExit(1)
        reached = json.loads(Path(folder, "report.json").read_text())["metrics"]["reward_accuracy"]
    return {f"held-out reward accuracy {reached:.3f}, at least {LEAST_ACCURACY}": reached >= LEAST_ACCURACY}


def one_epoch(ours: bool, file: Path, count: int, checkpointing: bool) -> tuple[float, int]:
    import torch
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer
    from chunk_trl.reporting.meter import peak_memory_bytes

    records = [record for record in json.loads(file.read_text()) if record["chosen"] != record["rejected"]]
    rows = [
        {"prompt": [{"role": "user", "content": f"{record['instruction']}\n\n{record['input']}".strip()}]}
        | {side: [{"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}
        for record in random.Random(0).sample(records, min(count, len(records)))
    ]
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "activation_checkpointing": checkpointing}
    settings |= {"bf16": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    with tempfile.TemporaryDirectory() as folder:
        start = clock()
        config, own = (ChunkDPOConfig, {"chunk_num": 8}) if ours else (DPOConfig, {"precompute_ref_log_probs": True})
        args = config(folder, **own, **settings)
        trainer = (ChunkDPOTrainer if ours else DPOTrainer)(MODEL, args=args, train_dataset=Dataset.from_list(rows))
        trainer.train()
        return clock() - start, peak_memory_bytes(args.device)


def cost(file: Path, count: int, checkpointing: bool) -> dict[str, bool]:
    results = []
    for ours in (True, False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(one_epoch, ours, file, count, checkpointing).result())
        print(f"{'chunks' if ours else 'stock'}: {results[-1][0]:.1f} s, peak {results[-1][1] // 2**20:,} MiB")
    (our_time, our_peak), (stock_time, stock_peak) = results
    speed, memory = stock_time / our_time, our_peak / stock_peak
    return {
        f"{speed:.2f} times stock's speed, at least {LEAST_SPEED}": speed >= LEAST_SPEED,
        f"{memory:.2f} of stock's peak memory, at most {MOST_MEMORY}": memory <= MOST_MEMORY,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "cost"])
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--no_checkpointing", action="store_true", help="for both trainers; TRL's default is on")
    options, recipe_flags = parser.parse_known_args()
    file = options.data / "pref_alpaca" / "instruction-data-with-preference.json"
    if options.part == "accuracy":
        checks = accuracy(file, recipe_flags)
    else:
        parser.parse_args()
        checks = cost(file, options.pairs, not options.no_checkpointing)
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

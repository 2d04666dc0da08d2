"""A long run in which rank matters: an English model learns Swahili, Somali and Zulu.

    python -m benchmarks.quality.long_run --data DIR --jobs small   # about half an hour on one core; exits 1 on a miss
    python -m benchmarks.quality.long_run --data DIR --jobs larger  # about three hours

Chunks are beside dense training and LoRA with a trained embedding and head, each in its real trainer. Chunks take
the default rate. A peer tries its rates with the first seed, and takes the best to the others. Time is the
process's CPU time. Finished runs are kept in --ledger and not repeated; delete that file after changing the code.
"""

import argparse
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.harness.jobs import PLAIN, held_out_loss
from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer

CHUNKS, BATCH, BLOCK, WARMUP = 24, 4, 128, 16
TRAINED_LINES, HELD_OUT_BLOCKS = 1900, 48
LARGE_BATCH, LARGE_BATCH_RATES = {"rows": 32, "steps": 96}, (5e-4, 1e-3, 2e-3)


@dataclass(frozen=True)
class LongJob:
    """Only the `vocabulary` commonest tokens are kept, or a small model's head would be most of its weights."""

    model: str
    vocabulary: int
    steps: int
    seeds: int
    rates: dict[str, tuple[float, ...]]  # of each peer
    shares: tuple[float, float]  # the least of dense training's gain: by default, and at depth 1


JOBS = {
    "small": LongJob(
        "EleutherAI/pythia-14m",
        3072,
        steps=512,
        seeds=3,
        rates={"dense": (5e-4, 8e-4, 1.3e-3), "lora+ends": (1e-3, 2e-3, 4e-3)},
        shares=(1, 1.04),
    ),
    "larger": LongJob(
        "HuggingFaceTB/SmolLM2-135M",
        4096,
        steps=192,
        seeds=1,
        rates={"dense": (4.8e-4, 8e-4, 1.3e-3), "lora+ends": (8e-4, 1.6e-3, 3.2e-3)},
        shares=(0.97, 1),
    ),
}


class CpuClock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.process_time() - self.began


def prepare(job: LongJob, data: Path) -> tuple[Any, Any, list[list[int]], list[list[int]]]:
    """The model with its vocabulary cut, the tokenizer, and the blocks to train on and to score."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    train, held_out = [], []
    for language in ("som", "swa", "zul"):
        lines = (data / "ntrex" / f"{language}.txt").read_text(encoding="utf-8").splitlines()
        train += tokenizer.encode("\n".join(lines[:TRAINED_LINES]), verbose=False)
        held_out += tokenizer.encode("\n".join(lines[TRAINED_LINES:]), verbose=False)
    old_ids = [0] + [token for token, _ in Counter(filter(None, train)).most_common(job.vocabulary - 1)]
    new_ids = torch.zeros(len(tokenizer), dtype=torch.long).index_put_(
        (torch.tensor(old_ids),), torch.arange(len(old_ids))
    )

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    kept = [end.weight.detach()[old_ids] for end in ends(model)]
    model.resize_token_embeddings(len(old_ids))
    for end, rows in zip(ends(model), kept, strict=True):
        end.weight.data.copy_(rows)
    train, held_out = (new_ids[ids].unfold(0, BLOCK, BLOCK).tolist() for ids in (train, held_out))
    return model, tokenizer, train, held_out[:: max(1, len(held_out) // HELD_OUT_BLOCKS)]


def ends(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]


@dataclass(frozen=True)
class LongTrial:
    job: str
    method: str  # a peer, "chunks" or "untrained"
    rate: float | None = None
    seed: int = 0
    steps: int | None = None
    bf16: bool = False
    depth: float | str = "auto"
    rows: int = BATCH  # in a micro-batch
    accumulation: int = 1

    def run(self, data: Path) -> dict[str, Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(self.measure, data).result()

    def measure(self, data: Path) -> dict[str, Any]:
        model, tokenizer, train, held_out = prepare(JOBS[self.job], data)
        result = {} if self.method == "untrained" else self._train(model, tokenizer, train)
        return result | {"loss": held_out_loss(model.float(), [{"input_ids": ids, "labels": ids} for ids in held_out])}

    def _train(self, model: Any, tokenizer: Any, blocks: list[list[int]]) -> dict[str, Any]:
        trainer, config, own = SFTTrainer, SFTConfig, {}
        model.to(torch.bfloat16 if self.bf16 else torch.float32)
        if self.method == "chunks":
            trainer, config, own = (
                ChunkPretrainTrainer,
                ChunkPretrainConfig,
                {"chunk_num": CHUNKS, "chunk_depth": self.depth},
            )
        if self.method == "lora+ends":
            model = get_peft_model(
                model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
            )
            for end in ends(model):
                end.requires_grad_()
        steps, clock = self.steps or JOBS[self.job].steps, CpuClock()
        with tempfile.TemporaryDirectory() as folder:
            schedule = {
                "learning_rate": self.rate,
                "max_steps": steps,
                "warmup_steps": WARMUP,
                "lr_scheduler_type": "linear",
            }
            batches = {"per_device_train_batch_size": self.rows, "gradient_accumulation_steps": self.accumulation}
            batches |= {"max_length": BLOCK, "seed": self.seed}
            args, rows = (
                config(folder, **schedule, **batches, **PLAIN, **own),
                Dataset.from_dict({"input_ids": blocks}),
            )
            trainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]).train()
        return {"rate": args.learning_rate, "steps": steps, "seconds": clock.seconds}


def run_job(ledger: Ledger, name: str) -> dict[str, bool]:
    job, ours = JOBS[name], LongTrial(name, "chunks")

    def best(trial: LongTrial, rates: tuple[float, ...]) -> LongTrial:
        tried = [replace(trial, rate=rate) for rate in rates]
        found = min(tried, key=lambda each: ledger.result(each)["loss"])
        checks[f"{trial.method}'s best rate at {trial.rows} rows has a worse one on both sides"] = found in tried[1:-1]
        return found

    checks: dict[str, bool] = {}
    trials = {method: best(LongTrial(name, method), rates) for method, rates in job.rates.items()}
    trials |= {"chunks": ours, "depth 1": replace(ours, depth=1), "bf16": replace(ours, bf16=True)}
    trials["row by row"] = replace(ours, rows=1, accumulation=BATCH)
    if name == "small":
        trials["dense, 32 rows"] = best(LongTrial(name, "dense", **LARGE_BATCH), LARGE_BATCH_RATES)
        trials["32 rows"] = replace(ours, **LARGE_BATCH)

    untrained, gains = ledger.result(LongTrial(name, "untrained"))["loss"], {}
    print(f"\n{name}: untrained {untrained:.3f}\n\n| Method | Rate | Steps | Loss | By seed | Share | CPU seconds |")
    print("|---" * 7 + "|")
    for label, trial in trials.items():
        runs = [ledger.result(replace(trial, seed=seed)) for seed in range(job.seeds if trial.rows <= BATCH else 1)]
        loss, seconds = (mean(run[key] for run in runs) for key in ("loss", "seconds"))
        gains[label] = untrained - loss
        share = gains[label] / gains["dense" if trial.rows <= BATCH else "dense, 32 rows"]
        losses = f"{loss:.3f} | " + ", ".join(f"{run['loss']:.3f}" for run in runs)
        print(f"| {label} | {runs[0]['rate']:g} | {runs[0]['steps']} | {losses} | {share:.1%} | {seconds:.0f} |")
    for label, least in zip(("chunks", "depth 1"), job.shares, strict=True):
        checks[f"{label}: {least:.0%} of dense's gain"] = gains[label] >= least * gains["dense"]
    checks["row by row loses under a point"] = gains["row by row"] > gains["chunks"] - 0.01 * gains["dense"]
    if name == "small":
        checks["32 rows: within 3 points of dense"] = gains["32 rows"] >= 0.97 * gains["dense, 32 rows"]
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ledger", type=Path, default=Path("outputs/long_run.jsonl"))
    options, missed = parser.parse_args(), False
    for name in options.jobs:
        for check, met in run_job(Ledger(options.ledger, options.data), name).items():
            print(f"{'met' if met else 'MISSED'}: {check}", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())

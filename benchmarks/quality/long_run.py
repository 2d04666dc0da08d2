"""A long run in which rank matters: an English model learns Swahili, Somali and Zulu.

    python -m benchmarks.quality.long_run --data DIR --jobs small   # about an hour on one core; exits 1 on a miss
    python -m benchmarks.quality.long_run --data DIR --jobs larger  # about five hours

Chunks are beside dense training and LoRA with a trained embedding and head, each in its real trainer. Each method
tries its rates with the first seed, and takes the best to the others. Time is the process's CPU time. Finished runs are
kept in --ledger and not repeated; delete that file after changing the code.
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

from benchmarks.harness.jobs import held_out_loss
from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer

CHUNKS, BATCH, BLOCK, WARMUP = 24, 4, 128, 16
TRAINED_LINES, HELD_OUT_BLOCKS = 1900, 48
RATES = {"dense": (3e-4, 5e-4, 8e-4), "lora+ends": (5e-4, 1e-3, 2e-3), "chunks": (2.5e-4, 3.5e-4, 5e-4)}


@dataclass(frozen=True)
class LongJob:
    """Only the `vocabulary` commonest tokens are kept, or a small model's head would be most of its weights."""

    model: str
    vocabulary: int
    steps: int
    seeds: int
    rate_factor: float = 1.0


JOBS = {
    "small": LongJob("EleutherAI/pythia-14m", 3072, steps=512, seeds=3),
    "larger": LongJob("HuggingFaceTB/SmolLM2-135M", 4096, steps=192, seeds=1, rate_factor=1.6),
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
    method: str  # one of RATES, or "untrained"
    rate: float | None = None
    seed: int = 0
    steps: int | None = None
    bf16: bool = False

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
            trainer, config, own = ChunkPretrainTrainer, ChunkPretrainConfig, {"chunk_num": CHUNKS}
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
            batches = {"per_device_train_batch_size": BATCH, "max_length": BLOCK, "seed": self.seed}
            plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "save_strategy": "no"}
            quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
            args, rows = (
                config(folder, **schedule, **batches, **plain, **quiet, **own),
                Dataset.from_dict({"input_ids": blocks}),
            )
            trainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[clock]).train()
        return {"rate": args.learning_rate, "steps": steps, "seconds": clock.seconds}


def run_job(ledger: Ledger, name: str) -> dict[str, bool]:
    job, trials, runs = JOBS[name], {}, {}

    def add(label: str, trial: LongTrial) -> None:
        trials[label], runs[label] = trial, [ledger.result(replace(trial, seed=seed)) for seed in range(job.seeds)]

    def average(label: str, key: str = "loss") -> float:
        return mean(run[key] for run in runs[label])

    for method, rates in RATES.items():
        tried = [LongTrial(name, method, float(f"{rate * job.rate_factor:.2g}")) for rate in rates]
        add(method, min(tried, key=lambda trial: ledger.result(trial)["loss"]))
    add("no rate given", LongTrial(name, "chunks"))
    for label in ("chunks", "no rate given"):
        add(f"{label}, bf16", replace(trials[label], bf16=True))
    peers = ("dense", "lora+ends")
    spare = min(average(peer, "seconds") for peer in peers) / average("chunks", "seconds")
    add("equal time", replace(trials["chunks"], steps=int(spare * job.steps)))

    untrained = ledger.result(LongTrial(name, "untrained"))["loss"]
    shares = {label: (untrained - average(label)) / (untrained - average("dense")) for label in runs}
    print(f"\n{name}: untrained {untrained:.3f}\n\n| Method | Rate | Steps | Loss | By seed | Share | CPU seconds |")
    print("|---" * 7 + "|")
    for label, each in runs.items():
        losses = f"{average(label):.3f} | " + ", ".join(f"{run['loss']:.3f}" for run in each)
        settings = f"{label} | {each[0]['rate']:g} | {each[0]['steps']}"
        print(f"| {settings} | {losses} | {shares[label]:.1%} | {average(label, 'seconds'):.0f} |")
    checks = {"92% at the best rate": shares["chunks"] >= 0.92, "88% with no rate": shares["no rate given"] >= 0.88}
    for label in ("chunks", "no rate given"):
        checks[f"bf16 within 2 points: {label}"] = shares[f"{label}, bf16"] >= shares[label] - 0.02
    for peer in peers:
        no_worse = (average("equal time", key) <= average(peer, key) for key in ("loss", "seconds"))
        checks[f"no higher a loss than {peer} in its time"] = all(no_worse)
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

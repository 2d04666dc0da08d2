"""GRPO on SmolLM2-135M-Instruct: what do 8 chunks gain at the default rate, beside TRL's dense GRPO and its LoRA?

    python -m benchmarks.quality.grpo report  # on sums: ours, dense at three rates, and LoRA
    python -m benchmarks.quality.grpo choose  # on products: both assists and plain SGD, from which the default comes

Every trainer gets the same prompts, steps, batches and reward, in fp32 and without checkpointing. Accuracy is that of
plain transformers' greedy answers to prompts that no run trains on. The time is that of `train()`, on a CPU the
process's CPU time. `report` exits 1 if a target is missed.
"""

import argparse
import json
import random
import re
import tempfile
import time
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkGRPOConfig, ChunkGRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "add": [(f"Add {b} to {a}.", a + b) for a, b in product(range(10, 60), range(1, 10))],
    "multiply": [(f"Multiply {a} by {b}.", a * b) for a, b in product(range(2, 21), range(2, 10))],
}
HELD_OUT, ANSWER_TOKENS = {"add": 100, "multiply": 60}, 12
DENSE_RATES, LORA_RATE = (1e-5, 3e-5, 1e-4), 3e-4
CHOICES = [
    *({"chunk_assist_rank": rank, "learning_rate": rate} for rank in ("full", 16) for rate in (2.8e-5, 9.4e-5)),
    {"chunk_assist_rank": 0, "optim": "sgd", "learning_rate": 0.1},
]
LEAST_GAIN, LEAST_SHARE = 0.20, 0.9


def right(completions: list, answer: list[int], **_: object) -> list[float]:
    """Whether an answer's last number is the right one."""
    numbers = (re.findall(r"\d+", completion[0]["content"]) for completion in completions)
    return [float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, answer, strict=True)]


def accuracy(model, tokenizer, rows: Dataset) -> float:
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(list(rows["prompt"]), **options).to(model.device)
    outputs = model.eval().generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return fmean(right([[{"content": text}] for text in texts], rows["answer"]))


@dataclass(frozen=True)
class Trial:
    method: str  # base, chunks, dense or lora
    task: str
    steps: int
    seed: int = 0
    settings: dict = field(default_factory=dict)

    def run(self, _: object = None) -> dict:
        system = {"role": "system", "content": "Be brief."}
        drawn = random.Random(0).sample(TASKS[self.task], len(TASKS[self.task]))
        rows = Dataset.from_list([{"prompt": [system, {"role": "user", "content": q}], "answer": a} for q, a in drawn])
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        result = {} if self.method == "base" else self._train(model, tokenizer, rows.skip(HELD_OUT[self.task]))
        return {"accuracy": accuracy(model, tokenizer, rows.take(HELD_OUT[self.task])), **result}

    def _train(self, model, tokenizer, rows: Dataset) -> dict:
        settings = {"max_steps": self.steps, "per_device_train_batch_size": 16, "seed": self.seed, "bf16": False}
        settings |= {"max_completion_length": ANSWER_TOKENS, "temperature": 0.7, "activation_checkpointing": False}
        settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 0.25}
        config, kind = GRPOConfig, GRPOTrainer
        if self.method == "chunks":
            config, kind, settings = ChunkGRPOConfig, ChunkGRPOTrainer, settings | {"chunk_num": 8}
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if self.method == "lora" else None
        clock = time.perf_counter if torch.cuda.is_available() else time.process_time
        with tempfile.TemporaryDirectory() as folder:
            args = config(folder, **settings | self.settings)
            trainer = kind(model, right, args, rows, processing_class=tokenizer, peft_config=lora)
            trainer.remove_callback(PrinterCallback)
            start = clock()
            trainer.train()
        rewards = [round(entry["reward"], 2) for entry in trainer.state.log_history if "reward" in entry]
        return {"seconds": round(clock() - start, 1), "rate": args.learning_rate, "rewards": rewards}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["report", "choose"])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--ledger", type=Path, default=Path("outputs/benchmarks/grpo.jsonl"))
    options = parser.parse_args()
    ledger, task = Ledger(options.ledger, Path()), "add" if options.part == "report" else "multiply"

    def mean(method: str, **settings: object) -> tuple[float, float]:
        seeds = range(1 if method == "base" else options.seeds)
        results = [ledger.result(Trial(method, task, options.steps, seed, settings)) for seed in seeds]
        print(method, json.dumps(settings), *map(json.dumps, results), flush=True)
        return fmean(each["accuracy"] for each in results), fmean(each.get("seconds", 0) for each in results)

    base, _ = mean("base")
    if options.part == "choose":
        for settings in CHOICES:
            mean("chunks", **settings)
        return 0
    (ours, our_time), (_, lora_time) = mean("chunks"), mean("lora", learning_rate=LORA_RATE)
    gain, dense_gain = ours - base, max(mean("dense", learning_rate=rate)[0] for rate in DENSE_RATES) - base
    is_near_dense = gain >= LEAST_SHARE * dense_gain
    checks = {
        f"starts at {base:.0%}, between 10 and 50%": 0.1 <= base <= 0.5,
        f"gains {100 * gain:.0f} points, at least {100 * LEAST_GAIN:.0f}": gain >= LEAST_GAIN,
        f"dense gains {100 * dense_gain:.0f}, and ours at least {LEAST_SHARE:.0%} of that": is_near_dense,
        f"takes {our_time / lora_time:.2f} of LoRA's time, at most 1": our_time <= lora_time,
    }
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

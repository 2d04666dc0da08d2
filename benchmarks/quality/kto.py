"""KTO on SmolLM2-135M-Instruct: does it learn as TRL's own trainer does, and in how much of its memory?

    python -m benchmarks.quality.kto --data DIR

Both trainers get Alpaca's pairs, split into rows, in the same order and with TRL's defaults in fp32, each in a process
of its own. Ours has 8 chunks and its default rate. TRL's has the best of --rates. At the first of them it precomputes
its reference, which is its leanest setting; at the others it loads a second model, as it does by default. The held-out
rewards come from plain logits, and from neither trainer. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import KTOConfig, KTOTrainer

from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkKTOConfig, ChunkKTOTrainer
from chunk_trl.data.judged import reward_figures
from chunk_trl.reporting.meter import peak_memory_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_POINTS_BEHIND, MOST_MEMORY = 3, 0.5
HELD_OUT_PAIRS, ROWS_PER_STEP = 100, 8
Rows = list[dict[str, Any]]


def _row(question: str, answer: str, desirable: bool) -> dict[str, Any]:
    prompt = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}], "label": desirable}


def alpaca(data: Path) -> tuple[Rows, Rows]:
    pairs = json.loads((data / "pref_alpaca" / "instruction-data-with-preference.json").read_text())
    pairs = [pair for pair in pairs if pair["chosen"] != pair["rejected"]]
    random.Random(0).shuffle(pairs)
    rows = [
        _row(f"{pair['instruction']}\n\n{pair['input']}".strip(), pair[side], side == "chosen")
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    return rows[2 * HELD_OUT_PAIRS :], rows[: 2 * HELD_OUT_PAIRS]


@torch.no_grad()
def log_probs(model: Any, rows: Rows) -> list[float]:
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []
    for start in range(0, len(rows), 4):
        batch = rows[start : start + 4]
        prompts = tokenizer.apply_chat_template([row["prompt"] for row in batch], add_generation_prompt=True)
        chats = tokenizer.apply_chat_template([row["prompt"] + row["completion"] for row in batch])
        padded = tokenizer.pad(chats, padding_side="right", return_tensors="pt").to(model.device)
        states = model.eval().model(**padded, use_cache=False).last_hidden_state
        for hidden, prompt, ids in zip(states, prompts["input_ids"], chats["input_ids"], strict=True):
            scores = model.lm_head(hidden[len(prompt) - 1 : len(ids) - 1]).float().log_softmax(-1)
            found.append(scores[range(len(scores)), ids[len(prompt) :]].sum().item())
    return found


@dataclass(frozen=True)
class Trial:
    method: str  # "chunks", "stock", "precomputed", or "untrained"
    steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)

    def run(self, data: Path) -> dict[str, Any]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(self.measure, data).result()

    def measure(self, data: Path) -> dict[str, Any]:
        train, held_out = alpaca(data)
        if self.method == "untrained":
            return {"log_probs": log_probs(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), held_out)}
        settings = {"max_steps": self.steps, "per_device_train_batch_size": ROWS_PER_STEP, "bf16": False}
        settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, **self.settings}
        clock = time.perf_counter if torch.cuda.is_available() else time.process_time
        with tempfile.TemporaryDirectory() as folder:
            start, rows = clock(), Dataset.from_list(train[: self.steps * ROWS_PER_STEP])
            if self.method == "chunks":
                trainer = ChunkKTOTrainer(
                    MODEL, args=ChunkKTOConfig(folder, chunk_num=8, **settings), train_dataset=rows
                )
            else:
                args = KTOConfig(folder, precompute_ref_log_probs=self.method == "precomputed", **settings)
                trainer = KTOTrainer(MODEL, args=args, train_dataset=rows)
            trainer.train()
            cost = {"seconds": clock() - start, "peak_bytes": peak_memory_bytes(trainer.args.device)}
        return cost | {"rate": trainer.args.learning_rate, "log_probs": log_probs(trainer.model, held_out)}


def judge(result: dict[str, Any], before: list[float], rows: Rows) -> dict[str, float]:
    """`loss` is KTO's, with a KL term of 0."""
    rewards = 0.1 * (torch.tensor(result["log_probs"]) - torch.tensor(before))
    good = torch.tensor([row["label"] for row in rows])
    judged = [(str(row["prompt"]), row["label"], reward) for row, reward in zip(rows, rewards.tolist(), strict=True)]
    loss = torch.sigmoid(torch.where(good, -rewards, rewards)).mean().item()
    return reward_figures(judged) | {"loss": loss, "desirable_reward": rewards[good].mean().item()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-5, 6e-5], help="for TRL's trainer")
    parser.add_argument("--ledger", type=Path, default=Path("outputs/kto.jsonl"))
    options = parser.parse_args()
    ledger, held_out = Ledger(options.ledger, options.data), alpaca(options.data)[1]
    before, results = ledger.result(Trial("untrained"))["log_probs"], []
    peers = [("stock" if at else "precomputed", {"learning_rate": rate}) for at, rate in enumerate(options.rates)]
    for method, settings in [("chunks", {}), *peers]:
        result = ledger.result(Trial(method, options.steps, settings))
        results.append(result | (figures := judge(result, before, held_out)))
        cost = f"{result['seconds']:.0f} s, peak {result['peak_bytes'] // 2**20:,} MiB"
        print(f"{method} at {result['rate']:g}: {cost}", *(f"{name} {value:.3f}" for name, value in figures.items()))
    ours, stock = results[0], max(results[1:], key=lambda result: result["reward_accuracy"])
    behind = round(100 * (stock["reward_accuracy"] - ours["reward_accuracy"]), 1)
    leanest, memory = (ours["peak_bytes"] / results[at]["peak_bytes"] for at in (1, -1))
    print(f"{leanest:.2f} of the peak memory of TRL's with a precomputed reference")
    checks = {
        f"{behind} points behind stock's reward accuracy, at most {MOST_POINTS_BEHIND}": behind <= MOST_POINTS_BEHIND,
        f"{memory:.2f} of stock's peak memory, at most {MOST_MEMORY}": memory <= MOST_MEMORY,
    }
    for check, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

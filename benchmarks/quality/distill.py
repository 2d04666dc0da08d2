"""Distilling SmolLM2-360M-Instruct into the 135M: does the divergence fall as far as with TRL's own trainer?

    python -m benchmarks.quality.distill --data DIR

Both trainers get Alpaca's prompts, in fp32 and without activation checkpointing, each in a process of its own. Ours
has 8 chunks and its default rate, and TRL's has the best of --rates. The divergence is KL(student ‖ teacher) for each
token of the starting student's answers to held-out prompts, so that every model is scored on the same text. It comes
from plain logits, and from neither trainer. Exits 1 if the target is missed.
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
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from benchmarks.harness.ledger import Ledger
from chunk_trl import ChunkDistillationConfig, ChunkDistillationTrainer
from chunk_trl.reporting.meter import peak_memory_bytes

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LEAST_SHARE = 0.95
HELD_OUT, PROMPTS_PER_STEP, ANSWER_TOKENS = 32, 4, 32
SCORED = Path("outputs/distill_held_out.pt")  # kept, since it takes the teacher a while


def chats(data: Path) -> list[list[dict[str, str]]]:
    rows = json.loads((data / "alpaca" / "instruction-data.json").read_text())
    texts = sorted({f"{row['instruction']}\n\n{row['input']}".strip() for row in rows})
    random.Random(0).shuffle(texts)
    return [[{"role": "system", "content": "Be helpful."}, {"role": "user", "content": text}] for text in texts]


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32")


@torch.no_grad()
def log_probs(model: Any, ids: Tensor, answer_tokens: int) -> Tensor:
    logits = model.eval()(ids[None, :-1].to(model.device), logits_to_keep=answer_tokens).logits
    return logits[0].log_softmax(-1).cpu()


def score_held_out(data: Path) -> None:
    """Saves each prompt with the starting student's answer, and the teacher's log-probabilities for that answer."""
    tokenizer, teacher, rows = AutoTokenizer.from_pretrained(STUDENT, padding_side="left"), load(TEACHER), []
    prompts = tokenizer.apply_chat_template(
        chats(data)[:HELD_OUT], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    generated = load(STUDENT).generate(**prompts, do_sample=True, top_k=0, max_new_tokens=ANSWER_TOKENS)
    for ids, mask in zip(generated, prompts["attention_mask"], strict=True):
        length = [*ids[len(mask) :].tolist()[:-1], tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1
        own = ids[len(mask) - mask.sum() : len(mask) + length]
        rows.append((own, log_probs(teacher, own, length)))
    SCORED.parent.mkdir(exist_ok=True)
    torch.save(rows, SCORED)


def divergences(model: Any) -> dict[str, Any]:
    sums, tokens = [], 0
    for ids, theirs in torch.load(SCORED):
        mine = log_probs(model, ids, len(theirs))
        sums.append((mine.exp() * (mine - theirs)).sum().item())
        tokens += len(theirs)
    return {"divergence": sum(sums) / tokens, "by_answer": sums}


@dataclass(frozen=True)
class Trial:
    method: str  # "chunks", "stock", or "untrained"
    steps: int = 0
    settings: dict[str, Any] = field(default_factory=dict)

    def run(self, data: Path) -> dict[str, Any]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            if not SCORED.exists():
                pool.submit(score_held_out, data).result()
            return pool.submit(self.measure, data).result()

    def measure(self, data: Path) -> dict[str, Any]:
        if self.method == "untrained":
            return divergences(load(STUDENT))
        settings = {"max_steps": self.steps, "per_device_train_batch_size": PROMPTS_PER_STEP, "bf16": False}
        settings |= {"max_completion_length": ANSWER_TOKENS, "activation_checkpointing": False}
        settings |= {"teacher_model_init_kwargs": {"dtype": "float32"}}
        settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, **self.settings}
        rows = Dataset.from_dict({"prompt": chats(data)[HELD_OUT:]})
        clock = time.perf_counter if torch.cuda.is_available() else time.process_time
        with tempfile.TemporaryDirectory() as folder:
            if self.method == "chunks":
                args = ChunkDistillationConfig(folder, chunk_num=8, **settings)
                trainer = ChunkDistillationTrainer(STUDENT, TEACHER, args, rows)
            else:
                trainer = DistillationTrainer(STUDENT, TEACHER, DistillationConfig(folder, **settings), rows)
            start = clock()
            trainer.train()
            cost = {"seconds": clock() - start, "peak_bytes": peak_memory_bytes(trainer.args.device)}
        return cost | {"rate": trainer.args.learning_rate} | divergences(trainer.model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-5], help="for TRL's trainer")
    parser.add_argument("--ledger", type=Path, default=Path("outputs/distill.jsonl"))
    options = parser.parse_args()
    ledger, falls = Ledger(options.ledger, options.data), []
    before = ledger.result(Trial("untrained"))["divergence"]
    for method, settings in [("chunks", {}), *(("stock", {"learning_rate": rate}) for rate in options.rates)]:
        result = ledger.result(Trial(method, options.steps, settings))
        falls.append(before - result["divergence"])
        cost = f"{result['seconds']:.0f} s, peak {result['peak_bytes'] // 2**20:,} MiB"
        print(f"{method} at {result['rate']:g}: {cost}, divergence from {before:.4f} to {result['divergence']:.4f}")
    met = falls[0] > 0 and falls[0] >= LEAST_SHARE * max(falls[1:])
    print(f"{'met' if met else 'MISSED'}: {falls[0] / max(falls[1:]):.0%} of stock's fall, at least {LEAST_SHARE:.0%}")
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())

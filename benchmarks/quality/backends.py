"""Does a real model learn on every back end? SmolLM2-135M on the first 125 GSM8K rows, as text in blocks of 512.

    python -m benchmarks.quality.backends --data DIR [--steps N]   # one epoch by default; exits 1 if a check fails

llama.cpp's fine-tuning once learned on CUDA and not on the CPU, and no test noticed. Here the loss on a block that no
run trains on must fall, `chunk_num=1` must follow TRL's dense curve, and a GPU's fp32 curves must follow the CPU's.
tests/test_backends.py runs a short form.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROWS, RATE = 125, 1e-4
MOST_GAP_TO_DENSE, MOST_GAP_TO_CPU, LEAST_FALL = 1e-3, 1e-2, 0.02


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    held_out: float

    def gap(self, other: "Curve") -> float:
        pairs = zip([*self.losses, self.held_out], [*other.losses, other.held_out], strict=True)
        return max(abs(mine - theirs) for mine, theirs in pairs)


def gsm8k_text(data: Path) -> tuple[str, str]:
    """The training text, and the rows that follow it."""
    rows = map(json.loads, (data / "gsm8k" / "train.jsonl").read_text().splitlines()[: ROWS + 8])
    lines = [f"{row['question']}\n{row['answer']}" for row in rows]
    return "\n".join(lines[:ROWS]), "\n".join(lines[ROWS:])


def train(texts: tuple[str, str], chunk_num: int | None, cpu: bool, steps: int, block: int) -> tuple[float, Curve]:
    """The held-out loss before, and the curve. No `chunk_num` is TRL's own trainer, with its own packing."""
    AcceleratorState._reset_state(reset_partial_state=True)  # or a process keeps its first device
    settings = {"max_length": block, "max_steps": steps, "num_train_epochs": 1, "per_device_train_batch_size": 1}
    settings |= {"learning_rate": RATE, "train_sampling_strategy": "sequential", "activation_checkpointing": False}
    settings |= {"use_cpu": cpu, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    training, held_out = (Dataset.from_dict({"text": [text]}) for text in texts)
    with tempfile.TemporaryDirectory() as folder:
        if chunk_num is None:
            kind, args = SFTTrainer, SFTConfig(folder, packing=True, packing_strategy="wrapped", **settings)
        else:
            kind, args = ChunkPretrainTrainer, ChunkPretrainConfig(folder, chunk_num=chunk_num, **settings)
        trainer = kind(MODEL, args, train_dataset=training, eval_dataset=held_out)
        trainer.remove_callback(PrinterCallback)
        trainer.eval_dataset = trainer.eval_dataset.select([0])
        before = trainer.evaluate()["eval_loss"] if chunk_num is None else float("nan")
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return before, Curve(losses, trainer.evaluate()["eval_loss"])


def check(texts: tuple[str, str], steps: int = -1, block: int = 512, chunks: int = 8) -> dict[str, bool]:
    before, dense = train(texts, None, True, steps, block)
    checks = {}
    for chunk_num in (1, chunks):
        _, cpu = train(texts, chunk_num, True, steps, block)
        name = f"chunk_num={chunk_num}"
        fell = f"{name}: held-out loss {before:.4f} to {cpu.held_out:.4f} in {len(cpu.losses)} steps"
        checks[fell] = cpu.held_out < (1 - LEAST_FALL) * before
        if chunk_num == 1:
            checks[f"{name}: within {cpu.gap(dense):.1e} of dense"] = cpu.gap(dense) <= MOST_GAP_TO_DENSE
        if torch.cuda.is_available():
            gap = train(texts, chunk_num, False, steps, block)[1].gap(cpu)
            checks[f"{name}: the GPU within {gap:.1e} of the CPU"] = gap <= MOST_GAP_TO_CPU
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--steps", type=int, default=-1)
    options = parser.parse_args()
    checks = check(gsm8k_text(options.data), options.steps)
    for name, met in checks.items():
        print(f"{'met' if met else 'MISSED'}: {name}")
    if not torch.cuda.is_available():
        print("not run: there is no GPU to compare with the CPU")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())

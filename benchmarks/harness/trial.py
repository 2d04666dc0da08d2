"""One training run of one method in a process of its own, with its step times, peak memory and held-out loss."""

import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.harness.jobs import JOBS, Row, held_out_loss


@dataclass(frozen=True)
class Trial:
    job: str
    # "chunks", "widened" (chunks on bf16 weights, computed in fp32), "curlora", "dense", "badam", "lora", or
    # "lora+ends" (with the embedding and the head trained in full)
    method: str
    rate: float | None = None
    seed: int = 0
    steps: int | None = None
    evaluate_at: tuple[int, ...] = ()
    tuning_rows: bool = False  # score the held-out rows that defaults are chosen on, not the reported ones
    counted_steps: int = 0  # the first steps, whose arithmetic is counted, which slows them
    capped: bool = True  # held to the memory of the job's card
    settings: dict[str, Any] = field(default_factory=dict)

    def run(self, data: Path) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", __spec__.name, json.dumps(asdict(self)), str(data), folder]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{self} failed:\n{done.stderr[-3000:]}")
            return json.loads(Path(folder, "result.json").read_text())


class Arithmetic(TorchDispatchMode):
    """Adds up the floating-point operations of the matrix products and of attention."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        packet = torch.ops.aten.addmm if func.overloadpacket is torch.ops.aten.addmm_ else func.overloadpacket
        if packet is torch.ops.aten.mm or packet is torch.ops.aten.addmm:
            self.total += 2 * result.numel() * args[packet is torch.ops.aten.addmm].shape[1]
        elif "scaled_dot_product" in str(packet):  # causal: half of the square, in two products or backward's five
            self.total += (5 if "backward" in str(packet) else 2) * args[0].numel() * args[0].shape[-2]
        return result


class Meter(TrainerCallback):
    """Times each step from the end of the one before, so that data loading and chunk switches are charged too."""

    def __init__(self, held_out: list[Row], evaluate_at: tuple[int, ...], counted_steps: int = 0) -> None:
        self.arithmetic, self.counted_steps = Arithmetic(), counted_steps
        self.held_out, self.evaluate_at = held_out, evaluate_at
        self.seconds: list[float] = []
        self.losses: dict[int, float] = {}
        self.peak_bytes = 0

    def _start(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak that loading or evaluation left
        self.since = time.perf_counter()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        gc.collect()
        gc.freeze()  # BAdam collects at every switch, and should not pay for the imports' objects
        if 0 in self.evaluate_at:
            self.losses[0] = held_out_loss(model, self.held_out)
        self._start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < self.counted_steps:
            self.arithmetic.__enter__()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step <= self.counted_steps:
            self.arithmetic.__exit__(None, None, None)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        self.seconds.append(time.perf_counter() - self.since)
        self.peak_bytes = max(self.peak_bytes, peak)
        if state.global_step in self.evaluate_at:
            self.losses[state.global_step] = held_out_loss(model, self.held_out)
        self._start()


def build_trainer(trial: Trial, rows: list[Row], output_dir: str) -> SFTTrainer:
    job = JOBS[trial.job]
    if trial.capped and torch.cuda.is_available() and (cap := getattr(job, "memory_cap", 0)):
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.mem_get_info()[1]))
    model = job.load(trial.seed)
    settings = {
        "output_dir": output_dir,
        "max_steps": trial.steps or job.steps,
        "per_device_train_batch_size": job.batch_size,
        "train_sampling_strategy": "sequential",
        "learning_rate": trial.rate,
        "seed": trial.seed,
        "bf16": False,
        "activation_checkpointing": False,
        "padding_free": len({len(row["labels"]) for row in rows}) > 1,
        "max_length": None,
        "dataloader_pin_memory": torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        **trial.settings,
    }
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": job.tokenizer()}
    if trial.method in ("chunks", "widened", "curlora"):
        from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, CURLoRAConfig
        from chunk_trl.models import precision

        if trial.method == "widened":
            model, precision.cpu_has_bf16 = model.bfloat16(), lambda: False
        if trial.method == "curlora":
            parts["peft_config"] = CURLoRAConfig(task_type="CAUSAL_LM")
        return ChunkSFTTrainer(model, ChunkSFTConfig(**settings), **parts)
    if trial.method in ("lora", "lora+ends"):
        ends = ["embed_tokens", "lm_head"] if trial.method == "lora+ends" else None
        parts["peft_config"] = LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=ends, task_type="CAUSAL_LM"
        )
    if trial.method == "badam":
        from badam import BlockOptimizer

        adam = torch.optim.AdamW(model.parameters(), lr=trial.rate, weight_decay=0.0, fused=True)
        visit = max(1, (settings["max_steps"] - trial.counted_steps) // model.config.num_hidden_layers)
        blocks = BlockOptimizer(adam, list(model.named_parameters()), switch_block_every=visit, verbose=0)
        parts["optimizers"] = (blocks, None)
    trainer = SFTTrainer(model, SFTConfig(**settings), **parts)
    if trial.method != "dense" and settings["activation_checkpointing"]:
        trainer.add_callback(NoInputGradients())
    return trainer


class NoInputGradients(TrainerCallback):
    """Checkpointing drags backward down to the embedding; undoing that gives a peer its fastest setting."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        model.disable_input_require_grads()


def measure(trial: Trial, data: Path, folder: str) -> dict[str, Any]:
    job = JOBS[trial.job]
    train, held_out = job.rows(data, job.tokenizer())
    random.Random(trial.seed).shuffle(train)
    rows = trial.settings.get("per_device_train_batch_size", job.batch_size)
    train = train[: (trial.steps or job.steps) * rows]
    first = job.held_out_rows if trial.tuning_rows else 0
    meter = Meter(held_out[first : first + job.held_out_rows], trial.evaluate_at, trial.counted_steps)
    trainer = build_trainer(trial, train, folder)
    trainer.add_callback(meter)
    trainer.train()
    return {
        "rate": trainer.args.learning_rate,
        "seconds": meter.seconds,
        "losses": sorted(meter.losses.items()),
        "peak_bytes": meter.peak_bytes,
        "operations": meter.arithmetic.total,
        "weights": trainer.model.num_parameters(),
        "threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    result = measure(Trial(**json.loads(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
    Path(sys.argv[3], "result.json").write_text(json.dumps(result))

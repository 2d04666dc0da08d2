"""For each state store: the time spent waiting on switches, memory over ten cycles, and the memory of a resume.

    python -m benchmarks.memory.stores    # Linux only; exits 1 if a target is missed

Each run is a process of its own, on a random-weight Llama in bf16 with 8 chunks and the assist.
"""

import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, LlamaConfig, PrinterCallback, TrainerCallback

from benchmarks.memory.plan import live_tensor_bytes, tokenizer
from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.reporting.meter import peak_memory_bytes

CHUNKS, MIB = 8, 2**20


def build(folder: str, state: str, width: int, length: int, **settings: Any) -> ChunkSFTTrainer:
    torch.manual_seed(0)
    sizes = dict(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=4, num_attention_heads=4)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=2048, **sizes), dtype=torch.bfloat16)
    rows = Dataset.from_dict({"input_ids": torch.randint(3, 2048, (64, length)).tolist()})
    fixed = dict(use_cpu=True, per_device_train_batch_size=1, activation_checkpointing=False, disable_tqdm=True)
    args = ChunkSFTConfig(folder, chunk_num=CHUNKS, chunk_state=state, **fixed, **{"save_strategy": "no", **settings})
    trainer = ChunkSFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer())
    trainer.remove_callback(PrinterCallback)
    return trainer


def waiting(folder: str, state: str) -> tuple[int, float]:
    """With `chunk_update_interval=auto`, over two cycles or more."""
    trainer = build(folder, state, 192, 1024, max_steps=224 if state == "disk" else 64)
    began = time.perf_counter()
    trainer.train()
    return trainer.chunk_plan.interval, trainer.chunk_wait_seconds / (time.perf_counter() - began)


class _AfterEachCycle(TrainerCallback):
    def __init__(self) -> None:
        self.seen: list[tuple[int, int]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % CHUNKS == 0:
            self.seen.append((live_tensor_bytes(), psutil.Process().memory_info().rss))


def cycles(folder: str, state: str) -> list[tuple[int, int]]:
    gc.freeze()  # spares the count a walk over the imports' objects
    trainer = build(folder, state, 384, 32, max_steps=11 * CHUNKS, chunk_update_interval=1, chunk_order="ascending")
    trainer.add_callback(watch := _AfterEachCycle())
    trainer.train()
    return watch.seen[1:]  # the first cycle fills the store


def peak(folder: str, state: str, resume: bool) -> int:
    saving = dict(save_strategy="steps", save_steps=CHUNKS + 1)
    trainer = build(folder, state, 768, 32, max_steps=CHUNKS + 3, chunk_update_interval=1, **saving)
    trainer.train(f"{folder}/checkpoint-{CHUNKS + 1}" if resume else None)
    return peak_memory_bytes(torch.device("cpu"))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main() -> int:
    disable_progress_bars()
    print(
        "| Store | Visit | Waiting | Tensors, cycles 2 and 11 | RSS, cycles 2 and 11 | Peak RSS, training | Resumed |"
    )
    print("|---" * 7 + "|")
    met = True
    for state in ("reset", "cpu", "disk"):
        with tempfile.TemporaryDirectory() as folder:
            visit, share = apart(waiting, folder, state)
            (tensors, resident), *_, (tensors_after, resident_after) = apart(cycles, folder, state)
            unbroken, resumed = apart(peak, folder, state, False), apart(peak, folder, state, True)
        sizes = f"{tensors / MIB:.1f}, {tensors_after / MIB:.1f} | {resident // MIB}, {resident_after // MIB}"
        print(f"| `{state}` | {visit} | {share:.1%} | {sizes} | {unbroken // MIB} | {resumed // MIB} |", flush=True)
        met &= share < 0.05 and resident_after < 1.03 * resident and resumed < 1.03 * unbroken
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())

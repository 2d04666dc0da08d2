"""Memory on rows with images: the plan beside real runs, and many rows beside few.

    python -m benchmarks.memory.images [--jobs plan rows] [--only WORD]

plan: `sft` takes two steps, and the peak of its tensors is read from torch's CPU allocator. SmolVLM-256M-Instruct is
the real one; the others have random weights, and are narrow enough that the tower is much of the peak.

rows: a tiny SmolVLM trains on 1,000 and on 10,000 rows, each with its own 27 kB of noise, as files, as data URLs and in
Parquet. The figure is the process's peak resident memory. The data URLs train for a whole epoch, the others 20 steps.

Exits 1 if a plan is off by over 10%, or if the many rows take over 10% more.
"""

import argparse
import base64
import contextlib
import gc
import io
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from PIL import Image
from torch.profiler import ProfilerActivity, profile

from benchmarks.memory.plan import GIB, live_tensor_bytes, step_peaks
from chunk_trl import ChunkSFTTrainer, run_recipe
from chunk_trl.launch import run
from chunk_trl.models.vision import Vision
from chunk_trl.reporting.meter import peak_memory_bytes
from tests.seeing import save_seeing

MOST, FEW, MANY = 0.1, 1_000, 10_000
_TEXT = {"hidden_size": 256, "intermediate_size": 768}
_TOWER = {"hidden_size": 192, "intermediate_size": 768}
_QWEN = {
    "kind": "qwen3_vl",
    "text": _TEXT,
    "tower": _TOWER | {"depth": 6, "out_hidden_size": 256, "patch_size": 16},
    "images": {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 512**2}},
}
_GEMMA = {
    "kind": "gemma4",
    "text": _TEXT,
    "tower": _TOWER | {"num_hidden_layers": 6, "patch_size": 16, "pooling_kernel_size": 3},
    "images": {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 70},
}
_ALL = {"train_towers": "all", "activation_checkpointing": False}
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "Qwen3-VL, 4 chunks": (_QWEN, {"chunk_num": 4, "max_steps": 4}),
    "Qwen3-VL, all towers, 4 chunks": (_QWEN, _ALL | {"chunk_num": 4, "max_steps": 4}),
    "Qwen3-VL, LoRA, 2 batches a step": (_QWEN, {"peft_type": "lora", "gradient_accumulation_steps": 2}),
    "Gemma 4": (_GEMMA, {}),
    "Gemma 4, all towers, checkpointing": (_GEMMA, _ALL | {"activation_checkpointing": True}),
    "SmolVLM-256M, CURLoRA": ("HuggingFaceTB/SmolVLM-256M-Instruct", {"peft_type": "curlora", "max_pixels": 512**2}),
}


def noise(count: int, shape: tuple[int, int]) -> Iterator[bytes]:
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
        yield file.getvalue()


def write_rows(folder: Path, layout: str, images: Iterator[bytes]) -> Path:
    row = {"question": "What is this?", "answer": "Noise."}
    if layout == "Parquet":
        table = pa.Table.from_pylist([row | {"image": {"bytes": image, "path": ""}} for image in images])
        pyarrow.parquet.write_table(table, folder / "rows.parquet", row_group_size=100)  # as `datasets` does for images
        return folder / "rows.parquet"
    with (folder / "rows.jsonl").open("w") as file:
        for number, image in enumerate(images):
            if layout == "files":
                (folder / (named := f"{number}.bmp")).write_bytes(image)
            else:
                named = f"data:image/bmp;base64,{base64.b64encode(image).decode()}"
            file.write(json.dumps(row | {"image": named}) + "\n")
    return folder / "rows.jsonl"


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def train(folder: Path, model: str, data: Path, **flags: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        fixed = {"use_cpu": True, "save_strategy": "no", "test_split_size": 0, "disable_tqdm": True}
        run_recipe("sft", model_name_or_path=model, dataset_name=data, output_dir=folder / "run", **fixed | flags)


def planned_and_measured(folder: Path, model: Any, flags: dict[str, Any]) -> tuple[int, int]:
    found, own_train, own_follow, own_inputs = [], ChunkSFTTrainer.train, run.follow_plan, Vision.inputs

    def copied(*arguments: Any) -> dict[str, torch.Tensor]:
        """The processor's pixels lie in NumPy's memory, which the profiler would not count."""
        return {name: tensor.clone() for name, tensor in own_inputs(*arguments).items()}

    def follow(flags: Any, choice: Any) -> None:
        found.append(choice.device_bytes)
        own_follow(flags, choice)

    def profiled(trainer: ChunkSFTTrainer, **options: Any) -> None:
        gc.collect()
        before = live_tensor_bytes()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            own_train(trainer, **options)
        found.append(max(step_peaks(profiler.profiler.kineto_results.events(), before)))

    data = write_rows(folder, "files", noise(16, (300, 400)))
    name = model if isinstance(model, str) else save_seeing(folder / "base", **model)
    with (
        patch.object(run, "follow_plan", follow),
        patch.object(ChunkSFTTrainer, "train", profiled),
        patch.object(Vision, "inputs", copied),
    ):
        train(folder, name, data, **{"per_device_train_batch_size": 2, "max_steps": 2} | flags)
    return found[0], found[1]


def resident(folder: Path, data: Path, steps: dict[str, int]) -> int:
    model = save_seeing(folder / "base")
    train(folder, model, data, max_pixels=16**2, per_device_train_batch_size=32, **steps)
    return peak_memory_bytes(torch.device("cpu"))


def plan(word: str) -> Iterator[float]:
    for name in filter(lambda name: word in name, CASES):
        with tempfile.TemporaryDirectory() as folder:
            planned, measured = alone(planned_and_measured, Path(folder), *CASES[name])
        print(f"{name}: {measured / GIB:.3f} GiB, planned {planned / GIB:.3f}, {planned / measured - 1:+.1%}")
        yield abs(planned / measured - 1)


def _write_noise(folder: Path, layout: str, count: int) -> Path:
    return write_rows(folder, layout, noise(count, (96, 96)))


def rows(word: str) -> Iterator[float]:
    for layout in filter(lambda name: word in name, ("files", "Parquet", "data URLs")):
        peaks, steps = [], {"num_train_epochs": 1} if layout == "data URLs" else {"max_steps": 20}
        for count in (FEW, MANY):
            with tempfile.TemporaryDirectory() as name:
                peaks.append(alone(resident, Path(name), alone(_write_noise, Path(name), layout, count), steps))
        print(f"{layout}: {peaks[0] >> 20} MiB for {FEW:,} rows, and {peaks[1] >> 20} for {MANY:,}")
        yield peaks[1] / peaks[0] - 1


def main() -> None:
    jobs = {"plan": plan, "rows": rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--only", default="", help="the cases that have this in their name")
    options = parser.parse_args()
    sys.exit(max(share for name in options.jobs for share in jobs[name](options.only)) > MOST)


if __name__ == "__main__":
    main()

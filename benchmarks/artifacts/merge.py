"""Peak memory and time of `merge_adapter`, beside PEFT's load, `merge_and_unload` and save.

    python -m benchmarks.artifacts.merge

The model is a Llama of 2.2 GB in bf16 shards of 500 MB, with random weights and LoRA on all its linear layers. Each
merge runs in a process of its own, in turn. Time leaves out the imports, which are the same; memory does not.
Exits 1 unless ours takes at most half of PEFT's memory and no more time.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from chunk_trl import merge_adapter

# TinyLlama-1.1B's shape.
SHAPE = dict(hidden_size=2048, intermediate_size=5632, num_attention_heads=32, num_key_value_heads=4, vocab_size=32000)


def build(folder: Path, layers: int, rank: int) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=layers)).bfloat16()
    model.to_empty(device="cpu")
    # Slices of one draw: a billion fresh numbers would take longer than the benchmark.
    draw = (0.02 * torch.randn(max(weight.numel() for weight in model.parameters()) + 4096)).bfloat16()
    for offset, weight in enumerate(model.parameters()):
        weight.data.copy_(draw[offset : offset + weight.numel()].view_as(weight))
    model.save_pretrained(folder / "base", max_shard_size="500MB")
    model.name_or_path = str(folder / "base")
    adapted = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    adapted.save_pretrained(folder / "adapter")


def with_peft(folder: Path) -> None:
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    PeftModel.from_pretrained(base, folder / "adapter").merge_and_unload().save_pretrained(folder / "peft")


def with_ours(folder: Path) -> None:
    merge_adapter(folder / "adapter", folder / "ours")


def peak_bytes() -> int:
    # On Linux, ru_maxrss starts from the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(who: str, folder: Path) -> None:
    imported, wall, cpu = peak_bytes(), time.perf_counter(), time.process_time()
    {"peft": with_peft, "ours": with_ours}[who](folder)
    times = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    print(json.dumps({**times, "peak": peak_bytes(), "imports": imported}))


def errors(folder: Path, rank: int) -> dict[str, float]:
    """Each result's distance from the sum in fp64, over the update's size, on one weight."""
    name = "model.layers.0.mlp.down_proj"

    def read(place: str, key: str) -> torch.Tensor:
        opened = (safe_open(path, "pt") for path in (folder / place).glob("*.safetensors"))
        return next(file.get_tensor(key) for file in opened if key in set(file.keys())).double()

    first, second = (read("adapter", f"base_model.model.{name}.lora_{side}.weight") for side in "BA")
    update = first @ second * LoraConfig.lora_alpha / rank
    exact = read("base", f"{name}.weight") + update
    return {who: ((read(who, f"{name}.weight") - exact).norm() / update.norm()).item() for who in ("peft", "ours")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu, where the cores are shared")
    parser.add_argument("--scratch", help="a folder on a disk with 7 GB free (default: the system's)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure[0], Path(args.measure[1]))
        return 0

    runs: dict[str, list[dict[str, float]]] = {"peft": [], "ours": []}
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        folder = Path(scratch)
        build(folder, args.layers, args.rank)
        shards = [path.stat().st_size for path in (folder / "base").glob("*.safetensors")]
        for _ in range(args.repeats):
            for who, results in runs.items():
                shutil.rmtree(folder / who, ignore_errors=True)
                command = [sys.executable, __file__, "--measure", who, scratch]
                output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                results.append(json.loads(output.splitlines()[-1]))
        error = errors(folder, args.rank)

    print(f"{sum(shards) / 1e9:.2f} GB in {len(shards)} shards, rank {args.rank}, {torch.get_num_threads()} thread(s)")
    for who, results in runs.items():
        peak, imports = (max(result[key] for result in results) / 2**30 for key in ("peak", "imports"))
        times = ", ".join(f"{result[args.clock]:.1f}" for result in results)
        print(f"{who}: peak {peak:.2f} GiB ({imports:.2f} imports); {args.clock} {times} s; error {error[who]:.2%}")
    memory, speed = (
        statistics.median(run[key] for run in runs["ours"]) / statistics.median(run[key] for run in runs["peft"])
        for key in ("peak", args.clock)
    )
    print(f"ours / peft: memory {memory:.2f} (target 0.5 or less), time {speed:.2f} (target 1 or less)")
    return 0 if memory <= 0.5 and speed <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())

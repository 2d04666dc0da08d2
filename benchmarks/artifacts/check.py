"""How well the check tells good merges of a real model from bad ones.

    python -m benchmarks.artifacts.check [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--load_in_4bit]

Trains CURLoRA for two steps, since a small update is the hard case, and prints the check's two fingerprint rows
for good merges in each dtype and for three wrong ones. Exits 1 if a good merge fails or a wrong one passes.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from chunk_trl import CURLoRAConfig, merge_adapter
from chunk_trl.artifacts.check import findings
from chunk_trl.artifacts.fingerprint import probe
from chunk_trl.artifacts.fingerprint.record import read_fingerprint, record_fingerprint, take_baseline
from chunk_trl.model_folder import files

ROWS = ["Natalia sold 48 clips in April and half as many in May: 72 in all.", "A robe takes 2 + 1 = 3 bolts of fibre."]
# What each does to U. Flipping it pairs its entries with other columns of C and other rows of R.
FAULTS = {"not applied": lambda u: 0 * u, "applied twice": lambda u: 2 * u, "other C and R": lambda u: u.flip(0, 1)}


def train(name: str, four_bit: bool, folder: Path) -> None:
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    options = {"quantization_config": nf4, "device_map": "cpu"} if four_bit else {}
    tokenizer, config = AutoTokenizer.from_pretrained(name), CURLoRAConfig(task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options), config).train()
    baseline = take_baseline(model, tokenizer)
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], config.default_learning_rate)
    for row in ROWS:
        ids = tokenizer(row, return_tensors="pt").input_ids
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    record_fingerprint(model, tokenizer, folder, baseline)


def passes(label: str, adapter: Path, dtype: str) -> bool:
    """Only the fingerprint's rows, and in this process."""
    merged = merge_adapter(adapter, adapter.with_name("merged"), dtype=dtype)
    record = read_fingerprint(merged.folder)
    model = AutoModelForCausalLM.from_pretrained(merged.folder)
    scores = probe.pick(probe.score(model, record["probes"]), record["columns"])
    seen = {"weights": {"dtype": dtype, "quantized": False, "experts": False}, "scores": scores, "changed": {}}
    rows = findings.judge_fingerprint(seen, record, files.read_record(merged.folder / files.MERGE_RECORD))
    print(f"{label}, {dtype} ({merged.rounded_away:.0%} rounded away)")
    for row in rows:
        print(f"    {row.status}  {row.detail}. {row.cause}")
    shutil.rmtree(merged.folder)
    return all(row.status != "fail" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load_in_4bit", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        good, bad = Path(scratch, "good"), Path(scratch, "bad")
        train(args.model, args.load_in_4bit, good)
        right = [passes("good", good, dtype) for dtype in ("float32", "float16", "bfloat16")]
        shutil.copytree(good, bad)
        tensors = load_file(good / "adapter_model.safetensors")
        for label, fault in FAULTS.items():
            changed = {key: fault(tensor) if "curlora_U" in key else tensor for key, tensor in tensors.items()}
            save_file(changed, bad / "adapter_model.safetensors")
            right.append(not passes(label, bad, "bfloat16"))
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())

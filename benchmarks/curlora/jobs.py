"""What the CURLoRA benchmarks share: tokenized rows, one short training run, and a file of finished results."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from chunk_trl.models.adapters.internals import prevent_repacking

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
Row = tuple[list[int], list[int]]  # the prompt's tokens, and the completion's, which are scored


def make_parser(description: str | None, results: Path | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that benchmarks/README.md describes")
    parser.add_argument("--results", type=Path, default=results, help="keeps finished runs, which are not repeated")
    return parser


def remembered(path: Path | None, settings: dict[str, Any], measure: Callable[[], Any]) -> Any:
    """The result saved in `path` for these settings. If there is none, measure and append it."""
    if path is None:
        return measure()
    for line in path.read_text().splitlines() if path.exists() else []:
        if (record := json.loads(line))["settings"] == settings:
            return record["result"]
    result = measure()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps({"format_version": 1, "settings": settings, "result": result}), file=file)
    return result


def load_base(name: str, four_bit: bool = False) -> Any:
    if not four_bit:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=nf4, device_map="cpu")
    prevent_repacking(model)  # so that the untrained model is scored by the same kernel as the trained one
    return model


def tokenize(tokenizer: Any, pairs: Iterable[tuple[str, str]]) -> list[Row]:
    return [(tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]) for prompt, answer in pairs]


def gsm8k(data: Path, tokenizer: Any, split: str, count: int) -> list[Row]:
    records = map(json.loads, (data / "gsm8k" / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()[:count])
    return tokenize(tokenizer, ((record["question"] + "\n", record["answer"]) for record in records))


def summed_loss(model: Any, rows: list[Row]) -> torch.Tensor:
    """The rows go end to end without padding; positions that restart keep them from attending to each other."""
    tokens: list[int] = []
    positions: list[int] = []
    scored: list[int] = []
    for prompt, completion in rows:
        start = len(tokens) + len(prompt)
        scored += range(start, start + len(completion))
        tokens += prompt + completion
        positions += range(len(prompt) + len(completion))
    ids, targets = torch.tensor([tokens]), torch.tensor(scored)
    output = model(input_ids=ids, position_ids=torch.tensor([positions]), logits_to_keep=targets - 1, use_cache=False)
    return cross_entropy(output.logits[0], ids[0, targets], reduction="sum")


def scored_tokens(rows: list[Row]) -> int:
    return sum(len(completion) for _, completion in rows)


@torch.no_grad()
def evaluate(model: Any, rows: list[Row]) -> float:
    model.eval()
    return sum(summed_loss(model, rows[at : at + 2]).item() for at in range(0, len(rows), 2)) / scored_tokens(rows)


def make_optimizer(model: Any, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, weight_decay=0, fused=True)


def take_step(model: Any, optimizer: torch.optim.Optimizer, batch: list[Row]) -> None:
    (summed_loss(model, batch) / scored_tokens(batch)).backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(model: Any, rows: list[Row], batch_size: int, rate: float) -> None:
    """One pass in order, with Trainer's defaults: AdamW, linear decay, no warm-up, gradients clipped at 1."""
    model.train()
    optimizer = make_optimizer(model, rate)
    for at in range(0, len(rows), batch_size):
        optimizer.param_groups[0]["lr"] = rate * (1 - at / len(rows))
        take_step(model, optimizer, rows[at : at + batch_size])

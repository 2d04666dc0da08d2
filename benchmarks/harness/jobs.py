"""The models and rows that the speed and quality benchmarks train on, and an independent held-out loss."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

PLAIN = {  # a trainer's arguments for a quiet run on the CPU
    **{"use_cpu": True, "bf16": False, "activation_checkpointing": False, "save_strategy": "no"},
    **{"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"},
}
Row = dict[str, list[int]]
Rows = Callable[[Path, PreTrainedTokenizerBase], tuple[list[Row], list[Row]]]


def _answered(prompt: list[int], answer: list[int]) -> Row:
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def _blocks(ids: list[int], size: int) -> list[Row]:
    starts = range(0, len(ids) - size + 1, size)
    return [{"input_ids": ids[start : start + size], "labels": ids[start : start + size]} for start in starts]


def gsm8k(data: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Row], list[Row]]:
    def read(name: str) -> list[Row]:
        records = map(json.loads, (data / "gsm8k" / name).read_text().splitlines())
        encode, stop = tokenizer.encode, [tokenizer.eos_token_id]
        return [_answered(encode(row["question"] + "\n"), encode(row["answer"]) + stop) for row in records]

    return read("train.jsonl"), read("test.jsonl")


def gsm8k_packed(data: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Row], list[Row]]:
    def pack(rows: list[Row]) -> list[Row]:
        joined = {key: [token for row in rows for token in row[key]] for key in ("input_ids", "labels")}
        starts = range(0, len(joined["labels"]) - 1023, 1024)
        return [{key: tokens[start : start + 1024] for key, tokens in joined.items()} for start in starts]

    train, held_out = gsm8k(data, tokenizer)
    return pack(train), pack(held_out)


def alpaca(data: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Row], list[Row]]:
    rows = []
    for record in json.loads((data / "alpaca" / "instruction-data.json").read_text()):
        question = [{"role": "user", "content": f"{record['instruction']}\n\n{record['input']}".strip()}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        rows.append(_answered(tokenizer.encode(prompt), tokenizer.encode(record["output"] + tokenizer.eos_token)))
    random.Random(0).shuffle(rows)
    return rows[200:], rows[:200]


def _wikitext(data: Path, tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    texts = ((data / "wikitext2" / name).read_text() for name in ("test.txt", "valid.txt"))
    return [tokenizer.encode(text, verbose=False) for text in texts]


def wikitext(data: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Row], list[Row]]:
    train, held_out = (_blocks(ids, 128) for ids in _wikitext(data, tokenizer))
    random.Random(0).shuffle(held_out)
    return train, held_out


def wikitext_small_vocabulary(data: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[list[Row], list[Row]]:
    """The 2,047 commonest tokens and one id for the rest, so that the embedding does not dwarf a small model."""
    train, held_out = (torch.tensor(ids) for ids in _wikitext(data, tokenizer))
    new_ids = torch.zeros(len(tokenizer), dtype=torch.long)
    new_ids[train.bincount().argsort(descending=True, stable=True)[:2047]] = torch.arange(1, 2048)
    held_out_rows = _blocks(new_ids[held_out].tolist(), 64)
    random.Random(0).shuffle(held_out_rows)
    return _blocks(new_ids[train].tolist(), 64), held_out_rows


@dataclass(frozen=True)
class Job:
    model: str
    rows: Rows
    steps: int
    batch_size: int
    held_out_rows: int = 32
    from_scratch: bool = False

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.model)

    def load(self, seed: int) -> PreTrainedModel:
        torch.manual_seed(seed)
        if not self.from_scratch:
            return AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
        return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=2048, **sizes))


@dataclass(frozen=True)
class ShapeJob:
    """Random bf16 weights of a given shape and random tokens, which need no download."""

    config: LlamaConfig
    length: int
    card_bytes: int = int(23.5 * 2**30)  # a 4090's
    steps: int = 8
    batch_size: int = 1
    held_out_rows: int = 0

    @property
    def memory_cap(self) -> int:
        """What torch may reserve of such a card, beside the CUDA context."""
        return self.card_bytes - 2**29

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"end": 0}, "end")), eos_token="end")

    def rows(self, *_: object) -> tuple[list[Row], list[Row]]:
        ids = torch.randint(1, self.config.vocab_size, (512 * self.length,), generator=torch.Generator().manual_seed(0))
        return _blocks(ids.tolist(), self.length), []

    def load(self, seed: int) -> PreTrainedModel:
        torch.manual_seed(seed)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            return AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)


def _llama(vocabulary: int, width: int, layers: int) -> LlamaConfig:
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    return LlamaConfig(vocab_size=vocabulary, max_position_embeddings=8192, **sizes, **heads)


JOBS: dict[str, Job | ShapeJob] = {
    "llama3-8b": ShapeJob(_llama(128256, 4096, 32), 2048),
    "small-shape": ShapeJob(_llama(1024, 512, 2), 64),
    "gsm8k": Job("HuggingFaceTB/SmolLM2-135M", gsm8k, steps=64, batch_size=2),
    "gsm8k-packed": Job("HuggingFaceTB/SmolLM2-135M", gsm8k_packed, steps=32, batch_size=1),
    "wikitext": Job("distilbert/distilgpt2", wikitext, steps=32, batch_size=2, held_out_rows=24),
    "alpaca": Job("HuggingFaceTB/SmolLM2-360M-Instruct", alpaca, steps=32, batch_size=2, held_out_rows=100),
    "scratch": Job("distilbert/distilgpt2", wikitext_small_vocabulary, 400, 4, held_out_rows=128, from_scratch=True),
}


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: list[Row]) -> float:
    """Mean loss per supervised token through the model's plain forward, row by row."""
    was_training = model.training
    model.eval()
    device = next(model.parameters()).device
    total, count = 0.0, 0
    for row in rows:
        ids, labels = (torch.tensor(row[key], device=device) for key in ("input_ids", "labels"))
        scored = (labels[1:] != -100).nonzero().squeeze(1)
        logits = model(input_ids=ids[None], logits_to_keep=scored, use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits.float(), labels[1:][scored], reduction="sum").item()
        count += len(scored)
    model.train(was_training)
    return total / count

"""Finished runs of tiny models, with random numbers in place of training."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from chunk_trl import CURLoRAConfig
from chunk_trl.artifacts.fingerprint.record import record_fingerprint, take_baseline
from tests.tiny import tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
IDS = torch.arange(3, 259, 9)[None]


@dataclass
class Run:
    folder: Path
    base: str
    model: torch.nn.Module


def chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_base(folder, family="llama", dtype=torch.float32, seed=0, shard="5GB", layers=1, **overrides):
    overrides = {"n_layer" if family == "gpt2" else "num_hidden_layers": layers, **overrides}
    tiny_model(family, seed, **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)


def nudge(model, size, seed=1):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += size * torch.randn(weight.shape, generator=generator)


def finish(model, tokenizer, folder, size, fingerprint=True, **record):
    baseline = take_baseline(model, tokenizer) if fingerprint else None
    nudge(model, size)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if fingerprint:
        record_fingerprint(model, tokenizer, folder, baseline, **{"stop_token_ids": [2], **record})
    return model.eval()


def adapter_run(
    tmp_path,
    config=None,
    *,
    base=None,
    size=0.02,
    loader=AutoModelForCausalLM,
    load=(),
    added=(),
    pad_to=None,
    mean_resizing=False,
    **record,
):
    base = base or save_base(tmp_path / "base")
    model, tokenizer = loader.from_pretrained(base, **dict(load)), AutoTokenizer.from_pretrained(base)
    if added:
        tokenizer.add_tokens(list(added), special_tokens=True)
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=pad_to, mean_resizing=mean_resizing)
    model = get_peft_model(model, config or CURLoRAConfig(r=4, task_type="CAUSAL_LM"))
    return Run(tmp_path / "run", base, finish(model, tokenizer, tmp_path / "run", size, **record))


def full_run(tmp_path, family="llama", dtype=torch.float32, size=0.005):
    base = save_base(tmp_path / "base", family, dtype)
    model = finish(AutoModelForCausalLM.from_pretrained(base), chat_tokenizer(), tmp_path / "run", size)
    return Run(tmp_path / "run", base, model)


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits.float()


def load_whole(folder, loader=AutoModelForCausalLM, **options):
    model, loading = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})

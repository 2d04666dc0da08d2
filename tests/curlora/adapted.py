"""Tiny models with a CURLoRA adapter that has moved away from zero."""

import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from chunk_trl import CURLoRAConfig
from chunk_trl.curlora.export import to_lora
from tests.tiny import tiny_model

IDS = torch.arange(3, 27).reshape(2, 12)


def move(model, adapter="default", seed=1, std=0.05):
    """Stand in for training: give every U of the adapter seeded, non-zero values."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if f"curlora_U.{adapter}." in name:
            parameter.data.copy_(std * torch.randn(parameter.shape, generator=generator))
    return model


def adapted(family="llama", base=None, **settings):
    config = CURLoRAConfig(**{"r": 4, "task_type": "CAUSAL_LM", **settings})
    model = get_peft_model(tiny_model(family) if base is None else base, config)
    return move(model, std=0.05 if config.orthonormal else 5.0).eval()


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def differ(first, second):
    """Far beyond the tolerance of assert_close, so that an adapter which does nothing cannot pass for equal."""
    return (first - second).abs().max() > 1e-3


def named(model, part):
    found = {name: parameter for name, parameter in model.named_parameters() if part in name}
    assert found, f"no parameter's name holds {part}"
    return found


def export(source, destination):
    config, tensors = to_lora(CURLoRAConfig.from_pretrained(source), load_file(source / "adapter_model.safetensors"))
    config.save_pretrained(destination)
    save_file(tensors, destination / "adapter_model.safetensors")
    return config

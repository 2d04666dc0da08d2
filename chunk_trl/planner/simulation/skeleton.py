"""Builds a job's model from its config, with its adapter and quantization, and with fake weights."""

import copy
import math
from functools import partial
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn
from transformers.modeling_utils import set_zero3_state

from chunk_trl.chunking.gradients.sites import compute_dtype
from chunk_trl.chunking.gradients.sliced_layers import LINEAR_LAYERS
from chunk_trl.curlora import CURLoRAConfig
from chunk_trl.models.adapters.targets import aim_adapter
from chunk_trl.models.freezing import freeze_layers
from chunk_trl.models.own_head import has_own_head
from chunk_trl.models.towers import freeze_towers
from chunk_trl.planner.job import Job

_ATTENTION_DROPOUTS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


def build_on_meta(job: Job, on_gpu: bool) -> Any:
    config = copy.deepcopy(job.config)
    if on_gpu:  # its attention kernels drop out without storing the scores; the CPU's, which the trace takes, do not
        for name in filter(partial(hasattr, config), _ATTENTION_DROPOUTS):
            setattr(config, name, 0.0)
    attention = "eager" if job.attention == "eager" else None
    with torch.device("meta"), set_zero3_state():  # the second keeps DeepSpeed from sharding it
        model = job.build(config, dtype=job.dtype, attn_implementation=attention)
        head = model.get_output_embeddings()
        if head is not None and has_own_head(config):
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        linear = [module for module in model.modules() if isinstance(module, LINEAR_LAYERS) and module is not head]
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in job.frozen)
        freeze_towers(model)
        if job.adapter is not None:
            model = get_peft_model(model, _without_data_driven_start(aim_adapter(job.adapter, model)))
        freeze_layers(model, job.freeze_layers)
        if job.bits:
            for layer in linear:
                _quantize(layer, job.bits)
            for weight in model.parameters():
                if weight.requires_grad and not isinstance(job.adapter, CURLoRAConfig):
                    weight.data = weight.data.bfloat16()  # as TRL does on a quantized base
    return model


def make_fake(model: nn.Module) -> None:
    """Under `FakeTensors`: replace every meta tensor, keeping ties."""
    made: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        held = {**vars(module), **dict(module.named_parameters(recurse=False, remove_duplicate=False))}
        for name, old in (held | dict(module.named_buffers(recurse=False, remove_duplicate=False))).items():
            if not (isinstance(old, Tensor) and old.is_meta):
                continue
            if id(old) not in made:
                new = torch.zeros(old.shape, dtype=old.dtype)
                made[id(old)] = old, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made[id(old)][1])


def _without_data_driven_start(adapter: Any) -> Any:
    adapter = copy.deepcopy(adapter)
    adapter.inference_mode, adapter.base_model_name_or_path = False, None
    if isinstance(getattr(adapter, "init_lora_weights", None), str):
        adapter.init_lora_weights = True
    return adapter


def _quantize(layer: Any, bits: float) -> None:
    """A stand-in with the memory of bitsandbytes' layers, so that a plan needs neither it nor a card."""
    shape = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1]
    layer.weight = nn.Parameter(torch.empty(math.ceil(shape.numel() * bits / 8), dtype=torch.uint8), False)
    layer.forward = partial(_Dequantizing.apply, shape)


class _Dequantizing(torch.autograd.Function):
    """Unpacks the whole weight for a moment, once in each direction."""

    @staticmethod
    def forward(ctx: Any, shape: torch.Size, inputs: Tensor) -> Tensor:
        ctx.shape, weight = shape, inputs.new_zeros(shape, dtype=compute_dtype(inputs))
        outputs = weight.new_empty(*inputs.shape[:-1], shape[0])
        torch.mm(inputs.reshape(-1, shape[1]).to(weight.dtype), weight.T, out=outputs.view(-1, shape[0]))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient @ gradient.new_zeros(ctx.shape)

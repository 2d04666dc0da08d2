"""A job's model from its config, with its adapter, its quantization and fake weights, and a made-up batch for it."""

import copy
import inspect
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
from chunk_trl.models.heads import has_own_head
from chunk_trl.models.towers import freeze_layers, freeze_towers, lies_in, resting_towers, spare_encoder_a_graph, towers
from chunk_trl.models.vision import TOKEN_TYPES
from chunk_trl.planner.job import Batch, Job, RowOfImages

_ATTENTION_DROPOUTS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
_TOKEN, _IGNORED = 5, -100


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
        unquantized = towers(model)
        layers = (module for name, module in model.named_modules() if not lies_in(name, unquantized))
        linear = [module for module in layers if isinstance(module, LINEAR_LAYERS) and module is not head]
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in job.frozen)
        freeze_towers(model, resting_towers(model, job.train_towers))
        if job.adapter is not None:
            model = get_peft_model(model, _without_data_driven_start(aim_adapter(job.adapter, model, job.train_towers)))
        freeze_layers(model, job.freeze_layers)
        if job.batch.images:
            spare_encoder_a_graph(model)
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


def _with_images(ids: Tensor, images: RowOfImages) -> dict[str, Tensor]:
    """Opens each row of `ids` with the images' tokens, and gives the tensors that go with them."""
    ids[:, : len(images.ids)] = torch.tensor(images.ids)
    inputs = {}
    for name, one in images.inputs.items():
        if name in TOKEN_TYPES:
            one = nn.functional.pad(one, (0, ids.shape[1] - one.shape[1]))
        shape = (len(ids) * len(one), *one.shape[1:])
        inputs[name] = torch.zeros(shape, dtype=one.dtype) if one.is_meta else torch.cat([one] * len(ids))
    return inputs


def make_inputs(job: Job, model: Any, batch: Batch) -> dict[str, Any]:
    """One token is padding, so that a mask is needed. `model` is the one inside any adapter."""
    rows = batch.rows * job.objective.sequences
    length = max(batch.length, len(batch.images.ids) + 2) if batch.images else batch.length
    ids = torch.full((1, rows * length) if batch.flattened else (rows, length), _TOKEN)
    inputs: dict[str, Any] = {"input_ids": ids, **(_with_images(ids, batch.images) if batch.images else {})}
    needs_mask = rows > 1 and "flash" not in (job.attention or "")
    if not batch.flattened:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][-1, -1] = not needs_mask
    elif needs_mask:
        inputs["position_ids"] = torch.arange(batch.length).repeat(rows)[None]
    if job.objective.fused_head:
        labels = ids.clone()
        labels[:, : int((1 - batch.scored) * ids.shape[1])] = _IGNORED
        return inputs | {"labels": labels, "fused_lm_head": True}
    if not job.objective.labelled:
        return inputs | {"use_cache": False}
    if model.can_generate():
        labels = torch.full((rows, batch.target_length), _TOKEN) if model.config.is_encoder_decoder else ids
        return inputs | {"labels": labels, "use_cache": False}
    by_row = torch.zeros(rows, dtype=torch.long)
    if "start_positions" in inspect.signature(model.forward).parameters:
        return inputs | {"start_positions": by_row, "end_positions": by_row}
    by_token = "TokenClassification" in type(model).__name__
    return inputs | {"labels": torch.zeros_like(ids) if by_token else by_row}

"""The least that a chunked step can cost with stock layers: no trainer, optimizer or engine."""

import time

import torch
from jobs import Row
from transformers import PreTrainedModel

from chunk_trl.chunking.order import forward_order
from chunk_trl.chunking.partition import partition


def floor_seconds(model: PreTrainedModel, rows: list[Row], batch_size: int, chunk_num: int) -> list[float]:
    """Per step: forward, backward down to the chunk, and a product as large as the chunk's weight gradient."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device).requires_grad_(False)
    chunks = partition({name: model.get_parameter(name).shape for name in forward_order(model)}, chunk_num)
    width, seconds = model.config.hidden_size, []
    for step, start in enumerate(range(0, len(rows), batch_size)):
        batch, chunk = rows[start : start + batch_size], chunks[step % chunk_num]
        ids, labels = (torch.tensor([t for row in batch for t in row[key]], device=device) for key in batch[0])
        positions = torch.cat([torch.arange(len(row["labels"]), device=device) for row in batch])
        scored = (labels[1:] != -100).nonzero().squeeze(1)
        lowest = model.get_submodule(chunk[0].name.rpartition(".")[0])
        hook = lowest.register_forward_hook(lambda _, __, output: output.requires_grad_())
        outputs = torch.ones(sum(piece.size for piece in chunk) // width, len(ids), device=device)
        inputs = torch.ones(len(ids), width, device=device)
        began = time.perf_counter()
        logits = model(ids[None], position_ids=positions[None], logits_to_keep=scored, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, labels[1:][scored]).backward()
        (outputs @ inputs)[0, 0].item()
        seconds.append(time.perf_counter() - began)
        hook.remove()
    return seconds

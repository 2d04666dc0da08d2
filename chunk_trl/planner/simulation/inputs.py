"""A batch of made-up tokens, in the form that the job's model and objective take."""

import inspect
from typing import Any

import torch

from chunk_trl.planner.job import Batch, Job

_TOKEN, _IGNORED = 5, -100


def make_inputs(job: Job, model: Any, batch: Batch) -> dict[str, Any]:
    """One token is padding, so that a mask is needed. `model` is the one inside any adapter."""
    rows = batch.rows * job.objective.sequences
    ids = torch.full((1, rows * batch.length) if batch.flattened else (rows, batch.length), _TOKEN)
    inputs: dict[str, Any] = {"input_ids": ids}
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

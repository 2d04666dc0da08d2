"""Finds the head that a task puts on a pretrained backbone."""

from torch import nn
from transformers import PreTrainedModel

from chunk_trl.models.adapted import unwrapped


def task_head(model: nn.Module) -> list[nn.Module]:
    """What a classifier, tagger or span finder has on top of its backbone. A language model has no task head."""
    model = unwrapped(model)
    backbones = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    if not backbones or getattr(model, "get_output_embeddings", lambda: None)() is not None:
        return []
    head = [child for child in model.children() if not isinstance(child, PreTrainedModel | nn.Embedding)]
    # BERT keeps the first layer of its classifier in the backbone, and many checkpoints come without it.
    poolers = (getattr(backbone, "pooler", None) for backbone in backbones)
    return head + [pooler for pooler in poolers if isinstance(pooler, nn.Module)]

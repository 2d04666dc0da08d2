"""A model's head: the one that a task puts on a backbone, and one that must not be tied to the embedding.

Flan-T5, T5 1.1 and mT5 have a head of their own, though transformers' config ties it for the whole T5 family."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from chunk_trl.errors import InputError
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


def keep_own_head(model: Any) -> None:
    """transformers leaves the head apart only if it sees on loading that its values are not the embedding's."""
    base = unwrapped(model)
    if not (isinstance(base, PreTrainedModel) and base.config.is_encoder_decoder):
        return
    if (head := base.get_output_embeddings()) is None:
        return
    if has_own_head(base.config) and is_deepspeed_zero3_enabled():
        raise InputError(
            f"This {base.config.model_type} has a head of its own, and under ZeRO-3 transformers replaces it with the "
            "embedding on loading. Use ZeRO-2."
        )
    if base is model and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False  # or other runtimes would drop the saved head


def has_own_head(config: Any) -> bool:
    """Flan-T5, T5 1.1 or mT5. Built from its config, such a model has a tied head; its checkpoints have not."""
    return config.model_type == "mt5" or not getattr(config, "scale_decoder_outputs", True)

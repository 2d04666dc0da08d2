"""Special tokens that a base was never trained on, such as the end of a turn.

Their rows in the head are near zero, or all but equal to those of other unused tokens. No change to the layers below
can then make the model choose that token, so an adapter has to train those rows too.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from chunk_trl.errors import InputError
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.adapters.internals import add_trainable_tokens
from chunk_trl.models.new_tokens import new_tokens
from chunk_trl.models.split_weights import is_partitioned, whole

# As a share of the median row's length. In SmolLM2-135M, `<|im_end|>` lies 0.015 from its nearest row before
# instruction tuning and 0.145 after; an ordinary word lies 0.5 or more.
NEAR = 0.05
_BLOCK_ROWS = 4096


@torch.no_grad()
def untrained(model: Any, token_ids: Iterable[int]) -> list[int]:
    """Those of the tokens that the model's head cannot tell from another token, or from nothing."""
    head = unwrapped(model).get_output_embeddings()
    if not (isinstance(head, nn.Linear) and head.weight.is_floating_point()) or head.weight.is_meta:
        return []
    with whole(head.weight) as weight, torch.autocast(weight.device.type, enabled=False):
        tokens = sorted({token for token in token_ids if token < len(weight)})
        if not tokens:
            return []
        rows = weight[tokens].float()
        lengths, distances = zip(*(_measure(rows, block.float()) for block in weight.split(_BLOCK_ROWS)), strict=True)
    nearest = torch.cat(distances, dim=1).topk(2, largest=False).values[:, 1]  # the first is the row itself
    near = torch.minimum(nearest, rows.norm(dim=1)) < NEAR * torch.cat(lengths).median()
    return [token for token, is_near in zip(tokens, near.tolist(), strict=True) if is_near]


def _measure(rows: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    return block.norm(dim=1), torch.cdist(rows, block).topk(min(2, len(block)), largest=False).values


def train_untrained(model: Any, tokenizer: Any, token_ids: Iterable[int]) -> None:
    """Let the adapter train the embedding's and the head's rows of the untrained ones, and of all new tokens."""
    config, inner, new = active_config(model), unwrapped(model), new_tokens(tokenizer)
    if config is None or (config.is_prompt_learning and not new):
        return
    embedding, head = inner.get_input_embeddings(), inner.get_output_embeddings()
    # One that the user has the adapter train, whole or by rows, is no plain layer.
    ends = [end for end in (embedding, head) if isinstance(end, nn.Embedding | nn.Linear)]
    if not (tokens := sorted({*untrained(inner, token_ids), *(new if ends else ())})):
        return
    names = {module: name for name, module in inner.named_modules()}
    is_free = getattr(config, "trainable_token_indices", False) is None and len(model.peft_config) == 1
    if is_free and not is_partitioned(ends[-1].weight):
        is_tied = len(ends) == 2 and embedding.weight is head.weight
        add_trainable_tokens(model, tokens if is_tied else {names[end]: list(tokens) for end in ends})
    elif new:
        raise InputError(
            f"This adapter cannot train the rows of new tokens ({_spelt(tokenizer, list(new))}). Use --peft_type "
            f"curlora or lora, or add --lora_modules_to_save {' '.join(names[end].rpartition('.')[2] for end in ends)}."
        )
    else:
        warnings.warn(
            f"The base was never trained on {_spelt(tokenizer, tokens)}, and this adapter cannot train their rows, so "
            f"the model may never learn to stop. Add --lora_modules_to_save {names[head].rpartition('.')[2]}, or "
            "start from the instruction-tuned model.",
            stacklevel=1,
        )


def describe_tokens(model: Any, tokenizer: Any) -> str | None:
    """For the banner: the tokens whose rows the adapter trains."""
    indices = getattr(active_config(model), "trainable_token_indices", None) or []
    tokens = sorted({token for ids in indices.values() for token in ids} if isinstance(indices, dict) else indices)
    return f"the rows of {_spelt(tokenizer, tokens)} train too" if tokens else None


def _spelt(tokenizer: Any, tokens: list[int]) -> str:
    more = f" and {len(tokens) - 4} more" if len(tokens) > 4 else ""
    return ", ".join(map(str, getattr(tokenizer, "tokenizer", tokenizer).convert_ids_to_tokens(tokens[:4]))) + more

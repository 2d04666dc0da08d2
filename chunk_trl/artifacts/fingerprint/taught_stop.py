"""Which token a trainer's rows teach the model to stop on, where no recipe says so."""

from collections import Counter
from typing import Any


def taught_stop(dataset: Any, processor: Any) -> list[int]:
    """The special token that most training rows end in, if they can be read without using them up."""
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        return []
    tokenizer = getattr(processor, "tokenizer", processor)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    special -= {tokenizer.pad_token_id, tokenizer.bos_token_id} - {tokenizer.eos_token_id}
    endings: Counter[int] = Counter()
    for index in range(min(len(dataset), 32)):
        tail = [int(token) for token in dataset[index].get("input_ids", [])[-3:]]
        endings.update([token for token in tail if token in special][:1])
    return [token for token, _ in endings.most_common(1)]

"""What is done to pairs: those that teach nothing are dropped, and the prompt of two answers is computed once.

A pair becomes one row: the prompt, the chosen answer, the rejected answer. The attention mask hides the first answer
from the second, and both take their positions from the end of the prompt, so every log-probability stays what it was.
"""

import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from chunk_trl.data.inspection import counted
from chunk_trl.data.layouts.samples import EMPTY_ANSWER, EQUAL_ANSWERS
from chunk_trl.data.tokenize.encoding import BEYOND_MAX_LENGTH, IGNORED
from chunk_trl.errors import InputError
from chunk_trl.models.adapted import active_config, unwrapped

# Families in which tokens meet only in attention, under the mask and the positions that they are given.
FAMILIES = frozenset(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "granite", "olmo2", "smollm3")) | {
    "gpt2",
    "gpt_neox",
}
_LEAST_SAVING = 0.1  # attention costs more in the longer rows
_PLAIN_INPUTS = {"input_ids", "attention_mask", "labels", "use_cache", "fused_lm_head"}
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def drop_useless_pairs(dataset: Any, name: str, given: int | None, max_length: int | None, keep_end: bool) -> Any:
    """`given` is the number of pairs before TRL dropped those whose prompt fills `max_length`."""
    limit = None if keep_end else max_length
    if not isinstance(dataset, Dataset):
        dropped: Counter[str] = Counter()

        def keep(row: dict[str, Any]) -> bool:
            if fault := _fault(row, limit):
                dropped[fault] += 1
                if dropped[fault].bit_count() == 1:  # A stream may never end, so it is told at each doubling.
                    warnings.warn(
                        f"The {name} stream: {counted(dropped[fault], 'pair')} dropped so far: {fault}.", stacklevel=1
                    )
            return not fault

        return dataset.filter(keep)

    rows = dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]).with_format(None)
    faults = [_fault(row, limit) for row in rows]
    dropped = Counter(filter(None, faults)) + Counter({BEYOND_MAX_LENGTH: (given or 0) - len(faults)})
    told = "; ".join(f"{counted(count, 'pair')} dropped: {fault}" for fault, count in dropped.items())
    if all(faults):
        raise InputError(f"No pair of the {name} data is left at max_length {max_length}. {told}.")
    if dropped:
        warnings.warn(f"The {name} data: {told}.", stacklevel=1)
    return dataset.select(np.flatnonzero([not fault for fault in faults])) if any(faults) else dataset


def _fault(row: dict[str, Any], max_length: int | None) -> str | None:
    prompt, chosen, rejected = (list(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
    if chosen == rejected:
        return EQUAL_ANSWERS
    if not (chosen and rejected):
        return EMPTY_ANSWER
    if not prompt:  # Nothing would predict the first token of either answer.
        return "empty prompt"
    room = len(chosen) + len(rejected) if max_length is None else max_length - len(prompt)
    if room <= 0:
        return BEYOND_MAX_LENGTH
    return f"{EQUAL_ANSWERS} within max_length" if chosen[:room] == rejected[:room] else None


def can_share_prompts(model: Any) -> bool:
    adapter, model = active_config(model), unwrapped(model)
    # These add tokens, or look for some in the row.
    if adapter and (adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)):
        return False
    config = model.config
    stock = type(model).__module__.startswith("transformers.")
    causal = not getattr(config, "use_bidirectional_attention", False)
    return stock and causal and config.model_type in FAMILIES and config._attn_implementation == "sdpa"


class SharedPrompts:
    """Stands in for `model` where TRL scores a batch: the chosen rows, then the rejected ones, padded on the right."""

    def __init__(self, model: Any, config: Any, pad_to_multiple_of: int | None) -> None:
        self.model, self.multiple = model, pad_to_multiple_of or 1
        self.window = getattr(config, "sliding_window", None) or float("inf")

    def __call__(self, **inputs: Any) -> Any:
        if inputs.keys() != _PLAIN_INPUTS:
            return self.model(**inputs)
        ids, labels = inputs["input_ids"], inputs["labels"]
        spans = _spans(ids, inputs["attention_mask"].bool(), labels != IGNORED)
        if spans is None or ids.shape[1] > self.window:
            return self.model(**inputs)
        # A token is fed only if it predicts one. The prompt's last predicts two, so it opens both answers.
        shared, first_end, second_end = (column[:, None] - 1 for column in spans)
        used = first_end + second_end - shared
        width = -(-int(used.max()) // self.multiple) * self.multiple
        if width > (1 - _LEAST_SAVING) * 2 * ids.shape[1]:
            return self.model(**inputs)

        pairs, place = len(used), torch.arange(width, device=ids.device)
        in_second = place >= first_end
        rows = torch.arange(pairs, device=ids.device)[:, None] + pairs * in_second
        positions = torch.where(in_second, place - first_end + shared, place) * (place < used)
        targets = labels[rows, positions + 1].masked_fill(place >= used, IGNORED)
        hidden = in_second[:, :, None] & ((place >= shared) & ~in_second)[:, None, :]
        outputs = self.model(
            input_ids=ids[rows, positions],
            position_ids=positions,
            attention_mask=((place[:, None] >= place) & ~hidden)[:, None],
            shift_labels=targets,
            use_cache=False,
            fused_lm_head=True,
        )
        scored = targets != IGNORED
        where = rows[scored], positions[scored]
        for name in _PER_TOKEN:
            if (values := getattr(outputs, name)) is not None:
                outputs[name] = values.new_zeros(len(ids), ids.shape[1] - 1).index_put(where, values[scored])
        return outputs


def _spans(ids: Tensor, attended: Tensor, scored: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The lengths of each prompt, chosen row and rejected row; None if a pair is not one prompt and two answers."""
    place, lengths = torch.arange(ids.shape[1], device=ids.device), attended.sum(1)
    prompts = lengths - scored.sum(1)
    in_prompt = place < prompts[:, None]
    regular = torch.equal(attended, place < lengths[:, None]) and torch.equal(scored, attended & ~in_prompt)
    same = torch.equal(*torch.where(in_prompt, ids, -1).chunk(2))
    if not (regular and same and bool(((prompts > 0) & (prompts < lengths)).all())):
        return None
    chosen, rejected = lengths.chunk(2)
    return prompts[: len(chosen)], chosen, rejected

"""Drops the tokenized pairs from which DPO can learn nothing, and says how many."""

import warnings
from collections import Counter
from typing import Any

import numpy as np
from datasets import Dataset

from chunk_trl.data.inspection import counted
from chunk_trl.data.layouts.samples import EMPTY_ANSWER, EQUAL_ANSWERS
from chunk_trl.data.tokenize.encoding import BEYOND_MAX_LENGTH
from chunk_trl.errors import InputError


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

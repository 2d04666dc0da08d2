"""Choose the rows to set aside when no held-out data is given."""

import math

import numpy as np

from chunk_trl.errors import InputError

FEWEST_ROWS = 100
SHARE = 0.05
MOST_ROWS = 200


def check_size(size: float | None, eval_dataset_name: str | None) -> None:
    if size and eval_dataset_name:
        raise InputError("Both --eval_dataset_name and --test_split_size name held-out data; remove one.")
    if size is not None and not (0 <= size < 1 or (size >= 1 and float(size).is_integer())):
        raise InputError(f"--test_split_size {size:g}: give a share below 1, a whole number of rows, or 0 for none.")


def choose_held_out(identities: np.ndarray, size: float | None, seed: int, fewest: int = FEWEST_ROWS) -> np.ndarray:
    """A mask over rows. Copies of a row stay together, and neither the order nor the format of a file matters."""
    distinct = np.unique(identities)
    if size is None:
        count = min(round(SHARE * len(distinct)), MOST_ROWS) if len(distinct) >= fewest else 0
    else:
        count = int(size) if size >= 1 else math.ceil(round(size * len(distinct), 9))
        if count >= len(distinct):
            raise InputError(
                f"--test_split_size {size:g} leaves nothing to train on: there are {len(distinct):,} different rows."
            )
    return np.isin(identities, np.random.default_rng(seed).choice(distinct, count, replace=False))

"""Trains on a stream as one endless sequence, so that a resume finds its place also after the stream has run out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from datasets import IterableDataset


class EndlessStream:
    """`Trainer` counts no epochs in a stream. It resumes by skipping batches, and if they run out it starts afresh."""

    train_dataset: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._endless():
            return super().train(*args, **kwargs)  # type: ignore[misc]

    @contextmanager
    def _endless(self) -> Iterator[None]:
        once = self.train_dataset
        if isinstance(once, IterableDataset):
            self.train_dataset = once.repeat(None)
        try:
            yield
        finally:
            self.train_dataset = once

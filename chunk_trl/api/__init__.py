"""The commands as functions: keywords in, a result out, and the process left as it was found."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from chunk_trl.console import bars_only_on_a_screen
from chunk_trl.launch.device import release_memory
from chunk_trl.models.unasked import unused_packages_quiet


class Result(SimpleNamespace):
    """Its attributes are the keys of the command's `--json`, and it prints as the command's page."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "page"}

    def __repr__(self) -> str:
        return self.page


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Put back what flags, trainers and accelerate set for a whole process, as a command's own process would end."""
    with ExitStack() as undo:
        undo.callback(release_memory)
        # accelerate keeps these for all its instances, and refuses a second trainer whose precision is another.
        states = (state._shared_state for state in (AcceleratorState, GradientState, PartialState))
        for mapping in (os.environ, *states):
            undo.callback(_restore, mapping, dict(mapping))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(cards))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(
            torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=only_warns
        )
        for owner, name in _switches():
            undo.callback(setattr, owner, name, getattr(owner, name))
        log = logging.getLogger("transformers")
        undo.callback(log.setLevel, log.level)
        undo.enter_context(bars_only_on_a_screen())
        undo.enter_context(unused_packages_quiet())
        yield


def _restore(mapping: Any, before: dict[str, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    mapping.update(before)


def _switches() -> list[tuple[object, str]]:
    """Those of `full_determinism` and `tf32`. torch 2.9 has a new one for TF32, and refuses a mix with the old."""
    backends = torch.backends
    tf32 = [(backends.cuda.matmul, "allow_tf32"), (backends.cudnn, "allow_tf32")]
    if hasattr(backends, "fp32_precision"):
        tf32 = [(backends, "fp32_precision")]
    return [(backends.cudnn, "deterministic"), (backends.cudnn, "benchmark"), *tf32]

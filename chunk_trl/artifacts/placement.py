"""Where a finished model's weights go for inference: on the card if they fit, else streamed to it, else on the CPU.

The check's fresh process uses this file, hence the relative imports.
"""

import gc
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from ..model_folder.mapped_pages import LARGE_BYTES, PageLimit
from ..model_folder.working_copies import loading_to_disk
from ..models.card_kernels import suit_kernels_to_card
from ..planner.host import host_memory

WORKING_BYTES = 2**30  # of each card, for activations and the cache of keys and values
_MOST_PINNED = 0.6  # of the host's free memory. More than that streams from the model's own files.

Room = tuple[int, ...]
"""The bytes of weights that each card can take. Empty without a card."""


def free_room(config: Any, *, scoring: bool, models: int = 1) -> Room:
    """For each of so many models. Scoring needs as much again as an fp32 head: for that head, or for many logits."""
    text = config.get_text_config()
    head = 4 * getattr(text, "vocab_size", 0) * getattr(text, "hidden_size", 0)
    if torch.cuda.is_initialized():
        gc.collect()  # an earlier model or trainer is full of reference cycles
        torch.cuda.empty_cache()
    free = (torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count()))
    return tuple(max(0, size - WORKING_BYTES - scoring * head) // models for size in free)


def device_map(size: int, room: Room) -> dict[str, Any]:
    """The options of `from_pretrained` that keep so many bytes of weights on the cards, or none if they do not fit."""
    if roomy := [card for card, spare in enumerate(room) if size <= spare]:
        return {"device_map": {"": roomy[0]}}
    if size + len(room) * WORKING_BYTES <= sum(room):  # no layer is split, so each card has some left over
        return {"device_map": "auto", "max_memory": dict(enumerate(room))}
    return {}


def load_placed(
    loader: Any,
    folder: Path,
    size: int,
    room: Room,
    *,
    finish: Callable[[Any, dict[str, Any]], Any] = lambda model, report: model,
    frugal: bool = False,
    **options: Any,
) -> tuple[Any, dict[str, Any], str | None]:
    """Load a model whose weights take `size` bytes. Returns it, transformers' report, and a note if it did not fit.

    Args:
        finish: gets the model and the report while the weights are ordinary tensors, and may put an adapter on.
        frugal: keep little of a large model in the host's memory, even if that has room.
        options: those of `from_pretrained`.
    """
    suit_kernels_to_card()
    options = {"output_loading_info": True, "use_kernels": False, "device_map": "cpu"} | options
    if on_cards := device_map(size, room):
        model, report = loader.from_pretrained(folder, **options | on_cards)
        return finish(model, report), report, None

    free = min(psutil.virtual_memory().available, host_memory())
    is_large = sys.platform == "linux" and size >= LARGE_BYTES and (frugal or size > free / 2)
    # Weights stay mapped from their files. What transformers has to convert, such as experts, goes to nameless ones.
    spills = is_large and os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 1.1 * size
    with loading_to_disk(folder) if spills else nullcontext(PageLimit() if is_large else None) as limit:
        model, report = loader.from_pretrained(folder, **options)
    model = finish(model, report)
    too_large = f"The weights take {size / 2**30:.1f} GiB and the GPU has room for {max(room, default=0) / 2**30:.1f}"
    if room and not getattr(model, "hf_quantizer", None) and _stream(model, room, folder, free):
        return model, report, f"{too_large}, so layers are fetched from the host as they run."
    if limit and frugal:
        limit.attach(model, read_only=True)
    return model, report, f"{too_large}, so the model runs on the CPU, which is slow." if room else None


def _stream(model: Any, room: Room, folder: Path, free_on_host: int) -> bool:
    """Keep the top layers on the roomiest card, and stream the rest. False if even that does not fit."""
    # These import PEFT, which takes time, and which the check does without if it can.
    from ..chunking.offload.settings import OffloadSettings
    from ..chunking.streaming.stream import stream_weights
    from ..chunking.streaming.units import CPU, beyond, find_units

    sizes = [unit.size for unit in find_units(model)]
    always_there = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) - sum(sizes)
    in_use_and_next = sum(sorted(sizes[1:])[-2:])  # the first is the embedding, which is looked up on the host
    if (kept := max(room) - always_there - in_use_and_next) < 0:
        return False
    pins = sum(sizes[: beyond(sizes, kept)]) < _MOST_PINNED * free_on_host and OffloadSettings.read().pin_memory
    card = torch.device("cuda", room.index(max(room)))
    stream_weights(model, CPU, card, folder, OffloadSettings(pin_memory=pins), kept)
    model.to(card)
    return True

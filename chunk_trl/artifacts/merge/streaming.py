"""Merge LoRA from disk to disk. Memory holds the adapter and one block of one weight, whatever the model's size.

Where the adapter is on fused experts, it also holds the update of one such weight.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from chunk_trl.artifacts.merge.adapter import embedding_name
from chunk_trl.artifacts.merge.edits import DoesNotFit, Edit
from chunk_trl.errors import InputError
from chunk_trl.model_folder import naming, shards
from chunk_trl.model_folder.shards import Planned, Stored
from chunk_trl.models.towers import lies_in, towers

_UNCHANGED = Edit()


def squared_norm(values: torch.Tensor) -> float:
    flat = values.reshape(-1)
    return torch.dot(flat, flat).item()


def cast(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    stored = values.to(dtype)
    if dtype == torch.float16 and values.dtype != dtype and stored.isinf().any() and not values.isinf().any():
        raise InputError(f"{name} has values too large for float16; merge with --dtype bfloat16 or --dtype float32.")
    return stored


@dataclass
class Rounding:
    """Sums of squares over the weights that the adapter changes."""

    update: float = 0.0
    error: float = 0.0

    def count_error(self, exact: torch.Tensor, stored: torch.Tensor) -> None:
        if stored.dtype != exact.dtype:
            self.error += squared_norm(stored.float().sub_(exact))

    @property
    def lost(self) -> float:
        """The rounding error's norm over the update's: 0 if it is stored exactly, 1 if nothing of it can be told."""
        return min(1.0, math.sqrt(self.error / self.update)) if self.update > 0 else 0.0


def _mean_row(source: Stored) -> torch.Tensor:
    """What `resize_token_embeddings` starts a new row at. PEFT does not always save the rows that stayed so."""
    blocks = (source.read(a * width, b * width).view(-1, width) for a, b, width in shards.row_blocks(source.shape))
    return torch.stack([block.float().sum(0) for block in blocks]).sum(0) / source.shape[0]


def _base_rows(source: Stored | None, edit: Edit, first: int, end: int, width: int) -> torch.Tensor:
    if edit.values is not None:
        return edit.values.reshape(-1, width)[first:end].clone()
    assert source is not None
    held = source.shape[0] if source.shape else 1
    block = source.read(min(first, held) * width, min(end, held) * width).view(-1, width)
    if end <= held:
        return block
    return torch.cat([block.float(), _mean_row(source).expand(end - first - len(block), width)])


def _blocks(
    name: str, shape: tuple[int, ...], source: Stored | None, edit: Edit, dtype: torch.dtype, rounding: Rounding
) -> Iterator[torch.Tensor]:
    if edit.left is not None and edit.right is not None:
        # The product's squared norm, from two rank-by-rank matrices.
        rounding.update += ((edit.left.T @ edit.left).double() * (edit.right @ edit.right.T)).sum().item()
    delta = None if edit.delta is None else edit.delta()
    for first, end, width in shards.row_blocks(shape):
        block = _base_rows(source, edit, first, end, width)
        if edit is _UNCHANGED or not block.is_floating_point():
            yield cast(name, block, dtype)
            continue
        block = block.float()
        trained = edit.left is not None or delta is not None
        if edit.values is not None and source is not None and source.shape == shape:
            change = squared_norm(block - source.read(first * width, end * width).view(-1, width))
            rounding.update += change
            trained |= change > 0
        if edit.left is not None and edit.right is not None:
            block.addmm_(edit.left[first:end], edit.right)
        if delta is not None:
            rounding.update += squared_norm(delta[first:end])
            block += delta[first:end].reshape(-1, width)
        if edit.indices is not None and edit.rows is not None:
            inside = (edit.indices >= first) & (edit.indices < end)
            rows, indices = edit.rows[inside].float(), edit.indices[inside] - first
            rounding.update += squared_norm(rows - block[indices])
            block[indices] = rows
            trained |= bool(inside.any())
        stored = cast(name, block, dtype)
        if trained:
            rounding.count_error(block, stored)
        yield stored


def _equal(first: Stored, second: Stored) -> bool:
    spans = [(start * width, end * width) for start, end, width in shards.row_blocks(first.shape)]
    return first == second or (
        first.shape == second.shape and all(torch.equal(first.read(*span), second.read(*span)) for span in spans)
    )


def _resolve_ties(model: Any, sources: dict[str, Stored], edits: dict[str, Edit]) -> set[str]:
    """The tied names that need not be written. If the adapter parts a tied pair, the config stops tying them."""
    ties: dict[str, str] = model.all_tied_weights_keys
    for follower, leader in ties.items():
        if follower in sources:
            sources.setdefault(leader, sources[follower])
    for follower, leader in ties.items():
        if leader in sources:
            sources.setdefault(follower, sources[leader])

    def still_tied(follower: str, leader: str) -> bool:
        edit = edits.get(leader, _UNCHANGED)
        same_base = edit.values is not None or leader not in sources or _equal(sources[follower], sources[leader])
        return same_base and edit.same_as(edits.get(follower, _UNCHANGED))

    if all(still_tied(*pair) for pair in ties.items()):
        return set(ties)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return set()


def stored_edits(
    model: Any, checkpoint: dict[str, Stored], layout: naming.Layout, edits: dict[str, Edit]
) -> dict[str, Edit] | None:
    """The edits of weights that the loader makes from several keys, by key. None if they cannot be taken apart."""

    @lru_cache(maxsize=1)
    def parts(name: str) -> dict[str, torch.Tensor]:
        return naming.as_stored(model, name, edits[name].delta())  # type: ignore[misc]

    by_key: dict[str, Edit] = {}
    for name in layout.made.intersection(edits):
        if edits[name].delta is None or edits[name].values is not None:
            return None
        shapes = {key: checkpoint[key].shape for key, made in layout.converted.items() if made == name}
        expected = naming.as_stored(model, name, model.get_parameter(name).detach())
        if shapes != {key: part.shape for key, part in expected.items()}:
            return None
        by_key |= {key: Edit(delta=partial(lambda name, key: parts(name)[key], name, key)) for key in shapes}
    return by_key


def merge_streaming(
    model: Any,
    checkpoint: dict[str, Stored],
    layout: naming.Layout,
    edits: dict[str, Edit],
    dtype: torch.dtype,
    folder: Path,
    *,
    as_base: bool,
) -> Rounding:
    """Write the weights and the config of `model`, a skeleton, to `folder`.

    `edits` includes those of `stored_edits`. `as_base` says that the model is of the base's own class, and so gets
    all of the base's keys.
    """
    rounding = Rounding()
    sources = {name: checkpoint[key] for name, key in layout.direct.items()}
    omitted = _resolve_ties(model, sources, edits).difference(layout.direct if as_base else ()) | layout.made
    untouched = [part for part in towers(model) if not any(lies_in(name, [part]) for name in edits)]
    usual = shards.commonest_dtype(checkpoint.values())
    vocabulary = model.get_input_embeddings().weight.shape[0]
    prefix, embedding = f"{model.base_model_prefix}.", embedding_name(model)

    def planned(name: str, key: str, shape: tuple[int, ...], source: Stored | None, edit: Edit) -> Planned:
        held = source.dtype if source is not None else edit.values.dtype  # type: ignore[union-attr]
        # A base in 16 bits keeps a few sensitive weights, such as a router's, in fp32 on purpose.
        kept = not held.is_floating_point or (source is not None and held.itemsize > usual.itemsize)
        out = held if kept or lies_in(name, untouched) else dtype
        return Planned(key, out, shape, partial(_blocks, key, shape, source, edit, out, rounding))

    tensors = [Planned.copy_of(key, checkpoint[key]) for key in layout.unused if as_base]
    for key in sorted(layout.converted, key=layout.converted.__getitem__):  # the parts of one weight together
        part = checkpoint[key]
        tensors.append(planned(layout.converted[key], key, part.shape, part, edits.get(key, _UNCHANGED)))
    for name, weight in model.state_dict().items():
        source, edit, shape = sources.get(name), edits.get(name, _UNCHANGED), tuple(weight.shape)
        if name in omitted:
            continue
        if edit.values is None:
            if source is None and any(re.search(pattern, name) for pattern in naming.may_be_absent(model)):
                continue
            if source is None:
                raise DoesNotFit(f"neither it nor the adapter holds {name} (a new layer must be in modules_to_save)")
            resized = source.shape[1:] == shape[1:] and shape[:1] == (vocabulary,)
            if source.shape != shape and not resized:
                raise DoesNotFit(f"its {name} is {source.shape}, and the trained model's is {shape}")
        # Keep the base's own spelling, which other runtimes expect. Under a new head, give every key the same prefix.
        key = layout.direct.get(name, name)
        if not as_base and key.removeprefix(prefix) == name.removeprefix(prefix):
            key = name
        elif name not in layout.direct and naming.usual_key(model, embedding) == layout.direct.get(embedding):
            key = naming.usual_key(model, name)  # a head that is no longer tied
        tensors.append(planned(name, key, shape, source, edit))
    shards.write_checkpoint(folder, tensors)
    model.config.dtype = dtype
    for part in model.config.sub_configs:
        if (sub_config := getattr(model.config, part, None)) is not None:
            sub_config.dtype = dtype
    model.config.save_pretrained(folder)
    return rounding

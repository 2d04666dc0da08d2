"""From tokenized rows that name their images to a batch with the pixels, which exist only for as long as it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from torch import Tensor

from chunk_trl.data.readers.pictures import EXTRACTED, Picture
from chunk_trl.data.readers.records import BadRow
from chunk_trl.data.tokenize.images import DETAILS, FILES, pictures_of
from chunk_trl.errors import InputError, RunError
from chunk_trl.models.vision import Vision

_visions: dict[str, Vision] = {}


def keep_with(vision: Vision, *sides: Any) -> None:
    """The planner and the trainer are given only the rows, whose description survives `select` and `map`."""
    _visions[name := f"Images for processor {id(vision)}"] = vision
    for rows in sides:
        if rows is not None:
            rows.info.description = name


def vision_of(rows: Any) -> Vision | None:
    """The processor that these rows were tokenized for. None if they have no images."""
    if DETAILS not in (getattr(rows, "column_names", None) or ()):
        return None
    if (vision := _visions.get(rows.info.description)) is None:
        raise InputError("These rows name images, but were not tokenized in this process. Read them with `read_data`.")
    return vision


def image_files(*sides: Any) -> list[str]:
    """The user's files among the images of these rows, as far as the rows are no stream."""
    tables = (rows for rows in sides if isinstance(rows, Dataset) and FILES in rows.column_names)
    return sorted({file for rows in tables for row in rows[FILES] for file in row if not file.endswith(EXTRACTED)})


@dataclass(frozen=True)
class Shown:
    """The images of each sequence of a batch."""

    vision: Vision
    pictures: Sequence[Sequence[Picture]]

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        try:
            opened = {picture: picture.open() for picture in {each for row in self.pictures for each in row}}
        except BadRow as problem:
            raise RunError(f"While the model ran, {problem}. Put it back, and resume.") from None
        return self.vision.inputs(ids, [[opened[picture] for picture in row] for row in self.pictures])


SHOWN = "shown"


@dataclass(frozen=True)
class ImageCollator:
    """Adds the images to the batch of a collator for tokens. With `names_images`, it also lists them as `SHOWN`."""

    for_tokens: Callable[[list[Any]], dict[str, Any]]
    vision: Vision
    names_images: bool = False

    def __call__(self, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
        batch = self.without_pixels(rows)
        shown = batch[SHOWN] if self.names_images else batch.pop(SHOWN)
        return batch | shown.inputs(batch["input_ids"])

    def without_pixels(self, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
        batch = self.for_tokens(rows)
        sequences = len(batch["input_ids"]) // len(rows)  # those of pairs are the chosen ones, then the rejected
        return batch | {SHOWN: Shown(self.vision, list(map(pictures_of, rows)) * sequences)}


def without_pixels(collator: Any) -> Any:
    return collator.without_pixels if isinstance(collator, ImageCollator) else collator

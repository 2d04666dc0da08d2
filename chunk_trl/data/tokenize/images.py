"""The tokens of one conversation's images, and the two columns by which a tokenized row names them."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from datasets import List, Value

from chunk_trl.data.layouts.images import PLACEHOLDER, pictures_in, words_of
from chunk_trl.data.layouts.samples import Chat, Raw, Sample
from chunk_trl.data.readers.pictures import Picture
from chunk_trl.data.readers.records import BadRow, Drop, quoted
from chunk_trl.errors import InputError
from chunk_trl.models.vision import Expansion, Vision

# The files are apart, since where an image lies is no part of the data.
DETAILS, FILES = "image_details", "image_files"
IMAGE_FEATURES = {
    DETAILS: List({"digest": Value("string")} | dict.fromkeys(("width", "height", "tokens"), Value("int32"))),
    FILES: List(Value("string")),
}
_RUN = re.compile(r"(<[^<>\s]+>|\[IMG\])\1{3,}")
_Read = TypeVar("_Read")
IMAGE_CUT_OFF = "max_length would cut an image off from its answer"


class HasImages(InputError):
    """A row has images, and the processor is not loaded."""


def with_vision_if_needed(read: Callable[[Any], _Read], load: Callable[[], Any] | None) -> _Read:
    """Read data as text, and if a row turns out to have an image, from the start again with what `load` gives."""
    try:
        return read(None)
    except HasImages:
        assert load
    return read(load())


def pictures_of(row: Mapping[str, Any]) -> list[Picture]:
    named = zip(row.get(DETAILS, ()), row.get(FILES, ()), strict=True)
    return [Picture(details["digest"], file) for details, file in named]


def image_spans(ids: list[int], expansions: Iterable[Expansion]) -> list[range]:
    """Where the images' tokens are, for as many of the first as `ids` holds."""
    spans = [range(0)]
    for own in (image.ids for image in expansions):
        starts = (at for at in range(spans[-1].stop, len(ids)) if ids[at] == own[0])
        if (start := next((at for at in starts if ids[at : at + len(own)] == own), None)) is None:
            break
        spans.append(range(start, start + len(own)))
    return spans[1:]


def shortened(text: str) -> str:
    """For people to read: a run of one image token is written once, with its count."""
    return _RUN.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1]):,})", text)


class RowImages:
    """Decodes each image once, so that a broken one is found now. Raises `BadRow`."""

    def __init__(self, vision: Vision | None, sample: Sample) -> None:
        messages = sample.messages if isinstance(sample, Chat) else []
        self.vision, self.pictures = vision, pictures_in(messages)
        if self.pictures and vision is None:
            raise HasImages("A row of the stream has an image, and none of its first rows had. Put such a row first.")
        self.sizes = [picture.open().size for picture in self.pictures]
        self.expansions: list[Expansion] = []
        if vision is None:
            return
        text = sample.prompt + sample.answer if isinstance(sample, Raw) else " ".join(map(words_of, messages))
        if stray := next((token for token in (PLACEHOLDER, vision.token) if token in text), None):
            raise BadRow(f"{stray} stands for an image that the row does not have; give one, or remove it")
        for picture, (width, height) in zip(self.pictures, self.sizes, strict=True):
            try:
                self.expansions.append(vision.expansion((width, height)))
            except (ValueError, ZeroDivisionError) as error:
                problem = f"the model's processor refuses {picture}, of {width} by {height} pixels"
                raise BadRow(f"{problem}: {quoted(error, 200)}") from None

    def require_all_in(self, rendered: str) -> None:
        if self.vision and rendered.count(self.vision.token) != len(self.pictures):
            raise BadRow(
                f"the chat template writes {self.vision.token} {rendered.count(self.vision.token)} times for "
                f"{len(self.pictures)} images; give the model's own template in --chat_template_path"
            )

    def expand(self, rendered: str, start: int = 0, end: int | None = None) -> str:
        """This stretch of a rendered conversation, with each image's token replaced as the processor would."""
        if not self.vision:
            return rendered[start:end]
        first, *rest = rendered[start:end].split(self.vision.token)
        following = self.expansions[rendered.count(self.vision.token, 0, start) :]
        return first + "".join(image.text + text for image, text in zip(following, rest, strict=False))

    def keep_whole(self, ids: list[int], start: int, end: int) -> int:
        """The `end` of a cut, moved back to before any image that it would go through."""
        spans = image_spans(ids, self.expansions)
        if spans and spans[0].start < start:
            raise Drop(IMAGE_CUT_OFF, len(ids))
        return next((span.start for span in spans if end in span), end)

    def masked(self, ids: list[int], ignored: int) -> list[int]:
        """No model writes an image, so its tokens have no label even where the whole row has."""
        for span in image_spans(ids, self.expansions):
            ids = ids[: span.start] + [ignored] * len(span) + ids[span.stop :]
        return ids

    def columns(self, ids: list[int]) -> dict[str, list[Any]]:
        shown = list(zip(self.pictures, self.sizes, image_spans(ids, self.expansions), strict=False))
        details = [
            {"digest": picture.digest, "width": width, "height": height, "tokens": len(span)}
            for picture, (width, height), span in shown
        ]
        return {DETAILS: details, FILES: [picture.file for picture, _, _ in shown]} if self.vision else {}

"""A model's processor, as far as it concerns images: the tokens that stand for one, and the tensors beside them.

The check's fresh process uses this file too, hence the relative imports.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers.utils import cached_file

from ..errors import InputError
from ..model_folder import files

if TYPE_CHECKING:
    from PIL.Image import Image

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the budgets that Gemma 4 was trained with
_SIZES_KEPT = 4096
_PART = "image_processor"  # of processor_config.json
_ONLY_SHAPES = {"do_rescale": False, "do_normalize": False, "resample": 0}


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split()).partition(" Check out")[0].rstrip(".")
        more = ", and install torchvision from where your torch came" if "torchvision" in reason.lower() else ""
        raise InputError(f"Images need an extra: run `pip install 'chunk-trl[images]'`{more}. ({reason}.)") from error


def takes_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


@dataclass(frozen=True)
class Expansion:
    """What takes the place of one image's placeholder. `ids` are without white space at the ends of `text`."""

    text: str
    ids: list[int]


class Vision:
    """Wraps a transformers processor. Text is tokenized elsewhere, so only the images go through it."""

    def __init__(self, processor: Any, saved: dict[str, dict[str, Any]] | None = None) -> None:
        self.processor, self.token = processor, str(processor.image_token)
        self._files = saved or {}
        self._expansions: dict[tuple[int, int], Expansion] = {}

    @classmethod
    def load(cls, name: str | Path, **hub_options: Any) -> "Vision":
        """With Pillow's back end, so that the pixels are the same whether or not torchvision is installed."""
        saved = {}
        for file in files.PROCESSOR:
            with suppress(OSError):
                if path := cached_file(name, file, revision=hub_options.get("revision")):
                    saved[file] = files.read_json(Path(path))
        named = next((content["processor_class"] for content in saved.values() if "processor_class" in content), "")
        with needing_the_extra():
            processor = _load_processor(getattr(transformers, named, None), name, backend="pil", **hub_options)
        if not (hasattr(processor, _PART) and getattr(processor, "image_token", None)):
            raise InputError(f"{name} has no processor for images. Copy {files.PROCESSOR[0]} from the model's repo.")
        if "cross_attention_mask" in processor.model_input_names:
            raise InputError(f"{name} sees images by cross-attention, and only those that become tokens can train.")
        return cls(processor, saved)

    @property
    def settings(self) -> dict[str, Any]:
        return self.processor.image_processor.to_dict()

    def limit_pixels(self, most: int) -> None:
        """Lower the processor's own settings until no image, with all its tiles, has more pixels."""
        own = self.processor.image_processor
        changes, fewest = _within(most, self.settings, getattr(self.processor, "spatial_merge_size", 1))
        fewest = fewest or self._process([[_blank((2048, 2048))]], **_ONLY_SHAPES)["pixel_values"].numel() // 3
        if most < fewest:
            raise InputError(
                f"--max_pixels is {most:,}, and this model cannot be held below {fewest:,} pixels an image. "
                f"Give --max_pixels {fewest} or more."
            )
        self.processor.image_processor = type(own).from_dict(self.settings | changes)
        self._expansions.clear()
        for saved in (self._files.get(files.PROCESSOR[0]), self._files.get(files.PROCESSOR[1], {}).get(_PART)):
            if saved is not None:
                saved |= changes
                for older in ("min_pixels", "max_pixels") if "size" in changes else ():  # these would win over `size`
                    saved.pop(older, None)

    def most_tokens(self) -> int | None:
        """Of one image, for the families whose limit a server must be told."""
        settings = self.settings
        if "merge_size" in settings and (area := (settings.get("size") or {}).get("longest_edge")):
            return area // (settings["patch_size"] * settings["merge_size"]) ** 2
        return settings.get("max_soft_tokens")

    def save(self, folder: Path) -> None:
        """The files that it was loaded from, with the limit. The processor's own saving would replace the tokenizer."""
        for name, content in self._files.items():
            files.write_json(folder / name, content)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """Of an image of this width and height. Raises `ValueError` for a shape that the processor refuses."""
        if size not in self._expansions:
            if len(self._expansions) == _SIZES_KEPT:
                self._expansions.clear()
            tokenizer, ids = self.processor.tokenizer, self._process([[_blank(size)]], **_ONLY_SHAPES)["input_ids"][0]
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._expansions[size] = Expansion(text, tokenizer.encode(text.strip(), add_special_tokens=False))
        return self._expansions[size]

    def inputs(self, ids: Tensor, images: Sequence[Sequence["Image"]]) -> dict[str, Tensor]:
        """What the model needs beside `ids`, a padded batch in which each row has the tokens of its `images`."""
        if not any(images):
            return {}
        found = self._process([row for row in images if row])
        own_ids = found.pop("input_ids")
        found.pop("attention_mask", None)
        for name in found.keys() & TOKEN_TYPES:
            found[name] = torch.isin(ids.cpu(), own_ids[found[name] == 1].unique()).long()
        return {name: value.to(ids.device) for name, value in found.items()}

    def _process(self, images: Sequence[Sequence["Image"]], **options: Any) -> dict[str, Any]:
        texts, rows = [self.token * len(row) for row in images], list(map(list, images))
        options |= {"add_special_tokens": False, "padding": len(rows) > 1, "return_tensors": "pt"}
        return dict(self.processor(images=rows, text=texts, **options))


def _load_processor(kind: Any, name: str | Path, **options: Any) -> Any:
    """Without its part for video, which is never shown one, and which cannot be imported without torchvision."""
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(name, **options)
    from transformers.video_processing_utils import VideoProcessorMixin

    unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked.from_pretrained(name, video_processor=VideoProcessorMixin(), **options)
    processor.__class__ = kind  # so that it can be pickled for a loader's workers
    return processor


def _within(most: int, settings: dict[str, Any], merged: int) -> tuple[dict[str, Any], int | None]:
    """The settings to change, and the fewest pixels that any give. None for a processor without a known limit."""
    size = settings.get("size") or {}
    if "max_soft_tokens" in settings:  # Gemma 4
        each = (settings["patch_size"] * settings["pooling_kernel_size"]) ** 2
        allowed = [count for count in _SOFT_TOKENS if count <= min(most // each, settings["max_soft_tokens"])]
        return {"max_soft_tokens": max(allowed, default=0)}, _SOFT_TOKENS[0] * each
    if "max_image_size" in settings:  # SmolVLM: a grid of tiles, and beside several, one of the whole image
        tile = settings["max_image_size"]["longest_edge"]
        across = math.isqrt(max(1, most // tile**2 - 1))
        return {"size": {"longest_edge": min(across * tile, size["longest_edge"])}}, tile**2
    if "merge_size" in settings and size.keys() == {"shortest_edge", "longest_edge"}:  # Qwen, whose edges are areas
        token = (settings["patch_size"] * settings["merge_size"]) ** 2
        return {"size": {name: min(area, most) for name, area in size.items()}}, token
    if "patch_size" in settings and size.keys() == {"longest_edge"}:  # Pixtral
        patch = settings["patch_size"]
        unit = merged * (patch["height"] if isinstance(patch, dict) else patch)
        return {"size": {"longest_edge": min(math.isqrt(most) // unit * unit, size["longest_edge"])}}, unit**2
    return {}, None


def _blank(size: tuple[int, int]) -> "Image":
    from PIL import Image

    return Image.new("RGB", size)

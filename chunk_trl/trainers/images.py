"""What SFT and DPO do for rows with images: their two fields, the collator, and the settings that cannot be met."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import ProcessorMixin, Trainer

from chunk_trl.data.image_batches import ImageCollator, vision_of
from chunk_trl.data.readers.pictures import Picture
from chunk_trl.data.tokenize.images import DETAILS, pictures_of
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.models.adapted import active_config
from chunk_trl.models.towers import TRAIN_TOWERS
from chunk_trl.models.vision import Vision
from chunk_trl.planner.job import RowOfImages
from chunk_trl.trainers.distributed.parallel import splits_weights

_ROWS_AT_A_TIME = 256
_SEE_BOTH_WAYS = ("gemma3", "paligemma")  # within an image. Gemma 4 refuses by itself.


@dataclass
class ImageArguments:
    max_pixels: int | None = flag("The most pixels of an image that the model sees, tiles included. Unset: its own.")
    train_towers: str = flag(
        "Which image parts train on rows with images. auto: the projector.", "auto", choices=list(TRAIN_TOWERS)
    )

    def __post_init__(self) -> None:
        if self.train_towers not in TRAIN_TOWERS:
            raise InputError(f"train_towers is {self.train_towers!r}; use one of {', '.join(TRAIN_TOWERS)}.")
        super().__post_init__()  # type: ignore[misc]


def require_suited(args: Any, config: Any, attention: str | None, adapter: Any) -> None:
    """Refuse the settings under which images would be lost, or seen otherwise than at inference."""
    if flat := next((name for name in ("packing", "eval_packing", "padding_free") if getattr(args, name, 0)), None):
        raise InputError(f"--{flat} does not work on rows with images. Leave it out.")
    if "flash" in (attention or "") and config.model_type in _SEE_BOTH_WAYS:
        raise InputError(
            f"In {config.model_type} an image's tokens attend both ways, which Flash Attention cannot do. Use "
            "--attn_implementation sdpa."
        )
    if adapter is not None and adapter.is_prompt_learning:
        raise InputError("Virtual tokens do not work on rows with images. Use --peft_type lora or curlora.")


def take_images(trainer: Trainer) -> Vision | None:
    """Set up a trainer whose rows have images, and return their processor. Any other trainer is left as it is."""
    args, given = trainer.args, trainer.processing_class
    if isinstance(collator := trainer.data_collator, ImageCollator):
        return collator.vision
    if (vision := vision_of(trainer.train_dataset)) is None:
        if isinstance(given, ProcessorMixin) and getattr(args, "max_pixels", None):
            Vision(given).limit_pixels(args.max_pixels)  # TRL's collator calls that processor, and the trainer saves it
        return None
    if splits_weights(trainer) and not _all_have_images(trainer.train_dataset, trainer.eval_dataset):
        raise InputError(
            "With ZeRO-3 or FSDP2 every row must have an image, and the data cannot be a stream: a process without "
            "one would skip the tower that the others wait for. Use DDP or ZeRO-2."
        )
    require_suited(args, trainer.model.config, None, active_config(trainer.model))
    is_for_reference = args.chunk_tuning and hasattr(trainer, "ref_model")
    trainer.data_collator = ImageCollator(collator, vision, names_images=is_for_reference)
    args.remove_unused_columns = False
    if args.ddp_find_unused_parameters is None:  # a batch without images leaves the projector out
        args.ddp_find_unused_parameters = True
    return vision


def rows_of_images(rows: Any) -> tuple[RowOfImages | None, RowOfImages | None]:
    """For the planner: the images of the row that has most of their tokens, and of the row nearest to the mean."""
    if (vision := vision_of(rows)) is None:
        return None, None
    if isinstance(rows, Dataset):
        details = (row for batch in rows.select_columns(DETAILS).iter(_ROWS_AT_A_TIME) for row in batch[DETAILS])
    else:
        rows = list(islice(rows, _ROWS_AT_A_TIME))
        details = (row[DETAILS] for row in rows)
    tokens = np.fromiter((sum(image["tokens"] for image in row) for row in details), np.int64)
    most, usual = (rows[int(at)] for at in (tokens.argmax(), abs(tokens - tokens.mean()).argmin()))
    return _row_of(vision, *pictures_of(most)), _row_of(vision, *pictures_of(usual))


@lru_cache(maxsize=8)
def _row_of(vision: Vision, *pictures: Picture) -> RowOfImages | None:
    if not pictures:
        return None
    images = [picture.open() for picture in pictures]
    ids = [id_ for image in images for id_ in (*vision.expansion(image.size).ids, 0)]
    inputs = vision.inputs(torch.tensor([ids]), [images])
    # Gemma 4 marks padding by a position of -1, and drops it by a test on floats, which fake ones cannot pass.
    kept = {
        name: one.to("meta") if one.is_floating_point() else one.where(one > 0, False) for name, one in inputs.items()
    }
    return RowOfImages(ids, kept)


def _all_have_images(*sides: Any) -> bool:
    return all(isinstance(rows, Dataset) and all(rows[DETAILS]) for rows in sides if rows is not None)

"""Puts a row's images into its messages. A message with `images` has one `PLACEHOLDER` in its text for each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chunk_trl.data.layouts.members import is_empty
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.pictures import IMAGE_COLUMN, Picture, find_picture, held_in
from chunk_trl.data.readers.records import BadRow, as_list

PLACEHOLDER = "<image>"
ANY_PLACEHOLDER = re.compile(r"<\|?(?:start_of_)?(?:image|video|audio|vision)(?:_\w+| ?\d*)\|?>|<img>|\[IMG\]")
# LLaVA's data sets an image apart by a newline, which a chat program would not send.
_ON_ITS_OWN_LINE = re.compile(rf"{PLACEHOLDER}\r?\n|\r?\n{PLACEHOLDER}\Z")


def image_columns(row: Mapping[str, Any]) -> list[str]:
    """Those to read. A column such as `image_url` beside `image` only says where that came from."""
    filled = [name for name in row if IMAGE_COLUMN.fullmatch(name) and not is_empty(held_in(row[name]))]
    numbered = sorted((name for name in filled if name[-1].isdigit()), key=lambda name: (len(name), name))
    return [name for name in ("images", "image") if name in filled] or numbered or filled[:1]


def listed_in(row: Mapping[str, Any], columns: list[str]) -> list[Any]:
    cells = [row[name] for name in columns]
    cells = [embedded(cell, "the list of images") if str(cell)[:2] in ('["', "['", "[]") else cell for cell in cells]
    return [value for cell in cells for value in as_list(cell) if not is_empty(value)]


def place_images(messages: list[dict[str, Any]], listed: list[Any], folder: Path) -> None:
    """`listed` are the row's own images, which go where a placeholder has none yet, or else open the first question."""
    if not (listed or any("images" in message for message in messages)):
        return
    questions = [message for message in messages if message["role"] == "user"]
    if questions and not any(PLACEHOLDER in message["content"] for message in messages):
        if other := ANY_PLACEHOLDER.search(" ".join(message["content"] for message in questions)):
            raise BadRow(f"{other[0]} is not a placeholder that is known; write {PLACEHOLDER} for each image")
        questions[0]["content"] = PLACEHOLDER * len(listed) + questions[0]["content"]
    slots = [message.get("images", []) for message in messages]
    wanted = sum(message["content"].count(PLACEHOLDER) for message in messages)
    given = sum(value is not None for values in slots for value in values)
    images = given if given == len(listed) == wanted else given + len(listed)  # a column may repeat the parts
    if images != wanted:
        raise BadRow(
            f"the row has {wanted} place{'s' * (wanted != 1)} for images, and {images} image{'s' * (images != 1)}; "
            f"give each image one {PLACEHOLDER} or one part"
        )
    rest = iter(listed)
    for message, values in zip(messages, slots, strict=True):
        if not (count := message["content"].count(PLACEHOLDER)):
            continue
        if message["role"] != "user":
            raise BadRow(f"an image is in a message of the {message['role']}, and only the user's can have one")
        if not values:
            message["content"] = _ON_ITS_OWN_LINE.sub(PLACEHOLDER, message["content"])
        values = values + [None] * (count - len(values))
        message["images"] = [find_picture(next(rest) if value is None else value, folder) for value in values]


def pictures_in(messages: list[dict[str, Any]]) -> list[Picture]:
    return [picture for message in messages for picture in message.get("images", ())]


def words_of(message: dict[str, Any]) -> str:
    return message["content"].replace(PLACEHOLDER, " ") if "images" in message else message["content"]


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As chat templates take a message with images, and as a few take any."""
    parts: list[dict[str, str]] = []
    for text in message["content"].split(PLACEHOLDER) if "images" in message else [message["content"]]:
        parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts[1:]}

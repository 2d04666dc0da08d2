"""One image of a row: found where the row says, known by its content, and decoded as a viewer would show it."""

import base64
import hashlib
import io
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import xxhash

from chunk_trl.data.readers.records import BadRow, fold, quoted
from chunk_trl.models.vision import needing_the_extra

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
IMAGE_COLUMN = re.compile(r"(image|img)s?(_?(path|url|file|file_?name|base64|bytes|list)s?|_?\d+)?")
# By ending. Pillow reads more, but some of those start another program.
FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF"} | {
    f".{name.lower()}": name for name in ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
}
EXTRACTED = ".embedded"  # the ending of the scratch file that an embedded image is written to
_EMBEDDED = "data:;base64,"
_DATA_URL = re.compile(r"data:[^,]*;base64,|(?=/9j/|iVBORw0KGgo|R0lGOD|UklGR)(?=.{40})")  # or bare, by its first bytes
_HOLDERS = ("bytes", "image_url", "image", "url", "path", "source", "inlinedata", "inline_data", "base64", "data")
_SOUND_OR_VIDEO = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".mp4", ".mov", ".avi", ".mkv", ".webm")


@dataclass(frozen=True)
class Picture:
    """`file` is an absolute path, or a data URL. Two are equal if their bytes are."""

    digest: str
    file: str = field(compare=False)

    def __str__(self) -> str:
        return "an embedded image" if self.is_embedded else f"the image {quoted(self.file, 300)}"

    @property
    def is_embedded(self) -> bool:
        return self.file.startswith(_EMBEDDED)

    def on_disk(self, folder: str) -> "Picture":
        """An embedded image is written to `folder`, so that it takes no memory."""
        if not self.is_embedded:
            return self
        (path := Path(folder, self.digest + EXTRACTED)).write_bytes(self._stream().read())
        return Picture(self.digest, str(path))

    def open(self) -> "Image":
        """Upright and in RGB, with white behind what is transparent. Raises `BadRow`."""
        with needing_the_extra():
            from PIL import Image
        too_large = BadRow(f"{self} has more than the limit of {MOST_PIXELS:,} pixels; scale it down")
        try:
            with self._stream() as stream, warnings.catch_warnings(action="ignore"):
                if _digest(stream) != self.digest:
                    raise BadRow(f"{self} has changed since the data was read")
                image = Image.open(stream, formats=sorted(set(FORMATS.values())))
                if image.width * image.height > MOST_PIXELS:
                    raise too_large
                return _as_shown(image)
        except Image.DecompressionBombError:
            raise too_large from None
        except Image.UnidentifiedImageError:
            raise BadRow(f"{self} is not an image that can be read; save it as PNG or JPEG") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise BadRow(f"{self} is damaged or gone ({error}); fetch or save it again") from None

    def _stream(self) -> IO[bytes]:
        if self.is_embedded:
            return io.BytesIO(base64.b64decode(self.file.removeprefix(_EMBEDDED)))
        return open(self.file, "rb")


def held_in(value: Any) -> Any:
    """The path, URL or bytes inside the objects that OpenAI, Anthropic, Gemini and `datasets` wrap an image in."""
    while isinstance(value, dict):
        members = {fold(key): member for key, member in value.items()}
        value = next((members[key] for key in _HOLDERS if members.get(key)), None)
    return value


def find_picture(value: Any, folder: Path) -> Picture:
    """A relative path is taken from `folder`. Raises `BadRow`."""
    content = held_in(value)
    if hasattr(content, "getexif"):  # `datasets` has decoded it
        _as_shown(content).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        content = buffer.getvalue()
    elif isinstance(content, str) and (opening := _DATA_URL.match(content)):
        try:
            content = base64.b64decode(content[opening.end() :] + "==")
        except ValueError:
            raise BadRow(f"the image {quoted(content, 30)} is not valid base64; encode it again") from None
    if isinstance(content, bytes):
        return Picture(_digest(io.BytesIO(content)), _EMBEDDED + base64.b64encode(content).decode())
    if not isinstance(content, str):
        raise BadRow(f"an image should be a path or a data URL, but is {quoted(value)}")
    return _in_file(content.strip(), folder)


def _in_file(name: str, folder: Path) -> Picture:
    if name.startswith("file://"):
        name = url2pathname(urlparse(name).path)
    if re.match(r"\w{2,}://", name):
        raise BadRow(f"the image {quoted(name)} is a web address, and none is fetched; download it, and give its path")
    if name.lower().endswith(_SOUND_OR_VIDEO):
        raise BadRow(f"{quoted(name)} is sound or video, and only text and images can be trained on")
    spellings = [os.path.abspath(folder / os.path.expanduser(each)) for each in (name, name.replace("\\", "/"))]
    if not (path := next(filter(os.path.isfile, spellings), None)):
        raise BadRow(f"there is no image {quoted(spellings[0], 300)}; give a path from the data file's folder")
    try:
        with open(path, "rb") as stream:
            return Picture(_digest(stream), path)
    except OSError as error:
        raise BadRow(f"the image {quoted(path, 300)} cannot be read: {error.strerror}") from None


def _digest(stream: Any) -> str:
    digest = hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
    stream.seek(0)
    return digest


def _as_shown(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave nearly all white
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its values are floats, whose range is not known")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

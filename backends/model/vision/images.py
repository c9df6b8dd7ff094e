"""From an entry of a request's `images` to the RGB pixels that a person would see."""

import base64
import functools
import hashlib
import io
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from mlx_driver.utils.cancellation import stop_if_cancelled
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.files import open_regular, reason
from mlx_driver.utils.protocol.limits import LIMITS, enforce

# Pillow reads many more, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "HEIF")
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]{0,31}://", re.IGNORECASE)


@functools.cache
def configure_pillow() -> None:
    """This changes Pillow for the whole process, so only the driver's own process calls it."""
    register_heif_opener()
    Image.MAX_IMAGE_PIXELS = LIMITS.image_pixels
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Source:
    """All that a waiting request holds of an image. The pixels can be read again from it."""

    entry: str
    max_size: int
    subject: str
    key: bytes  # Of the file's content and the size, which is all that the pixels depend on.

    @classmethod
    def open(cls, index: int, entry: str, max_size: int) -> tuple["Source", bytes]:
        stop_if_cancelled()
        data = read(entry, subject := describe(index, entry))
        return cls(entry, max_size, subject, _key(data, max_size)), data

    def pixels(self, data: bytes | None = None) -> Image.Image:
        if data is None:
            data = read(self.entry, self.subject)
            if _key(data, self.max_size) != self.key:
                message = f"{self.subject}: the file changed while the request was waiting"
                raise DriverError(message, "io_error")
        return decode(data, self.max_size, self.subject)


def _key(data: bytes, max_size: int) -> bytes:
    return hashlib.sha256(data).digest() + b"%d" % max_size


def describe(index: int, source: str) -> str:
    """How errors name an image."""
    return f"images[{index}] ({'a data URL' if _is_data(source) else f'{source!r:.300}'})"


def _is_data(source: str) -> bool:
    return source[:5].lower() == "data:"


def read(source: str, subject: str) -> bytes:
    """The bytes of a file or of a data URL."""
    if _is_data(source):
        if not (header := _DATA_URL.match(source)):
            raise DriverError(f"{subject}: it must have the form data:TYPE;base64,DATA")
        encoded = "".join(source[header.end() :].split())
        enforce("image_bytes", len(encoded.rstrip("=")) * 3 // 4, subject)
        try:
            return base64.b64decode(encoded, validate=True)
        except ValueError as error:
            raise DriverError(f"{subject}: its base64 is invalid") from error
    if _URL.match(source):
        raise DriverError(f"{subject}: URLs are not fetched; send a file's path or a data URL")
    try:
        with open_regular(Path(os.path.expanduser(source))) as file:
            size = os.fstat(file.fileno()).st_size
            enforce("image_bytes", size, subject)
            return file.read(size)
    except (OSError, ValueError) as error:
        raise DriverError(f"{subject}: {reason(error)}", "io_error") from error


def decode(data: bytes, max_size: int, subject: str) -> Image.Image:
    """The first frame, upright, over white, and with no side longer than a nonzero `max_size`."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as opened:
            enforce("image_pixels", opened.width * opened.height, subject)
            ImageOps.exif_transpose(opened, in_place=True)
            image = _rgb(opened)
    except DriverError:
        raise
    except Image.DecompressionBombError as error:
        message = f"{subject}: its size is past limits.image_pixels ({LIMITS.image_pixels})"
        raise DriverError(message, "limit_exceeded") from error
    except UnidentifiedImageError as error:
        message = f"{subject}: not a PNG, JPEG, WebP, GIF, BMP, TIFF or HEIC image"
        raise DriverError(message) from error
    except Exception as error:  # Each decoder has its own ways to fail.
        cause = " ".join(str(error).split())
        raise DriverError(f"{subject}: the image is damaged ({cause:.200})") from error
    if 0 < max_size < max(image.size):
        image.thumbnail((max_size, max_size), Image.Resampling.LANCZOS)
    image.info.clear()  # A processor would apply an orientation again.
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which leaves nearly all of it white."""
    values = np.asarray(image)
    if image.mode == "F":
        scaled = np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1)
    else:
        scaled = values >> 8
    grey = scaled.clip(0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)

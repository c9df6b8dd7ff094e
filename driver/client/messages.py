"""Conversations as callers write them, with each image where it belongs."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable
from urllib.parse import unquote, urlsplit

from mlx_driver.client.errors import DriverError


@runtime_checkable
class PillowImage(Protocol):
    def save(self, fp: Any, format: Any = ...) -> None: ...

    def getexif(self) -> Any: ...


# A path, a file or data URL, the bytes of an image file, or an image from Pillow.
Image = str | os.PathLike[str] | bytes | PillowImage
Message = dict[str, Any]
Conversation = str | Sequence[Mapping[str, Any]]  # A string is one user message.


def history(conversation: Conversation, attached: Sequence[Image] | None = None) -> list[Message]:
    """A copy of the messages. The `attached` images open the last one from the user."""
    turns: Any = conversation
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not isinstance(turns, Sequence) or not all(
        isinstance(message, Mapping) for message in turns
    ):
        raise DriverError("messages: expected a string or a list of messages")
    messages = [dict(message) for message in turns]
    if attached := listed(attached):
        host = next((each for each in reversed(messages) if each.get("role") == "user"), None)
        if host is None:
            raise DriverError("images: there is no user message")
        content = host.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        host["content"] = [*({"type": "image", "image": image} for image in attached), *parts]
    return messages


def listed(images: Sequence[Image] | None) -> Sequence[Image]:
    if isinstance(images, str | bytes) or not isinstance(images, Sequence | None):
        raise DriverError("images: expected a list of images")
    return images or []


def encode_conversation(
    conversation: Conversation, attached: Sequence[Image] | None
) -> dict[str, Any]:
    """The request's `messages` and `images`: the images move out of the messages."""
    messages, images = history(conversation, attached), []

    def encode_part(part: Any) -> Any:
        if isinstance(part, Mapping) and part.get("type") == "image" and "image" in part:
            images.append(encode_image(part["image"]))
            return {"type": "image"}
        return part

    for message in messages:
        if isinstance(content := message.get("content"), list | tuple):
            message["content"] = [encode_part(part) for part in content]
    return {"messages": messages, "images": images}


def absolute(path: str | os.PathLike[str]) -> str:
    """The driver's working directory stays what it was at load, and the caller's may not."""
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def encode_image(image: Image) -> str:
    if isinstance(image, str) and image.startswith("file://"):
        return unquote(urlsplit(image).path)
    if isinstance(image, str) and re.match(r"data:|\w+://", image, re.IGNORECASE):
        return image
    if isinstance(image, str | os.PathLike):
        return absolute(image)
    if isinstance(image, PillowImage):
        # Of the formats that the driver reads, TIFF takes every mode and keeps the orientation.
        image.save(file := io.BytesIO(), "TIFF", compression="tiff_lzw", exif=image.getexif())  # type: ignore[call-arg]
        image = file.getvalue()
    if not isinstance(image, bytes | bytearray | memoryview):
        raise DriverError("image: expected a path, a URL, bytes or an image from Pillow")
    # The driver tells the format from the bytes.
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"

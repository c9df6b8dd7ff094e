"""Files and data URLs become the pixels that a person would see, or a one-line error."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mlx_driver.backends.model.vision import images
from mlx_driver.utils.errors import DriverError
from mlx_driver.utils.protocol.limits import LIMITS

images.configure_pillow()

RED, BLUE, WHITE, BLACK = (255, 0, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)


def encoded(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def declaring(width, height):
    """A one-pixel PNG whose header claims this size."""
    data = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def assert_corners(data, first, last, size=(64, 32)):
    image = images.decode(data, 768, "it")
    assert (image.mode, image.size) == ("RGB", size)
    np.testing.assert_allclose(np.array(image, int)[[0, -1], [0, -1]], [first, last], atol=8)


@pytest.mark.parametrize("form", images.FORMATS)
def test_each_format_is_read(form):
    assert_corners(encoded(halves("RGB", RED, BLUE), form), RED, BLUE)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_orientation_is_applied_once(form):
    exif = Image.Exif()
    exif[0x0112] = 8  # Shown a quarter turn anticlockwise, which takes the right half to the top.
    data = encoded(halves("RGB", RED, BLUE), form, exif=exif.tobytes())
    assert_corners(data, BLUE, RED, size=(32, 64))


def palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        (encoded(halves("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))), WHITE, BLACK),
        (encoded(halves("LA", (0, 0), (0, 128))), WHITE, (127,) * 3),
        (encoded(halves("RGB", RED, BLUE), transparency=RED), WHITE, BLUE),
        (encoded(palette()), RED, BLUE),
        (encoded(palette(), "GIF", transparency=0), WHITE, BLUE),
        (encoded(halves("L", 0, 100)), BLACK, (100,) * 3),
        (encoded(halves("1", 0, 1)), BLACK, WHITE),
        (encoded(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 255)), "JPEG"), RED, BLACK),
        (encoded(halves("I;16", 0x4000, 0xFFFF)), (64,) * 3, WHITE),
        (encoded(halves("I;16", 7, 0x4000), transparency=7), WHITE, (64,) * 3),
        (encoded(halves("I;16B", 0x4000, 0), "TIFF"), (64,) * 3, BLACK),
        (encoded(halves("F", 0.25, 1.0), "TIFF"), (64,) * 3, WHITE),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_each_mode_becomes_rgb_over_white(data, left, right):
    assert_corners(data, left, right)


@pytest.mark.parametrize(
    ("size", "limit", "expected"),
    [
        ((1600, 800), 768, (768, 384)),
        ((100, 400), 200, (50, 200)),
        ((100, 50), 768, (100, 50)),
        ((1600, 800), 0, (1600, 800)),
        ((5000, 1), 768, (768, 1)),
    ],
)
def test_large_images_shrink_and_keep_their_aspect(size, limit, expected):
    assert images.decode(encoded(Image.new("RGB", size)), limit, "it").size == expected


def test_a_data_url_may_have_line_breaks():
    data = os.urandom(500)
    assert images.read(f"data:image/png;base64,{base64.encodebytes(data).decode()}", "it") == data


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"some text", "invalid_request", "not a PNG"),
        (b"", "invalid_request", "not a PNG"),
        (encoded(halves("RGB", RED, BLUE), "PPM"), "invalid_request", "not a PNG"),
        (encoded(Image.effect_noise((64, 64), 50))[:900], "invalid_request", "damaged"),
        (declaring(60_000, 60_000), "limit_exceeded", "image_pixels"),
        (declaring(11_000, 11_000), "limit_exceeded", "image_pixels"),
    ],
    ids=["text", "empty", "unlisted", "cut", "huge", "just-past"],
)
def test_unusable_content_is_refused(data, code, words):
    with pytest.raises(DriverError, match=f"^it: .*{words}") as caught:
        images.decode(data, 768, "it")
    assert caught.value.code == code


def test_unusable_sources_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(LIMITS.image_bytes + 1)
    for source, code in {
        str(tmp_path): "io_error",
        str(tmp_path / "pipe"): "io_error",
        "nul\0.png": "io_error",
        str(tmp_path / "large"): "limit_exceeded",
        "data:;base64," + "AAAA" * (LIMITS.image_bytes // 3 + 1): "limit_exceeded",
        "data:image/png,raw": "invalid_request",
        "data:image/png;base64,é!": "invalid_request",
    }.items():
        with pytest.raises(DriverError, match=r"^it: ") as caught:
            images.read(source, "it")
        assert caught.value.code == code

"""Tests the conversion of a request's images, without an engine."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from PIL import ExifTags, Image

from coordinator.api.chat import image_decoding, images
from coordinator.errors import ApiError
from coordinator.serving.engine_request import CHAT, EngineRequest


def make_image(size=(64, 32)):
    """Return a blue image whose top left quarter is red."""
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0] // 2, size[1] // 2))
    return image


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def convert_files(*files, role="user", part_type="image_url"):
    urls = [f"data:image/*;base64,{base64.b64encode(file).decode()}" for file in files]
    content = [{"type": part_type, part_type: {"url": url}} for url in urls]
    body = {"messages": [{"role": role, "content": content}]}
    trio.run(images.convert_images, EngineRequest(SimpleNamespace(mmproj=True), CHAT, body))
    return content


def convert_to_bytes(file):
    return base64.b64decode(convert_files(file)[0]["image_url"]["url"].partition(",")[2])


def assert_converted_to(file, expected):
    with Image.open(io.BytesIO(convert_to_bytes(file)), formats=("PNG", "JPEG")) as image:
        assert image.size == expected.size and image.mode == "RGB"
        assert np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean() < 8


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_common_formats_are_decoded(image_format):
    assert_converted_to(encode_image(make_image(), image_format), make_image())


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "transform"),
    [(2, Image.Transpose.FLIP_LEFT_RIGHT), (6, Image.Transpose.ROTATE_90), (8, Image.Transpose.ROTATE_270)],
)
def test_exif_orientation_is_applied(image_format, orientation, transform):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    assert_converted_to(
        encode_image(make_image().transpose(transform), image_format, exif=exif.tobytes()), make_image()
    )


@pytest.mark.parametrize(
    ("image", "image_format", "color"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", "white"),
        (Image.new("I;16", (8, 8), 0x8000), "PNG", "gray"),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", "red"),
    ],
    ids=["transparent", "16 bits", "CMYK"],
)
def test_other_modes_become_rgb(image, image_format, color):
    assert_converted_to(encode_image(image, image_format), Image.new("RGB", (8, 8), color))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_large_upright_image_is_not_reencoded(image_format):
    file = encode_image(make_image((1600, 1200)), image_format)
    assert convert_to_bytes(file) == file


def test_repeated_image_is_decoded_once(monkeypatch):
    file = encode_image(make_image((10, 10)), "WEBP")
    expected = convert_to_bytes(file)
    monkeypatch.delattr(image_decoding, "convert_image")
    assert convert_to_bytes(file) == expected


@pytest.mark.parametrize("part_type", ["image_url", "input_audio"])
@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_pixel_limit_is_checked_before_decoding(side, part_type):
    header_only = b"P6 %d %d 255\n" % (side, side)
    with pytest.raises(ApiError, match="over the limit of 64,000,000 pixels"):
        convert_files(header_only, part_type=part_type)


def test_request_pixel_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_REQUEST_PIXELS", 2 * 64 * 32)
    file = encode_image(make_image(), "PNG")
    assert len(convert_files(file, file)) == 2
    with pytest.raises(ApiError, match="request's images are over the limit of 4,096 pixels"):
        convert_files(file, file, file)


@pytest.mark.parametrize(
    ("file", "message"),
    [(b"<svg/>", "it is not a JPEG, PNG"), (encode_image(make_image(), "BMP")[:200], "its data is damaged")],
    ids=["unknown", "truncated"],
)
def test_unreadable_image_is_omitted_only_from_tool(file, message):
    with pytest.raises(ApiError, match=message):
        convert_files(file)
    assert message in convert_files(file, role="tool")[0]["text"]

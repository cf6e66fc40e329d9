"""Converts an image file to one that the engine decodes correctly. These functions block, and Pillow is slow to import.

The engine's decoder ignores EXIF orientation, discards alpha, and cannot read WebP, AVIF, HEIC or TIFF.
"""

import io
import struct
import warnings

import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from coordinator.errors import ApiError, make_invalid_error

MAX_PIXELS = 64_000_000
_MAX_LOSSLESS_PIXELS = 1 << 20
"""A larger photo is encoded as JPEG, because PNG would be ten times as large on every turn of a conversation."""
_PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower than its threshold


def make_image_error(cause: str) -> ApiError:
    return make_invalid_error(f"An image cannot be read: {cause}.", "image_url", "invalid_image")


def count_pixels(data: bytes) -> int | None:
    """Return the pixel count from the header, or None if `data` is not an image. Raise ApiError above MAX_PIXELS."""
    limit = f"over the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            width, height = image.size
    except Image.DecompressionBombError:
        raise make_image_error(f"it is {limit}") from None
    except UnidentifiedImageError:
        return None
    except _DECODE_ERRORS as error:
        raise make_image_error(f"its header is damaged ({str(error)[:200].strip()})") from None
    if width * height > MAX_PIXELS:
        raise make_image_error(f"it is {width}x{height}, which is {limit}")
    return width * height


def convert_image(data: bytes) -> bytes | None:
    """Return the first frame as an upright, opaque PNG or JPEG, or None if `data` is one already.

    The caller must have checked `data` with `count_pixels`.
    """
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            image.load()
            is_large_photo = image.format in _PHOTO_FORMATS and image.width * image.height > _MAX_LOSSLESS_PIXELS
            output_format = "JPEG" if is_large_photo else "PNG"
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            is_opaque = image.mode in ("RGB", "L") and not image.has_transparency_data
            if image.format == output_format and is_upright and is_opaque:
                return None
            ImageOps.exif_transpose(image, in_place=True)
            output = io.BytesIO()
            options = {"quality": 95, "subsampling": 0} if is_large_photo else {"compress_level": 1}
            _convert_to_rgb(image).save(output, output_format, icc_profile=None, **options)
            return output.getvalue()
    except (*_DECODE_ERRORS, Image.DecompressionBombError) as error:
        raise make_image_error(f"its data is damaged ({str(error)[:200].strip()})") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's conversion clips 16-bit samples
        image = image.convert("I").point(lambda sample: sample / 256).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background

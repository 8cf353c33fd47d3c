"""Reads the image files of a frame directory with Pillow."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

# What Pillow raises for an invalid or truncated image.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_FFMPEG_CODEC_BY_FORMAT = {"JPEG": "mjpeg", "MPO": "mjpeg", "PNG": "png", "WEBP": "webp", "BMP": "bmp"}
# EXIF orientation 1 is upright. The others rotate or mirror the image, and 5 to 8 swap its width and height.
_TRANSPOSED_ORIENTATIONS = range(2, 9)
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_GRAY_16_BIT_MODE = "I;16"


class ImageHeader(NamedTuple):
    """An image's ffmpeg codec name, its upright size, and whether its EXIF orientation rotates or mirrors it."""

    codec: str
    width: int
    height: int
    needs_transpose: bool


def read_image_header(path: Path) -> ImageHeader:
    """Read the header of the image at `path` without decoding its pixels."""
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        # If the header has no EXIF, `getexif` would decode a PNG to search for it.
        orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
        width, height = image.size[::-1] if orientation in _AXIS_SWAPPING_ORIENTATIONS else image.size
        codec = _FFMPEG_CODEC_BY_FORMAT[str(image.format)]
        return ImageHeader(codec, width, height, orientation in _TRANSPOSED_ORIENTATIONS)


def read_image(path: Path, width: int, height: int) -> np.ndarray:
    """Read an image as upright (`height`, `width`, 3) RGB, padded with black if its aspect ratio differs."""
    image = _load_upright(path, min_side=2 * max(width, height)).convert("RGB")
    return np.array(ImageOps.pad(image, (width, height)))


def read_thumbnail(path: Path, side: int) -> np.ndarray:
    """Read an image as upright (`side`, `side`) grayscale, ignoring its aspect ratio."""
    image = _load_upright(path, min_side=2 * side).convert("L")
    return np.array(image.resize((side, side), Image.Resampling.BOX))


def _load_upright(path: Path, min_side: int) -> Image.Image:
    """Load an upright 8-bit image. A JPEG is downscaled toward `min_side` while decoding, which is much faster."""
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        image.draft(None, (min_side, min_side))
        upright = ImageOps.exif_transpose(image)
    if upright.mode == _GRAY_16_BIT_MODE:
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright

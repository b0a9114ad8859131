"""Image files in requests and in JSON results."""

from __future__ import annotations

import contextlib
import importlib
import io
from typing import Any

PNG_SUBSTITUTES = dict.fromkeys(("CMYK", "YCbCr", "HSV", "LAB", "RGBX"), "RGB") | {
    "RGBa": "RGBA",
    "PA": "RGBA",
    "La": "LA",
}
"""The mode to convert to, for those that PNG lacks."""
TIFF_MODES = ("F", "I", "I;16L", "I;16N")
"""No mode of PNG holds their values."""


def decode_image(data: bytes) -> Any:
    """Return the image upright, as a viewer shows it. Raises what Pillow raises."""
    from PIL import Image, ImageOps

    if data[4:8] == b"ftyp":  # HEIC, which phones save
        with contextlib.suppress(ImportError):
            importlib.import_module("pillow_heif").register_heif_opener()
    image = Image.open(io.BytesIO(data))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def encode_image(image: Any) -> bytes:
    options = {"exif": image.getexif() or b""}
    if image.mode in PNG_SUBSTITUTES:
        image, options = image.convert(PNG_SUBSTITUTES[image.mode]), options | {"icc_profile": None}
    image.save(file := io.BytesIO(), "TIFF" if image.mode in TIFF_MODES else "PNG", **options)
    return file.getvalue()

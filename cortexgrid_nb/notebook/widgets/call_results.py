"""Renders a call's result for the Try it form."""

import base64
import io
import mimetypes
import pprint
import re
from typing import Any

from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.protocol import frames
from cortexgrid_nb.protocol.codec import is_instance
from cortexgrid_nb.records import format_size

MAX_CHARACTERS = 5000
MAX_TABLE_ROWS = 20
MAX_MEDIA_BYTES = 20 * 2**20
MEDIA_SIGNATURES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"ID3|\xff[\xfb\xf3]": "audio/mpeg",
    rb"OggS": "audio/ogg",
    rb"fLaC": "audio/flac",
}
MAX_PARTS = 24
MAX_INLINE_TEXT = 80
MAX_IMAGE_SIZE = (1600, 1600)


class _Label(str):
    __repr__ = str.__str__


def render_result(result: Any) -> str:
    """Images, files, frames and long texts inside a dict or a list are shown below it."""
    if isinstance(result, str) or _is_part(result):
        return _render_part(result)
    parts: list[tuple[str, str]] = []

    def extract_parts(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: extract_parts(item, f"{path}[{key!r}]") for key, item in value.items()}
        if type(value) is list and not (value and isinstance(value[0], int | float)):
            return [extract_parts(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if not _is_part(value) or (isinstance(value, str) and len(parts) == MAX_PARTS):
            return value
        has_capacity = len(parts) < MAX_PARTS and sum(len(html) for _, html in parts) < MAX_MEDIA_BYTES
        if has_capacity:
            parts.append((path, _render_part(value)))
        return _Label(f"<{type(value).__name__}{', below' if has_capacity else ''}>")

    outline = pprint.pformat(extract_parts(result, "result"), compact=True, sort_dicts=False)
    return _render_text(outline) + (render("parts.gallery", parts) if parts else "")


def _is_part(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > MAX_INLINE_TEXT or "\n" in value.strip()
    is_frame = is_instance(value, "pandas", "DataFrame", "Series") or frames.is_arrow_data(value)
    return is_frame or isinstance(value, bytes) or is_instance(value, "PIL.Image", "Image")


def _render_part(value: Any) -> str:
    if isinstance(value, str):
        return _render_text(value if value.strip() else repr(value))
    if isinstance(value, bytes):
        return _render_file(value)
    if is_instance(value, "PIL.Image", "Image"):
        return _render_image(value)
    frame = frames.to_pandas(value) if frames.is_arrow_data(value) else value
    frame = frame.to_frame() if frame.ndim == 1 else frame
    table = frame.to_html(max_rows=MAX_TABLE_ROWS, max_cols=MAX_TABLE_ROWS, border=0, show_dimensions=True)
    return render("parts.frame", table)


def _render_text(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n... {len(text) - MAX_CHARACTERS:,} characters omitted ...\n{text[-half:]}"
    return render("parts.text", text)


def _render_file(data: bytes) -> str:
    if len(data) > MAX_MEDIA_BYTES:
        return render("parts.note", f"{format_size(len(data))}, too large for a panel; call it from a cell.")
    media_type = next((kind for start, kind in MEDIA_SIGNATURES.items() if re.match(start, data, re.DOTALL)), "")
    encoded, suffix = base64.b64encode(data).decode(), mimetypes.guess_extension(media_type, strict=False)
    content = render("parts.media", media_type, encoded) if media_type else ""
    if not media_type and len(data) <= MAX_INLINE_TEXT:
        content = _render_text(repr(data))
    return content + render("parts.download", encoded, len(data), suffix or ".bin")


def _render_image(image: Any) -> str:
    """A browser shows 8 bits, so wider pixels are scaled to their own range."""
    import numpy
    from PIL import Image

    note = ""
    if image.mode.startswith(("I", "F")):
        pixels = numpy.ma.masked_invalid(numpy.asarray(image, float))
        low, high = (float(pixels.min()), float(pixels.max())) if pixels.count() else (0, 0)
        image = Image.fromarray((255 * (pixels - low) / (high - low or 1)).filled(0).round().astype("uint8"))
        note = f"Black is {low:g}, and white is {high:g}." if high > low else f"Every pixel is {low:g}."
    (image := image.convert("RGBA")).thumbnail(MAX_IMAGE_SIZE)
    image.save(file := io.BytesIO(), "PNG")
    return render("parts.media", "image/png", base64.b64encode(file.getvalue()).decode()) + render("parts.note", note)

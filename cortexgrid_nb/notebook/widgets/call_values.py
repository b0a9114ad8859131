"""Turns the text of a form field into an argument, and an argument or a result into what a panel shows."""

import ast
import base64
import contextlib
import io
import json
import os
import pprint
import re
from pathlib import Path
from typing import Any

from cortexgrid_nb.calling.curl import FILE_ANNOTATION
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.protocol.codec import is_instance
from cortexgrid_nb.runtime.replica.http.results import to_json

TEXT_ANNOTATIONS = ("str", "str | None", "Optional[str]")
FRAME_ANNOTATION = re.compile(r"\bDataFrame\b")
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


def accepts_file(annotation: str) -> bool:
    return bool(FILE_ANNOTATION.search(annotation) or FRAME_ANNOTATION.search(annotation))


def is_expression(text: str, annotation: str, scope: dict[str, Any]) -> bool:
    """Return whether `parse_argument` would evaluate `text` in `scope`."""
    stripped = text.strip()
    if re.fullmatch(r"\$[^\W\d]\w*", stripped):
        return True
    root = re.match(r"[^\W\d]\w*", stripped)
    if not (annotation and root and root[0] in scope) or annotation in TEXT_ANNOTATIONS:
        return False
    return not (_is_literal_choice(stripped, annotation) or (accepts_file(annotation) and os.path.isfile(stripped)))


def parse_argument(text: str, annotation: str, scope: dict[str, Any]) -> Any:
    """`$name` is a notebook variable. Otherwise a `str` parameter gets the text, a file
    parameter the file at that path, and any other JSON, a Python literal, or an expression over notebook variables."""
    stripped = text.strip()
    if is_expression(text, annotation, scope):
        return _evaluate_expression(stripped.removeprefix("$"), scope)
    if annotation in TEXT_ANNOTATIONS:
        return "" if stripped in ('""', "''") else text
    if _is_literal_choice(stripped, annotation):
        return stripped
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(stripped)
    return Path(os.path.expanduser(stripped)) if accepts_file(annotation) and stripped else text


def _is_literal_choice(text: str, annotation: str) -> bool:
    return "Literal[" in annotation and repr(text) in annotation


def _evaluate_expression(expression: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(expression, scope)
    except Exception as error:
        raise InvalidRequest(f"cannot evaluate {expression}: {type(error).__name__}: {error}") from None


def format_argument(value: Any, annotation: str) -> str:
    """Return the text that `parse_argument` reads as `value`, or as its JSON form."""
    if isinstance(value, str) and annotation in TEXT_ANNOTATIONS:
        return value or '""'
    return to_json(value).decode()


def render_result(result: Any) -> str:
    if is_instance(result, "PIL.Image", "Image"):
        result.convert("RGBA").save(buffer := io.BytesIO(), "PNG")
        result = buffer.getvalue()
    if isinstance(result, bytes) and len(result) <= MAX_MEDIA_BYTES:
        for signature, media_type in MEDIA_SIGNATURES.items():
            if re.match(signature, result, re.DOTALL):
                return render("parts.media", media_type, base64.b64encode(result).decode())
    if is_instance(result, "pandas", "DataFrame", "Series"):
        frame = result.to_frame() if result.ndim == 1 else result
        return render(
            "parts.frame",
            frame.to_html(max_rows=MAX_TABLE_ROWS, max_cols=MAX_TABLE_ROWS, border=0, show_dimensions=True),
        )
    text = pprint.pformat(result, compact=True, sort_dicts=False)
    if len(text) > MAX_CHARACTERS:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n... {len(text) - MAX_CHARACTERS:,} characters omitted ...\n{text[-half:]}"
    return render("parts.text", text)

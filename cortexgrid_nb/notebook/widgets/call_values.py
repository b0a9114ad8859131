"""The rule by which a field of the Try it form gives an argument.

A field holds a Python expression over the notebook's variables. If the annotation says that the parameter takes text or
a file, plain text is that text or the file's path, and an expression follows a `$`.
"""

import ast
import json
import os
import re
import reprlib
import warnings
from pathlib import Path, PurePath
from typing import Any

from cortexgrid_nb.calling.curl import FILE_ANNOTATION
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.records import format_size
from cortexgrid_nb.runtime.replica.http.results import to_json

TEXT_ANNOTATIONS = ("str", "str | None", "Optional[str]")
FRAME_ANNOTATION = re.compile(r"\b(DataFrame|LazyFrame|Table)\b")
LIST_ANNOTATION = re.compile(r"(Optional\[)?(\w+\.)*(list|List|Sequence)\[")
JSON_NAMES = {"true": True, "false": False, "null": None}
PURE_NODES = (ast.Expression, ast.Constant, ast.Name, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Subscript, ast.Slice)
PURE_NODES_AND_OPERATORS = (*PURE_NODES, ast.Attribute, ast.UnaryOp, ast.unaryop, ast.Load)


class HasSideEffects(Exception):
    """The expression calls or computes something, so only a call of the endpoint evaluates it."""


def accepts_file(annotation: str) -> bool:
    return bool(FILE_ANNOTATION.search(annotation) or FRAME_ANNOTATION.search(annotation))


def parse_argument(text: str, annotation: str, scope: dict[str, Any], *, pure_only: bool = False) -> Any:
    stripped = text.strip()
    if re.match(r"""\$([^\W\d]|[\[({'"])""", stripped):
        return _evaluate_expression(stripped[1:], scope, pure_only)
    if annotation in TEXT_ANNOTATIONS:
        return "" if stripped in ('""', "''") else text
    if "Literal[" in annotation and repr(stripped) in annotation:
        return stripped
    if accepts_file(annotation) and os.path.isfile(path := os.path.expanduser(stripped)):
        return Path(path)
    try:
        return _evaluate_expression(stripped, scope, pure_only)
    except InvalidRequest as error:
        if not isinstance(error.__cause__, NameError | SyntaxError):
            raise
        if accepts_file(annotation):
            raise InvalidRequest(f"no file has this path, and it is no expression ({error})") from None
        raise InvalidRequest(f"{error}; for text, put it in quotes") from None


def _evaluate_expression(expression: str, scope: dict[str, Any], pure_only: bool) -> Any:
    try:
        return json.loads(expression)  # whose escapes differ from Python's
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(tree := ast.parse(expression, mode="eval"), "<field>", "eval")
        if not pure_only or all(isinstance(node, PURE_NODES_AND_OPERATORS) for node in ast.walk(tree)):
            return eval(code, JSON_NAMES | scope)
    except Exception as error:
        raise InvalidRequest(f"{type(error).__name__}: {getattr(error, 'msg', error)}") from error
    raise HasSideEffects


def describe_argument(value: Any) -> str:
    if isinstance(value, Path) and os.path.isfile(value):
        return f"the file {value.name}, {format_size(value.stat().st_size)}"
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{type(value).__name__} of shape {tuple(shape)}"
    if isinstance(value, list) and value and (isinstance(value[0], PurePath) or hasattr(value[0], "shape")):
        return f"a list of {len(value)}, the first {describe_argument(value[0])}"
    return f"{type(value).__name__} {reprlib.Repr(maxstring=60, maxother=60, maxlevel=2).repr(value)}"


def format_argument(value: Any, annotation: str) -> str:
    """Return the text that `parse_argument` reads as `value`, or as its JSON form."""
    if isinstance(value, str) and annotation in TEXT_ANNOTATIONS:
        is_plain = value.isprintable() and value.strip()[:1] not in ("$", '"', "'")
        return (value or '""') if is_plain else f"${value!r}"
    return to_json(value).decode()

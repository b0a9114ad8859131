"""Reads annotations, which since Python 3.14 may name what is not defined."""

from __future__ import annotations

import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, ForwardRef, Literal, get_args, get_origin

from typing_extensions import Format, get_annotations


def read_annotations(owner: Any) -> dict[str, Any]:
    return get_annotations(owner, format=Format.FORWARDREF)


def evaluate_annotate_function(annotate: Any) -> dict[str, Any]:
    holder = types.ModuleType("holder")
    vars(holder)["__annotate__"] = annotate
    return read_annotations(holder)


def get_signature(function: Callable[..., Any], form: Format = Format.FORWARDREF) -> inspect.Signature:
    options: dict[str, Any] = {"annotation_format": form} if sys.version_info >= (3, 14) else {}
    return inspect.signature(function, **options)


def get_reference_text(reference: ForwardRef) -> str:
    return reference.evaluate(format=Format.STRING)


def find_annotation_names(annotation: Any) -> Iterator[str]:
    """The names in an annotation that is, or holds, a string or a reference that is not resolved."""
    if isinstance(annotation, str):
        yield from re.findall(r"(?<![\w.])[^\W\d]\w*", re.sub(r"Literal\[[^]]*\]", "", annotation))
    elif isinstance(annotation, ForwardRef):
        yield from find_annotation_names(get_reference_text(annotation))
    elif get_origin(annotation) is not Literal:
        for argument in get_args(annotation)[: 1 if hasattr(annotation, "__metadata__") else None]:
            yield from find_annotation_names(argument)

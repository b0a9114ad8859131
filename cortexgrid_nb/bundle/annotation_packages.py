"""The kinds of data that a replica converts a parameter to, and the packages that it needs for them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from cortexgrid_nb.bundle.hints import find_annotation_names, get_signature, read_annotations
from cortexgrid_nb.bundle.type_imports import import_type_checking_name, read_module_source

KINDS = {
    "builtins.bytes": "bytes",
    "PIL.Image": "image",
    **dict.fromkeys(("pandas.DataFrame", "polars.DataFrame", "polars.LazyFrame", "pyarrow.Table"), "frame"),
    **dict.fromkeys(("pandas.Series", "polars.Series", "pyarrow.Array", "pyarrow.ChunkedArray"), "column"),
}
PACKAGES = {
    "image": ("pillow-heif",),
    "column": ("pandas", "pyarrow"),
    "frame": ("pandas", "pyarrow", "clevercsv", "chardet>=7"),
}


def find_annotation_kind(hint: Any) -> str | None:
    """Return "bytes", "path", "image", "frame", "column" or "sparse", without importing any library."""
    if not isinstance(hint, type):
        return None
    if issubclass(hint, Path):
        return "path"
    if hint.__module__.startswith("scipy.sparse."):
        return "sparse"
    return KINDS.get(f"{hint.__module__.partition('.')[0]}.{hint.__name__}")


def list_annotation_packages(methods: Iterable[Any], type_imports: dict[str, Any]) -> list[str]:
    """`type_imports` has the names that the notebook imports only under `if TYPE_CHECKING:`."""
    kinds = set()
    for method in methods:
        scope = type_imports | getattr(inspect.unwrap(method), "__globals__", {})
        for parameter in get_signature(method).parameters.values():
            kinds |= set(map(find_annotation_kind, _walk_annotation(parameter.annotation, scope, {})))
    return sorted({package for kind in kinds for package in PACKAGES.get(kind or "", ())})


def _walk_annotation(hint: Any, scope: dict[str, Any], visited: dict[int, Any]) -> Iterator[Any]:
    if id(hint) in visited:
        return
    visited[id(hint)] = hint
    yield get_origin(hint) or hint
    children = list(get_args(hint))
    if get_origin(hint) in (Literal, Annotated):  # their other arguments are values
        children = children[:1] if get_origin(hint) is Annotated else []
    elif isinstance(text := getattr(hint, "__forward_arg__", hint), str):
        children.append(_evaluate_text(text, scope))
    elif isinstance(hint, type) and issubclass(hint, dict):  # a TypedDict
        children += read_annotations(hint).values()
    elif type(alias := get_origin(hint) or hint).__name__ == "TypeAliasType":
        with contextlib.suppress(NameError):
            children.append(alias.__value__)
    for child in children:
        yield from _walk_annotation(child, scope, visited)


def _evaluate_text(text: str, scope: dict[str, Any]) -> Any:
    """The replica evaluates it in the same way, and ignores an annotation that fails."""
    namespace = dict(scope)
    for name in set(find_annotation_names(text)) - scope.keys():
        sources = read_module_source(scope.get("__name__", ""))
        namespace |= import_type_checking_name(name, sources, scope.get("__package__"))
    try:
        return eval(text, namespace)
    except Exception:
        return None

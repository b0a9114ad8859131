"""Resolves names in annotations that are imported only under `if TYPE_CHECKING:`."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.hints import find_annotation_names, get_signature, read_annotations


def import_type_checking_name(name: str, sources: Iterable[str], package: str | None = None) -> dict[str, Any]:
    """Run the imports under `if TYPE_CHECKING:` that bind `name`, in the first of `sources` that has any.

    Return `{name: value}`, or `{}` if there is no such import or it fails. `package` resolves relative imports.
    """
    for source in sources:
        namespace: dict[str, Any] = {"__package__": package}
        for statement in _find_guarded_imports(source):
            statement.names = [
                alias for alias in statement.names if (alias.asname or alias.name.partition(".")[0]) == name
            ]
            if statement.names:
                with contextlib.suppress(ImportError):
                    exec(compile(ast.Module([statement], []), "<TYPE_CHECKING>", "exec"), namespace)
        if name in namespace:
            return {name: namespace[name]}
    return {}


def read_module_source(module_name: str) -> list[str]:
    """Return a list that holds the module's source, or an empty list if it has none."""
    try:
        return [inspect.getsource(sys.modules[module_name])]
    except (KeyError, OSError, TypeError):
        return []


def import_parameter_types(methods: Iterable[Any], scope: dict[str, Any], shell: Any) -> dict[str, Any]:
    """Return the values of the names that the parameter annotations of `methods` need and `scope` lacks.

    Other annotations convert nothing, so their imports must not become requirements of the model.
    """
    pending = [parameter.annotation for method in methods for parameter in get_signature(method).parameters.values()]
    imported: dict[str, Any] = {}
    visited_names: set[str] = set()
    visited_classes: set[type] = set()
    while pending:
        annotation = pending.pop()
        pending += get_args(annotation)
        for name in set(find_annotation_names(annotation)) - visited_names:
            visited_names.add(name)
            if name in scope:
                pending.append(scope[name])
            else:
                cells = shell.history_manager.input_hist_parsed[::-1] if shell else read_module_source(rebuild.NOTEBOOK)
                imported |= import_type_checking_name(name, cells)
        if isinstance(annotation, type) and annotation not in visited_classes:
            visited_classes.add(annotation)
            for base in annotation.__mro__:
                if base.__module__ == rebuild.NOTEBOOK:
                    pending += read_annotations(base).values()
    return imported


def _find_guarded_imports(source: str) -> Iterator[ast.Import | ast.ImportFrom]:
    if "TYPE_CHECKING" not in source:
        return
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.If) and ast.unparse(node.test).rpartition(".")[2] == "TYPE_CHECKING":
                yield from (child for child in node.body if isinstance(child, ast.Import | ast.ImportFrom))

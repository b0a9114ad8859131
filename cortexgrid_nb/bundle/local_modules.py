"""The user's own modules: their files, what they import, and the variables that differ from a fresh import."""

from __future__ import annotations

import ast
import hashlib
import inspect
import os
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from cortexgrid_nb.bundle.distributions import find_local_paths
from cortexgrid_nb.bundle.source import compute_fingerprint, walk_code
from cortexgrid_nb.errors import BundleError
from cortexgrid_nb.records import MIB, format_size
from cortexgrid_nb.store.tree import File, Tree

MAX_BYTES = 256 * MIB
_COMPUTED = object()
_FROM_IMPORT = object()


@dataclass
class Variable:
    module: str
    path: str
    value: Any
    rebuilt_by_import: bool
    """The import computes it, so the replica has one even if this one cannot be pickled."""


@dataclass
class _Source:
    imports: list[str] = field(default_factory=list)
    strings: set[str] = field(default_factory=set)
    bindings: dict[str, Any] = field(default_factory=dict)
    """For each name at the top of the module or of a class: its literal value, or how else it is bound."""
    read: set[str] = field(default_factory=set)
    code: dict[str, list[types.CodeType]] = field(default_factory=dict)


class LocalModules:
    def __init__(self) -> None:
        self.top_levels: set[str] = set()
        self.files: dict[str, bytes] = {}
        self.external_imports: set[str] = set()
        self._sources: dict[str, _Source] = {}

    def add(self, module: str) -> None:
        """Add a module's whole top-level package, if it is local, and the local ones that it imports."""
        top_level = module.partition(".")[0]
        if top_level in self.top_levels:
            return
        roots = find_local_paths(top_level)
        if not roots:
            self.external_imports.add(module)
            return
        self.top_levels.add(top_level)
        for root in roots:
            for path in _list_package_files(root) if root.is_dir() else [root]:
                inner = path.relative_to(root).as_posix() if root.is_dir() else ""
                name = f"{top_level}/{inner}" if inner else top_level + "".join(root.suffixes)
                self._read_file(name, path)
                if path.suffix == ".py":
                    self._add_source(name, None if inner else path.parent)

    def build_tree(self) -> tuple[Tree, dict[str, bytes]]:
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(self.files.items())}
        files = tuple(File(name, digest, len(self.files[name])) for name, digest in digests.items())
        return Tree(files), {digest: self.files[name] for name, digest in digests.items()}

    def find_variables(self, mentioned: set[str]) -> Iterator[Variable]:
        """The variables that some code reads, and that the import alone may not set as they are now."""
        read = mentioned.union(*(source.read for source in self._sources.values()))
        for name, source in sorted(self._sources.items()):
            for path, value in _list_variables(sys.modules[name]) if name in sys.modules else ():
                bound = source.bindings.get(path, _FROM_IMPORT if "." in path or "*" in source.bindings else None)
                if path.rpartition(".")[2] not in read or bound is _FROM_IMPORT:
                    continue
                unchanged = type(bound) is type(value) and path in source.bindings and repr(bound) == repr(value)
                if (isinstance(value, dict | list | set) or not unchanged) and not (bound is _COMPUTED and "." in path):
                    yield Variable(name, path, value, bound is _COMPUTED)

    def _read_file(self, name: str, path: Path) -> None:
        total = sum(map(len, self.files.values())) + path.stat().st_size
        if total > MAX_BYTES:
            raise BundleError(
                f"with {path}, the local modules hold over {format_size(MAX_BYTES)}; "
                "move data out of the package and pass it with --weights"
            )
        self.files[name] = path.read_bytes()

    def _add_source(self, name: str, directory: Path | None) -> None:
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        source = self._sources[module] = _analyze_source(self.files[name])
        if module in sys.modules:
            _check_source_unchanged(sys.modules[module], source)
        for text in source.strings if directory else ():  # a lone module takes the files beside it that it names
            if directory and not text.startswith((".", "/")) and ".." not in text and os.path.isfile(directory / text):
                self._read_file(Path(text).as_posix(), directory / text)
        for imported in source.imports:
            self.add(imported)


def _list_package_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name != "__pycache__"
        )
        for name in sorted(names):
            if not name.startswith(".") and not name.endswith((".pyc", ".ipynb")):
                yield Path(directory, name)


def _list_variables(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        if name.startswith("__") or isinstance(value, types.ModuleType):
            continue
        from_notebook = getattr(value, "__module__", None) == "__main__"
        if from_notebook or not (inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "__wrapped__")):
            yield name, value
        elif type(value) is type and value.__module__ == module.__name__:
            data = [(key, item) for key, item in vars(value).items() if not hasattr(type(item), "__get__")]
            yield from ((f"{name}.{key}", item) for key, item in data if not key.startswith("__"))


def _check_source_unchanged(module: types.ModuleType, source: _Source) -> None:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    for owner in (module, *classes):
        for value in list(vars(owner).values()):
            code = value.__code__ if isinstance(value, types.FunctionType) else None
            # A reload leaves deleted functions behind, so only those that the file still has are compared.
            on_disk = source.code.get(code.co_qualname) if code and code.co_filename == module.__file__ else None
            if (
                code
                and on_disk
                and code not in on_disk
                and compute_fingerprint(code) not in map(compute_fingerprint, on_disk)
            ):
                raise BundleError(
                    f"{module.__file__} has changed since it was imported ({code.co_qualname} differs), so the "
                    f"replica would not respond as the notebook does; run importlib.reload({module.__name__}) first"
                )


@lru_cache(maxsize=2048)
def _analyze_source(data: bytes) -> _Source:
    source = _Source()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data)
            compiled = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # a file that nothing imports may be broken
        return source
    for code in walk_code(compiled):
        if code.co_flags & inspect.CO_OPTIMIZED:
            source.read.update(code.co_names)
            source.code.setdefault(code.co_qualname, []).append(code)
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                source.imports += [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(module), level=0, names=aliases):
                source.imports += [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(value=str(text)) if 0 < len(text) < 200 and "\0" not in text:
                source.strings.add(text)
    _record_bindings(tree, "", source.bindings, {"__file__"})
    return source


def _record_bindings(block: ast.AST, prefix: str, bindings: dict[str, Any], paths: set[str]) -> None:
    """`paths` are names computed from `__file__`, which only the replica's own import can get right."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [
                n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
            ]
            try:
                value = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                value = _COMPUTED
            if any(isinstance(part, ast.Name) and part.id in paths for part in ast.walk(node.value)):
                paths.update(names)
                value = _FROM_IMPORT
            for name in names:
                bindings[prefix + name] = _COMPUTED if prefix + name in bindings else value
        elif isinstance(node, ast.ImportFrom):
            if not node.level and not find_local_paths((node.module or "").partition(".")[0]):
                bindings |= {alias.asname or alias.name: _FROM_IMPORT for alias in node.names}
            else:
                bindings |= {alias.asname or alias.name: _COMPUTED for alias in node.names if alias.name != "*"}
        elif isinstance(node, ast.ClassDef):
            _record_bindings(node, f"{prefix}{node.name}.", bindings, paths)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):  # `with ... as`, `for`
            bindings[prefix + node.id] = _COMPUTED
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            _record_bindings(node, prefix, bindings, paths)

"""Deserializes a bundle into its class, in a new process or beside the running version."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import io
import marshal
import pickle
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.interface import check_python
from cortexgrid_nb.bundle.manifest import Manifest, Unit
from cortexgrid_nb.bundle.migration import is_stale_import, migrate_module_name
from cortexgrid_nb.bundle.pickling import is_importable
from cortexgrid_nb.bundle.source import load_snippet
from cortexgrid_nb.records import MIB


class LoadedBundle:
    """A bundle in this process. Its local modules must already be on `sys.path`.

    `previous` is the running version, with the same setup digest. Its setup values and unchanged large values are
    reused, and it is not modified: the new code gets its own namespace.
    """

    def __init__(
        self, manifest: Manifest, read_blob: Callable[[str], bytearray], previous: LoadedBundle | None = None
    ) -> None:
        check_python(manifest, sys.version_info[:2])
        self.manifest, self._read_blob = manifest, read_blob
        self.module = types.ModuleType(rebuild.NOTEBOOK)
        self.scope = vars(self.module)
        self.scope["__builtins__"] = builtins
        if manifest.omitted_names:
            self.scope["globals"] = functools.partial(_GuardedGlobals, self.scope, manifest.omitted_names)
        self.values: dict[str, Any] = {}
        """By unit key."""
        self.reused_keys: set[str] = set()
        self.setup_names: set[str] = set()
        """The globals that belong to the instance's setup, and that later versions take over."""
        self._memos: dict[str, dict[int, Any]] = {}
        self._started_keys: set[str] = set()
        if previous:
            self._reuse_values(previous)
        with self.install_temporarily():
            for key in self._list_load_order():
                self._load_unit(key)
            rebuild.finish(self.scope)
        self.cls: type = self.values[manifest.root]
        class_keys = [key for key, unit in manifest.units.items() if unit.kind == "class"]
        self.class_members = {key: dict(vars(self.values[key])) for key in class_keys}
        """By unit key, the attributes that the served class and its bases had before `__init__` ran."""

    def install(self) -> None:
        """Make this version `__main__`, where annotations and pickles among the weights look up notebook classes."""
        sys.modules[rebuild.NOTEBOOK] = self.module

    @contextlib.contextmanager
    def install_temporarily(self) -> Iterator[None]:
        previous_module = sys.modules[rebuild.NOTEBOOK]
        self.install()
        try:
            yield
        finally:
            sys.modules[rebuild.NOTEBOOK] = previous_module

    @functools.cached_property
    def setup_keys(self) -> list[str]:
        """The units that every version with this setup digest reuses. Classes, and what refers to one, load again."""
        keys: dict[str, None] = {}
        for key, unit in self.manifest.units.items():
            if unit.setup and unit.kind != "class" and all(reference in keys for reference in unit.refs):
                keys[key] = None
        return list(keys)

    @property
    def large_value_keys(self) -> list[str]:
        """The units outside setup that the next version reuses if they are unchanged."""
        return [key for key, unit in self.manifest.units.items() if not unit.setup and _is_large_value(unit)]

    def find_replaceable_ids(self) -> set[int]:
        """Return the ids of the classes and functions that the next version defines again."""
        memos = [self._memos[key] for key in self._memos.keys() - self.setup_keys]
        definitions = (
            value for memo in memos for value in memo.values() if isinstance(value, type | types.FunctionType)
        )
        return {id(definition) for definition in definitions if not is_importable(definition)}

    def record_setup_names(self) -> None:
        """Call this after `__init__`, which may have bound globals of its own."""
        replaceable_ids = self.find_replaceable_ids()
        for name, value in self.scope.items():
            key = f"name:{name}"
            if key in self.values and self.values[key] is value:
                is_setup = self.manifest.units[key].setup
            else:
                is_setup = not name.startswith("__") and id(value) not in replaceable_ids
            if is_setup:
                self.setup_names.add(name)

    def release_values(self) -> None:
        """Drop what the next version replaced. Reused functions keep this namespace alive as their `__globals__`."""
        for name in self.scope.keys() - self.setup_names:
            if not name.startswith("__"):
                del self.scope[name]
        for unit in self.manifest.units.values():
            if unit.kind == "member" and not unit.setup and not unit.name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    type.__delattr__(self.values[unit.owner], unit.name)
        self.values.clear()
        self.class_members.clear()
        self._memos.clear()

    def _reuse_values(self, previous: LoadedBundle) -> None:
        for key, unit in self.manifest.units.items():
            old_unit = previous.manifest.units.get(key)
            is_unchanged = old_unit is not None and (old_unit.blob, old_unit.buffers) == (unit.blob, unit.buffers)
            is_reusable = unit.kind != "class" and (unit.setup or _is_large_value(unit))
            if is_unchanged and is_reusable and self.reused_keys.issuperset(unit.refs):
                self.reused_keys.add(key)
                self.values[key], self._memos[key] = previous.values[key], previous._memos[key]
        self.setup_names = previous.setup_names
        self.scope.update({name: previous.scope[name] for name in self.setup_names if name in previous.scope})

    def _list_load_order(self) -> list[str]:
        """Order each unit after what its code uses, as far as cycles allow: unpickling may run that code."""
        units, members = self.manifest.units, defaultdict(list)
        for key, unit in units.items():
            members[unit.owner].append(key)
        roots = sorted(units, key=lambda key: units[key].kind != "state")
        return list(_walk_postorder(roots, lambda key: (*units[key].refs, *units[key].uses, *members[key]), set()))

    def _load_unit(self, root_key: str) -> None:
        """Load a unit, after the units that its pickle points into."""
        units = self.manifest.units

        def list_dependencies(key: str) -> list[str]:
            return [other for other in (*units[key].refs, units[key].owner) if other in units]

        for key in _walk_postorder([root_key] if root_key in units else [], list_dependencies, self._started_keys):
            unit = units[key]
            if key not in self.reused_keys:
                self._unpickle_unit(key, unit)
            value = self.values[key]
            if unit.kind == "member":
                type.__setattr__(self.values[unit.owner], unit.name, value)
            elif unit.kind == "name" and unit.name not in self.setup_names:
                self.scope[unit.name] = value
            elif unit.kind == "state" and key not in self.reused_keys:
                *path, name = unit.name.split(".")
                rebuild.restore_state(rebuild.attribute(unit.owner, *path), name, *value)

    def _unpickle_unit(self, key: str, unit: Unit) -> None:
        for module in unit.imports:
            if not is_stale_import(module):
                importlib.import_module(module)
        unpickler = _Unpickler(io.BytesIO(self._read_blob(unit.blob)), buffers=map(self._read_blob, unit.buffers))
        unpickler.resolve_id = self._resolve_persistent_id
        self.values[key] = unpickler.load()
        self._memos[key] = unpickler.memo.copy()

    def _resolve_persistent_id(self, persistent_id: Any) -> Any:
        match persistent_id:
            case ("scope",):
                return self.scope
            case ("unit", key, index):
                return self._memos[key][index]
            case ("source", key):
                return load_snippet(self.manifest.snippets[key])
            case ("bytecode", data):
                return marshal.loads(data)
            case ("variable", module, path):
                self._load_unit(f"state:{module}.{path}")
                return rebuild.attribute(module, *path.split("."))
        return persistent_id


def _is_large_value(unit: Unit) -> bool:
    return unit.size >= MIB and not unit.has_code


def _walk_postorder(
    roots: Iterable[str], list_children: Callable[[str], Iterable[str]], visited: set[str]
) -> Iterator[str]:
    """Depth-first traversal without recursion, since a chain of functions may be longer than the recursion limit."""
    stack = [("", iter(roots))]
    while stack:
        key, children = stack[-1]
        if child := next((child for child in children if child not in visited), None):
            visited.add(child)
            stack.append((child, iter(list_children(child))))
        else:
            stack.pop()
            if stack:
                yield key


class _Unpickler(pickle.Unpickler):
    resolve_id: Callable[[Any], Any]

    def persistent_load(self, persistent_id: Any) -> Any:
        return self.resolve_id(persistent_id)

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(migrate_module_name(module, name), name)


class _GuardedGlobals(MutableMapping[str, Any]):
    """`globals()` in a replica. It raises for a name that the notebook has and the bundle omits."""

    def __init__(self, scope: dict[str, Any], omitted_names: tuple[str, ...]) -> None:
        self._scope, self._omitted_names = scope, omitted_names

    def __getitem__(self, name: str) -> Any:
        if name in self._omitted_names and name not in self._scope:
            raise NameError(f"`{name}` is looked up at run time and was not bundled; name it in the class's code")
        return self._scope[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._scope[name] = value

    def __delitem__(self, name: str) -> None:
        del self._scope[name]

    def __iter__(self) -> Iterator[str]:
        raise NameError("globals() cannot be listed in a replica, which has only the names that the code references")

    def __len__(self) -> int:
        return len(list(iter(self)))

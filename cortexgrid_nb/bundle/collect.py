"""Traverses everything that the served class references, first through `__init__` and then the rest."""

from __future__ import annotations

import builtins
import difflib
import sys
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from cortexgrid_nb.bundle.classes import get_class_members, is_plain
from cortexgrid_nb.bundle.interface import list_endpoint_methods
from cortexgrid_nb.bundle.local_modules import Variable
from cortexgrid_nb.bundle.manifest import Kind, format_unit_key
from cortexgrid_nb.bundle.pickling import PicklingContext, UnitPickler, is_importable
from cortexgrid_nb.bundle.references import SelfUsage, analyze_self_usage, find_references
from cortexgrid_nb.bundle.source import find_snippet, parse_snippet
from cortexgrid_nb.bundle.type_imports import import_parameter_types
from cortexgrid_nb.errors import BundleError
from cortexgrid_nb.serve import APP_MARK

INERT_BASES = {"builtins", "abc", "typing"}
NOT_SETUP = {APP_MARK, "__doc__", "__annotations__"}
KERNEL_ONLY = {"get_ipython", "display", "In", "Out", "exit", "quit"}
SERIALIZATION_HINT = "Create it in __init__ instead, from `weights` or `config` if it needs a file or an address."


@dataclass
class Item:
    kind: Kind
    owner: str
    name: str
    value: Any
    referrer: str | None = None
    setup: bool = False
    uses: dict[str, None] = field(default_factory=dict)


class Collector:
    """Setup is pickled first, so that it never points into a unit which an edit may replace."""

    def __init__(self, cls: type, scope: dict[str, Any], variables: list[Variable]) -> None:
        notebook_bases = [base for base in reversed(cls.__mro__) if not is_importable(base)]
        split = tuple(notebook_bases) if all(map(is_plain, notebook_bases)) else ()
        kept = {id(v.value): (v.module, v.path) for v in reversed(variables) if _keeps_identity(v)}
        self.context = PicklingContext(scope, split, kept)
        self.items: dict[str, Item] = {}
        self.restart_reason = ""
        self.dynamic = False
        self._members: dict[str, Item] = {}
        self._queue: deque[str] = deque()
        self._undefined: dict[str, str] = {}
        self._assigned: set[str] = set()
        self._in_setup = True
        self.type_imports = import_parameter_types(list_endpoint_methods(cls), scope, self.context.shell)

        for index, base in enumerate(split or (cls,)):
            self.root = f"class{index}:{base.__name__}"
            self._add_item(self.root, Item("class", "", base.__name__, base))
            for name, value in get_class_members(base).items() if split else ():
                self._members[f"member{index}:{base.__name__}.{name}"] = Item("member", self.root, name, value)
        if library_bases := [b for b in cls.__mro__ if b not in split and b.__module__ not in INERT_BASES]:
            self._require_restart(f"{library_bases[0].__name__} may call any method while it is set up")
        self._add_variables(variables)
        for key, member in self._members.items():
            if _is_setup(member):
                self._add_item(key, member)
        self._pickle_queued_items()
        if hasattr(cls, APP_MARK) and id(getattr(cls, APP_MARK)) in self.context.pickled:
            self._require_restart("its FastAPI application is referenced by its setup")
        self._in_setup = False
        for key, member in self._members.items():
            self._add_item(key, member)
        self._pickle_queued_items()
        self._check_references()

    def _add_item(self, key: str, item: Item) -> None:
        if key not in self.items:
            item.setup = self._in_setup
            self.items[key] = item
            self._queue.append(key)

    def _add_variables(self, variables: list[Variable]) -> None:
        for variable in variables:
            value, key = variable.value, f"state:{variable.module}.{variable.path}"
            if type(value) is object:
                continue
            state: tuple[Any, Any] = (value, None)
            if self.context.module_values.get(id(value)) == (variable.module, variable.path):
                state = (type(value), (value if isinstance(value, dict | list | set) else vars(value)).copy())
            if variable.rebuilt_by_import:
                try:
                    UnitPickler(self.context).dump(state)
                except Exception:
                    continue
            self._add_item(key, Item("state", variable.module, variable.path, state))

    def _pickle_queued_items(self) -> None:
        while self._queue:
            key = self._queue.popleft()
            item, pickler = self.items[key], UnitPickler(self.context)
            try:
                pickler.add(key, item.value)
            except Exception as error:
                failed_type = type(item.value if pickler.last_object is None else pickler.last_object)
                name = f"{failed_type.__module__}.{failed_type.__qualname__}".removeprefix("builtins.")
                raise BundleError(
                    f"Cannot serialize `{item.name}`, which holds a {name} ({error}). "
                    f"It is referenced by {self._format_reference_chain(key)}. {SERIALIZATION_HINT}"
                ) from error
            for name in pickler.annotation_names:
                if name in self.type_imports:
                    self._add_name_item(key, name, self.type_imports[name])
                else:
                    self._add_name(key, name)
            for function, _ in pickler.functions:
                self._add_references(key, function)
            if self._in_setup and item.kind == "member":
                self._add_self_references(key, item, pickler)

    def _add_references(self, key: str, function: types.FunctionType) -> None:
        references, scope = find_references(function.__code__), self.context.scope
        self._assigned |= references.assigned
        for name in references.required:
            if not self._add_name(key, name) and (name in KERNEL_ONLY or not hasattr(builtins, name)):
                self._undefined.setdefault(name, key)
        for name in references.optional:
            self._add_name(key, name)
        if references.dynamic:
            self.dynamic = True
            self._require_restart(f"{format_unit_key(key)} looks names up at run time")
            for name in sorted(scope):
                if any(
                    name.startswith(part) or name.endswith(part) for part in references.fragments if part.strip("_")
                ):
                    self._add_name(key, name)

    def _add_name(self, key: str, name: str) -> bool:
        """Bundle the global `name` for unit `key`. Return whether a replica will have it."""
        if name not in self.context.scope or name.startswith("__") or self.is_kernel_name(name):
            return name in self.context.scope and name in ("__name__", "__doc__")
        self._add_name_item(key, name, self.context.scope[name])
        return True

    def _add_name_item(self, key: str, name: str, value: Any) -> None:
        self.items[key].uses[f"name:{name}"] = None
        self._add_item(f"name:{name}", Item("name", "", name, value, key))

    def is_kernel_name(self, name: str) -> bool:
        """Return whether the global `name` holds IPython's own object, and not one that the user bound."""
        if name not in KERNEL_ONLY and name != "open":
            return False
        value, shell = self.context.scope[name], self.context.shell
        if shell and name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value:
            return True
        return str(getattr(value, "__module__", "")).startswith("IPython.")

    def _add_self_references(self, key: str, item: Item, pickler: UnitPickler) -> None:
        usage = self._get_self_usage(item)
        own = _list_functions(item.value)
        wrapped = any(hasattr(function, "__wrapped__") for function in own)
        if usage.escapes or wrapped or any(function not in own for function, _ in pickler.functions if own):
            self._require_restart(f"{format_unit_key(key)} passes `self` to other code")
        for other, member in self._members.items():
            if member.name in usage.members or "__" + member.name.partition("__")[2] in usage.members:
                self._add_item(other, member)

    def _get_self_usage(self, member: Item) -> SelfUsage:
        total = SelfUsage()
        for function in _list_functions(member.value):
            snippet = find_snippet(function.__code__, self.context.shell)
            usage = analyze_self_usage(parse_snippet(snippet)) if snippet else SelfUsage(escapes=True)
            total = SelfUsage(total.members | usage.members, total.escapes or usage.escapes)
        return total

    def _check_references(self) -> None:
        for name, key in self._undefined.items():
            if name in KERNEL_ONLY:
                raise BundleError(
                    f"{self._format_reference_chain(key)} -> {name}: magics and `{name}` exist only in a notebook"
                )
            if name not in self._assigned:
                close_matches = difflib.get_close_matches(name, self.context.scope, 1)
                hint = f"Did you mean `{close_matches[0]}`?" if close_matches else "Run the cell that defines it."
                raise BundleError(f"{self._format_reference_chain(key)} -> {name}: the name is not defined. {hint}")
        units = self.context.units
        # An in-place update creates the classes again, and with them each member that points to one.
        class_keys = {key for key, item in self.items.items() if item.kind == "class"}
        class_dependent_keys = {
            key for key, item in self.items.items() if item.kind == "member" and class_keys & units[key].refs.keys()
        }
        setup_names = {item.name for item in self.items.values() if item.kind == "name" and item.setup}
        for key, item in self.items.items():
            if item.setup and item.kind != "class":
                if units[key].refs.keys() & (
                    class_dependent_keys if item.kind == "member" else class_dependent_keys | class_keys
                ):
                    self._require_restart(f"{self._format_reference_chain(key)} refers to the class itself")
                setup_names.update(
                    *(find_references(function.__code__).assigned for function, _ in units[key].functions)
                )
        for key, item in self.items.items():
            for function, _ in units[key].functions:
                rebound = find_references(function.__code__).assigned & setup_names
                if rebound and not (item.kind == "member" and function.__name__ == "__init__"):
                    self._require_restart(
                        f"{format_unit_key(key)} rebinds the global `{min(rebound)}`, which __init__ uses"
                    )

    def _require_restart(self, reason: str) -> None:
        self.restart_reason = self.restart_reason or reason

    def _format_reference_chain(self, key: str) -> str:
        keys = [key]
        while referrer := self.items[keys[-1]].referrer:
            keys.append(referrer)
        names = [format_unit_key(key) for key in reversed(keys)]
        return " -> ".join(names if len(names) <= 12 else [*names[:4], "...", *names[-4:]])


def _is_setup(member: Item) -> bool:
    """Return whether `member` may run while the instance starts: a special method, or an app with a lifespan."""
    if member.name == APP_MARK:
        router = member.value.router
        lifespans = getattr(router, "_lifespan_contexts", [router.lifespan_context])
        own = [lifespan for lifespan in lifespans if not getattr(lifespan, "__module__", "").startswith("fastapi.")]
        return bool(own or router.on_startup or router.on_shutdown)
    return member.name.startswith("__") and member.name not in NOT_SETUP


def _list_functions(member: Any) -> list[types.FunctionType]:
    """Return the functions that receive the instance or the class when a member is used."""
    if isinstance(member, staticmethod | type) or not hasattr(type(member), "__get__"):
        return []
    parts = [getattr(member, name, None) for name in ("__func__", "__wrapped__", "fget", "fset", "fdel", "func")]
    inner = [function for part in parts if part is not None for function in _list_functions(part)]
    return [member, *inner] if isinstance(member, types.FunctionType) else inner


def _keeps_identity(variable: Variable) -> bool:
    kind = type(variable.value)
    own_class = kind.__module__.partition(".")[0] == variable.module.partition(".")[0] and type(kind) is type
    plain = own_class and kind.__bases__ == (object,) and hasattr(variable.value, "__dict__")
    return kind in (dict, list, set, object) or (plain and kind.__module__ in sys.modules)

"""Pickles one unit of a bundle, with notebook code as source, and records what that code references."""

from __future__ import annotations

import enum
import functools
import io
import marshal
import pickle
import sys
import types
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.classes import Call, get_class_members, reduce_class
from cortexgrid_nb.bundle.hints import evaluate_annotate_function, find_annotation_names, read_annotations
from cortexgrid_nb.bundle.manifest import Snippet
from cortexgrid_nb.bundle.references import find_references
from cortexgrid_nb.bundle.source import ANNOTATE, find_snippet
from cortexgrid_nb.bundle.values import BUILTIN_TYPES, reduce_value
from cortexgrid_nb.calling.references import load_reference
from cortexgrid_nb.protocol.codec import is_instance
from cortexgrid_nb.records import MIB

ATOMS = frozenset({type(None), bool, int, float, str, bytes, tuple})
FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__type_params__",
)
DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def is_importable(value: Any) -> bool:
    """Whether a replica can find this very object by its module and name."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or module == rebuild.NOTEBOOK or module not in sys.modules:
        return False
    resolved: Any = sys.modules[module]
    for part in getattr(value, "__qualname__", getattr(value, "__name__", "")).split("."):
        resolved = getattr(resolved, part, None)
    return resolved is value


@dataclass
class PicklingContext:
    """What the units of one bundle have in common."""

    scope: dict[str, Any]
    split_classes: tuple[type, ...]
    """Their members are units of their own."""
    module_values: dict[int, tuple[str, str]]
    """By id, the variables of local modules whose identity the import provides."""
    units: dict[str, UnitPickler] = field(default_factory=dict)
    pickled: dict[int, Any] = field(default_factory=dict)
    ordered_sets: dict[int, tuple[Any, Call]] = field(default_factory=dict)

    @property
    def shell(self) -> Any:
        return self.scope["get_ipython"]() if "get_ipython" in self.scope else None


class UnitPickler(pickle.Pickler):
    """An object that an earlier unit holds becomes a pointer to it, so identity holds across units."""

    def __init__(self, context: PicklingContext) -> None:
        self.data = io.BytesIO()
        super().__init__(self.data, protocol=5, buffer_callback=self._is_in_band)
        self.context = context
        self.buffers: list[memoryview] = []
        self.objects: dict[int, tuple[int, Any]] = {}
        self.refs: dict[str, None] = {}
        self.functions: list[tuple[types.FunctionType, Snippet | None]] = []
        self.annotation_names: dict[str, None] = {}
        self.snippets: dict[str, Snippet] = {}
        self.bytecode: list[str] = []
        self.modules: dict[str, bool] = {}
        """Each module that loading imports, and whether a value depends on its version."""
        self.tensor_bytes: Counter[str] = Counter()
        """By device type."""
        self.callees: set[str] = set()
        self.training_layers: set[str] = set()
        """The types of its torch modules that are in training mode, and whose output depends on that."""
        self.has_code = False
        self.last_object: Any = None

    def add(self, key: str, value: Any) -> None:
        self.dump(value)
        self.objects = self.memo.copy()
        self.context.pickled.update(self.objects)
        self.context.units[key] = self

    def persistent_id(self, obj: Any) -> Any:
        object_type, context = type(obj), self.context
        if object_type in ATOMS:
            return None
        if obj is context.scope:
            return ("scope",)
        if id(obj) in context.module_values:
            return ("variable", *context.module_values[id(obj)])
        substitute = self._get_ordered_set(obj) if object_type is set or object_type is frozenset else None
        target = substitute or obj
        if id(target) in context.pickled and not self._is_process_independent(obj):
            key = next(key for key, unit in context.units.items() if id(target) in unit.objects)
            self.refs[key] = None
            return ("unit", key, context.units[key].objects[id(target)][0])
        if object_type is types.CodeType:
            return self._get_code_id(obj)
        return substitute

    def reducer_override(self, obj: Any) -> Any:
        object_type = type(obj)
        if object_type is Call:
            return NotImplemented
        if isinstance(obj, types.ModuleType):
            return self._reduce_module(obj)
        if isinstance(obj, type) and obj in BUILTIN_TYPES:
            return rebuild.attribute, ("types", BUILTIN_TYPES[obj])
        if isinstance(obj, type | types.FunctionType):
            if is_importable(obj) or (isinstance(obj, type) and not obj.__flags__ & (1 << 9)):  # not a heap type
                self.modules.setdefault(obj.__module__, False)
                return NotImplemented
            return self._reduce_class(obj) if isinstance(obj, type) else self._reduce_function(obj)
        self.last_object = obj
        if _is_training_layer(obj):
            self.training_layers.add(object_type.__name__)
        if hasattr(object_type, "__cortexgrid_reference__") and (reference := obj.__cortexgrid_reference__()):
            self.callees.add(reference.name)
            return load_reference, tuple(reference)
        if reduced := reduce_value(obj, is_importable):
            if reduced[0] is rebuild.torch_storage:
                self.tensor_bytes[obj.device.type] += obj.nbytes()
            return reduced
        by_name = callable(obj) and is_importable(obj)
        for module in [obj.__module__] if by_name else [base.__module__ for base in object_type.__mro__]:
            self.modules[module] = self.modules.get(module, False) or not (
                by_name or (callable(obj) and _is_pickled_by_name(obj))
            )
        if getattr(obj, "__module__", None) == rebuild.NOTEBOOK != object_type.__module__ and _is_pickled_by_name(obj):
            raise TypeError("it pickles as a name, which only this kernel knows")
        return NotImplemented

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < MIB:
            return True
        self.buffers.append(buffer.raw())
        return False

    def _get_ordered_set(self, items: set[Any] | frozenset[Any]) -> Call | None:
        """A set of strings iterates in another order in every process, which would change the hash."""
        sets = self.context.ordered_sets
        if id(items) not in sets:
            if not all(type(item) in ATOMS or isinstance(item, enum.Enum | type) for item in items):
                return None
            sets[id(items)] = items, Call(type(items), sorted(items, key=repr))
        return sets[id(items)][1]

    @staticmethod
    def _is_process_independent(obj: Any) -> bool:
        """A reference to such an object would be a needless dependency between units."""
        return (isinstance(obj, NAMED) and is_importable(obj)) or type(obj).__module__ == "numpy.dtypes"

    def _reduce_module(self, module: types.ModuleType) -> tuple[Any, ...]:
        if module.__name__ == rebuild.NOTEBOOK or module.__name__ not in sys.modules:
            self.last_object = module
            raise TypeError("it is a module that cannot be imported by name")
        self.modules.setdefault(module.__name__, False)
        return rebuild.attribute, (module.__name__,)

    def _reduce_class(self, cls: type) -> tuple[Any, ...]:
        self.has_code = True
        members = get_class_members(cls)
        self._record_annotations(members.get("__annotations__", {}))
        if "__pydantic_validator__" in vars(cls):
            self.modules["pydantic"] = True
        if cls in self.context.split_classes:
            return reduce_class(cls, {}, None)
        scope = self.context.scope
        return reduce_class(cls, members, scope if scope.get(cls.__name__) is cls else None)

    def _reduce_function(self, function: types.FunctionType) -> tuple[Any, ...]:
        self.has_code = True
        if function.__code__ is DISPATCHER:
            registry = dict(function.__dict__["registry"])
            return functools.singledispatch, (registry.pop(object),), registry, None, None, rebuild.fill_dispatcher
        if function.__code__.co_name == ANNOTATE:  # `update_wrapper` leaves it on a decorator object
            return rebuild.annotate, (evaluate_annotate_function(function),)
        function_globals, annotations = function.__globals__, read_annotations(function)
        module = sys.modules.get(function_globals.get("__name__", ""))
        scope: Any = function_globals
        private: dict[str, Any] = {}
        if function_globals is self.context.scope:
            self.functions.append((function, find_snippet(function.__code__, self.context.shell)))
            self._record_annotations(annotations)
        elif module is not None and vars(module) is function_globals and module.__name__ != rebuild.NOTEBOOK:
            scope = Call(vars, module)
        else:
            references = find_references(function.__code__)
            scope, private = (
                {},
                {
                    name: function_globals[name]
                    for name in references.required | references.optional
                    if name in function_globals
                },
            )
        attributes = {name: getattr(function, name) for name in FUNCTION_ATTRIBUTES}
        attributes |= {"__annotations__": annotations, "__dict__": dict(vars(function))}
        arguments = (function.__code__, scope, function.__closure__)
        return rebuild.function, arguments, (attributes, private), None, None, rebuild.fill_function

    def _get_code_id(self, code: types.CodeType) -> tuple[Any, ...]:
        if snippet := find_snippet(code, self.context.shell):
            self.snippets[snippet.key] = snippet
            return ("source", snippet.key)
        self.bytecode.append(code.co_qualname)
        # What marshal writes depends on reference counts, which are the same in every fresh copy.
        return ("bytecode", marshal.dumps(marshal.loads(marshal.dumps(code))))

    def _record_annotations(self, annotations: dict[str, Any]) -> None:
        for annotation in annotations.values():
            self.annotation_names |= dict.fromkeys(find_annotation_names(annotation))


def _is_training_layer(obj: Any) -> bool:
    if not is_instance(obj, "torch.nn", "Module") or not vars(obj).get("training"):
        return False
    name, attributes = type(obj).__name__, vars(obj)
    rate = attributes.get("p") if "Dropout" in name else attributes.get("dropout")
    return "BatchNorm" in name or (isinstance(rate, float) and rate > 0)


def _is_pickled_by_name(obj: Any) -> bool:
    """Whether the object is a function in all but type, and pickles as its name."""
    return callable(obj) and hasattr(obj, "__name__") and isinstance(obj.__reduce_ex__(5), str)

"""How a class that cannot be imported is pickled: an empty class, then its members."""

from __future__ import annotations

import abc
import dataclasses
import enum
import inspect
import operator
import types
import typing
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.hints import read_annotations

# Regenerated with the class, or different in each kernel or Python version.
REGENERATED = {
    "__annotate__",
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__dict__",
    "__firstlineno__",
    "__non_callable_proto_members__",
    "__orig_bases__",
    "__protocol_attrs__",
    "__slotnames__",
    "__slots__",
    "__static_attributes__",
    "__weakref__",
    "_abc_impl",
}
PYDANTIC_BUILT = {
    "__pydantic_complete__",
    "__pydantic_core_schema__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_setattr_handlers__",
    "__pydantic_validator__",
    "__signature__",
}
FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")


class Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def is_plain(cls: type) -> bool:
    """Whether the class is valid without its members, so that they can be pickled one by one."""
    return type(cls) in (type, abc.ABCMeta) and not issubclass(cls, tuple)


def get_class_members(cls: type) -> dict[str, Any]:
    """What the class's body, or later code, put on it."""
    skipped = PYDANTIC_BUILT | set(_list_generated_members(cls))
    if isinstance(cls, enum.EnumMeta):
        skipped |= {*cls.__members__, *vars(enum.Enum("Empty", "member"))} - {"__doc__", "__module__"}
        skipped |= {name for name in vars(cls) if name[0] == "_" == name[-1] and name[1] != "_"}
        skipped -= {name for name, value in vars(cls).items() if _is_defined_in(cls, value) and name != "__new__"}
    elif _is_named_tuple(cls):
        skipped |= set(vars(rebuild.named_tuple("Template", vars(cls)["_fields"], ()))) - {"__doc__", "__module__"}
        skipped -= {name for name, value in vars(cls).items() if _is_defined_in(cls, value)}
    skipped |= REGENERATED
    members = {
        name: value
        for name, value in vars(cls).items()
        if name not in skipped and not isinstance(value, types.MemberDescriptorType)
    }
    if vars(cls).get("_is_protocol"):
        members = {k: v for k, v in members.items() if getattr(v, "__module__", None) != "typing" or k[0] != "_"}
    annotations = read_annotations(cls)
    return members | ({"__annotations__": annotations} if annotations else {})


def reduce_class(cls: Any, members: dict[str, Any], scope: dict[str, Any] | None) -> tuple[Any, ...]:
    """`scope` is the notebook's namespace, if the class stands in it under its own name."""
    generic = vars(cls).get("__pydantic_generic_metadata__", {})
    if generic.get("origin"):
        return operator.getitem, (generic["origin"], generic["args"])
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    body |= {name: vars(cls)[name] for name in ("__slots__", "__orig_bases__") if name in vars(cls)}
    state: dict[str, Any] = {"members": members, "pydantic": "__pydantic_validator__" in vars(cls)}
    constructor_call: tuple[Any, ...] = (rebuild.empty_class, type(cls), cls.__name__, cls.__bases__, body)
    if isinstance(cls, enum.EnumMeta):
        enum_members: Any = cls.__members__
        constructor_call = (
            rebuild.enum_class,
            *constructor_call[1:],
            {name: member.value for name, member in enum_members.items()},
        )
        state["enum_members"] = {
            name: {key: value for key, value in vars(member).items() if not key.endswith("_")}
            for name, member in enum_members.items()
        }
    elif _is_named_tuple(cls):
        constructor_call = (rebuild.named_tuple, cls.__name__, cls._fields, tuple(cls._field_defaults.values()))
    elif type(cls).__name__ == "_TypedDictMeta":
        constructor_call = (rebuild.typed_dict, cls.__name__, not typing.is_typeddict(cls))
    if isinstance(cls, abc.ABCMeta):
        registered = (ref() for ref in abc._get_dump(cls)[0])  # type: ignore[attr-defined]
        state["virtual"] = sorted(filter(None, registered), key=lambda virtual: virtual.__qualname__)
    if "__dataclass_params__" in vars(cls):
        state["dataclass"] = _describe_dataclass(cls)
    if scope is not None:
        constructor_call = (rebuild.bound, Call(*constructor_call), scope)
    return constructor_call[0], constructor_call[1:], state, None, None, rebuild.fill_class


def _is_named_tuple(cls: type) -> bool:
    return tuple in cls.__bases__ and "_fields" in vars(cls)


def _is_defined_in(cls: type, value: Any) -> bool:
    function = getattr(value, "__func__", value)
    return isinstance(function, types.FunctionType) and function.__globals__.get("__name__") == cls.__module__


def _list_generated_members(cls: type) -> list[str]:
    if "__dataclass_params__" not in vars(cls):
        return []

    def is_generated(value: Any) -> bool:
        code = getattr(inspect.unwrap(value), "__code__", None) if isinstance(value, types.FunctionType) else None
        return code is not None and ("__create_fn__" in code.co_qualname or code.co_name == "_replace")

    methods = [name for name, value in vars(cls).items() if is_generated(value)]
    return [*methods, "__dataclass_fields__", "__dataclass_params__"]


def _describe_dataclass(cls: Any) -> dict[str, Any]:
    regular_fields, init_only = dataclasses.fields(cls), dataclasses._FIELD_INITVAR  # type: ignore[attr-defined]
    fields = []
    for field in cls.__dataclass_fields__.values():
        if field in regular_fields or field._field_type is init_only:
            options = {name: getattr(field, name) for name in FIELD_OPTIONS} | {"metadata": dict(field.metadata)}
            options = {name: value for name, value in options.items() if value is not dataclasses.MISSING}
            fields.append((field.name, field.type if field in regular_fields else dataclasses.InitVar, options))
    params = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
    return {
        "fields": fields,
        "params": {name: getattr(cls.__dataclass_params__, name) for name in params},
        "post_init": hasattr(cls, "__post_init__"),
        "generated": _list_generated_members(cls),
    }

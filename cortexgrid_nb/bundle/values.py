"""Values that plain pickle rejects, restores incorrectly, or writes differently in each kernel."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import logging
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.classes import Call
from cortexgrid_nb.bundle.hints import get_reference_text

Reduced = tuple[Any, ...]

# Process-wide objects. The replica uses its own, and the notebook's environment is not bundled.
SINGLETONS = (("os", "environ"), ("sys", "stdout"), ("sys", "stderr"), ("sys", "modules"), ("dataclasses", "MISSING"))
BUILTIN_TYPES = {k: name for name, k in vars(types).items() if isinstance(k, type) and k.__module__ == "builtins"}


def _reduce_with_attributes(factory: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Reduced:
    return factory, args, attributes or None, None, None, rebuild.set_attributes


def _reduce_cell(cell: types.CellType) -> Reduced:
    try:
        return _reduce_with_attributes(rebuild.cell, (), {"cell_contents": cell.cell_contents})
    except ValueError:
        return rebuild.cell, ()


def _reduce_type_variable(variable: Any) -> Reduced:
    names = ("bound", "covariant", "contravariant", "infer_variance") if type(variable) is typing.TypeVar else ()
    options = {name: getattr(variable, f"__{name}__") for name in (*names, "default")}
    return rebuild.call, (type(variable), (variable.__name__, *getattr(variable, "__constraints__", ())), options)


def _reduce_type_alias(alias: Any) -> Reduced:
    if alias.__type_params__:
        if re.search(rf"(?<![\w.]){alias.__name__}\[", repr(alias.__value__)):
            raise TypeError(f"the alias {alias.__name__} mentions itself, so it cannot have type parameters")
        return rebuild.call, (type(alias), (alias.__name__, alias.__value__), {"type_params": alias.__type_params__})
    holder: list[Any] = []
    return rebuild.type_alias, (alias.__name__, holder), (holder, alias.__value__), None, None, rebuild.fill_alias


def _reduce_forward_reference(reference: typing.ForwardRef) -> Reduced:
    """Through `typing`, since Python 3.13 lacks the class's own module."""
    return rebuild.call, (Call(rebuild.attribute, "typing", "ForwardRef"), (get_reference_text(reference),), {})


def _reduce_logger(logger: logging.Logger) -> Reduced:
    name = "" if logger is logging.root else logger.name
    return rebuild.logger, (name, logger.getEffectiveLevel(), bool(name and logger.handlers))


def _reduce_method(method: Any) -> Reduced | None:
    owner, name = method.__self__, getattr(method, "__name__", "")
    for module in ("random", "numpy.random"):  # their functions are methods of a hidden, seeded generator
        if vars(sys.modules.get(module, sys)).get(name) is method:
            return rebuild.attribute, (module, name)
    # Pickle would look the name up on the owner, which may be a class that has no members yet.
    if isinstance(method, types.MethodType) and (
        getattr(method.__func__, "__module__", None) == rebuild.NOTEBOOK or getattr(owner, name, None) != method
    ):
        return types.MethodType, (method.__func__, owner)
    return None


BY_TYPE: dict[type, Callable[[Any], Reduced | None]] = {
    types.CellType: _reduce_cell,
    types.MethodType: _reduce_method,
    types.BuiltinMethodType: _reduce_method,
    types.MappingProxyType: lambda proxy: (rebuild.mapping_proxy, (dict(proxy),)),
    type({}.keys()): lambda view: (rebuild.dict_view, ("keys", list(view))),
    type({}.values()): lambda view: (rebuild.dict_view, ("values", list(view))),
    type({}.items()): lambda view: (rebuild.dict_view, ("items", list(view))),
    type(threading.Lock()): lambda _: (rebuild.lock, (False,)),
    type(threading.RLock()): lambda _: (rebuild.lock, (True,)),
    logging.Logger: _reduce_logger,
    logging.RootLogger: _reduce_logger,
    property: lambda p: (property, (p.fget, p.fset, p.fdel, p.__doc__)),
    classmethod: lambda method: _reduce_with_attributes(classmethod, (method.__func__,), _get_marks(method)),
    staticmethod: lambda method: _reduce_with_attributes(staticmethod, (method.__func__,), _get_marks(method)),
    functools.cached_property: lambda p: _reduce_with_attributes(type(p), (p.func,), {"attrname": p.attrname}),
    functools.partialmethod: lambda p: (rebuild.call, (type(p), (p.func, *p.args), p.keywords)),
    typing.ForwardRef: _reduce_forward_reference,
    weakref.WeakKeyDictionary: lambda weak: (type(weak), (dict(weak),)),
    weakref.WeakValueDictionary: lambda weak: (type(weak), (dict(weak),)),
    dataclasses.InitVar: lambda variable: (dataclasses.InitVar, (variable.type,)),
}
# These pickle by name, which is right only for those that can be imported.
BY_TYPE_IF_UNNAMED: dict[type, Callable[[Any], Reduced]] = {
    typing.TypeVar: _reduce_type_variable,
    typing.ParamSpec: _reduce_type_variable,
    typing.TypeVarTuple: _reduce_type_variable,
    typing.TypeAliasType: _reduce_type_alias,
    typing.NewType: lambda new: (typing.NewType, (new.__name__, new.__supertype__)),
    type(functools.cache(len)): lambda cached: (rebuild.lru_cached, (cached.__wrapped__, cached.cache_parameters())),
}


def _get_marks(wrapper: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if name.startswith("__cortexgrid")}


def reduce_value(value: Any, is_importable: Callable[[Any], bool]) -> Reduced | None:
    """Return None to use pickle's default reduction."""
    value_type = type(value)
    if value_type in BY_TYPE:
        return BY_TYPE[value_type](value)
    if value_type in BY_TYPE_IF_UNNAMED and not is_importable(value):
        return BY_TYPE_IF_UNNAMED[value_type](value)
    for module, name in SINGLETONS:
        if value is getattr(sys.modules[module], name):
            return rebuild.attribute, (module, name)
    if isinstance(value, threading.Thread):
        raise TypeError("a thread runs in this kernel only")
    if reducer := BY_NAME.get(f"{value_type.__module__}.{value_type.__qualname__}"):
        return reducer(value)
    return None


def _reduce_torch_storage(storage: Any) -> Reduced | None:
    import torch

    if storage.device.type == "meta":
        return None
    device = str(storage.device) if storage.device.index else storage.device.type
    return rebuild.torch_storage, (torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy(), device)


def _reduce_torch_device(device: Any) -> Reduced | None:
    return (rebuild.torch_device, (str(device),)) if device.type == "cuda" and device.index else None


def _reduce_pydantic_decorator(decorator: Any) -> Reduced:
    anonymous = copy.copy(decorator)
    anonymous.cls_ref = decorator.cls_ref.rpartition(":")[0]
    return anonymous.__reduce_ex__(5)  # type: ignore[no-any-return]


def get_route_arguments(route: Any) -> dict[str, Any]:
    """Return the constructor arguments of a FastAPI route; its other attributes are derived."""
    names = list(inspect.signature(type(route)).parameters)
    return {name: getattr(route, name) for name in names if hasattr(route, name)}


def _reduce_route(route: Any) -> Reduced:
    return object.__new__, (type(route),), get_route_arguments(route), None, None, rebuild.fill_route


def _reduce_application(app: Any) -> Reduced:
    """Omit what the application cached while it served in the notebook."""
    state = vars(app) | {"middleware_stack": None, "openapi_schema": None}
    return object.__new__, (type(app),), state


# The first three hold a memory address in their own pickles.
BY_NAME: dict[str, Callable[[Any], Reduced | None]] = {
    "torch.storage.UntypedStorage": _reduce_torch_storage,
    "torch.storage.TypedStorage": lambda s: (rebuild.torch_typed_storage, (s._untyped_storage, s.dtype)),
    "pydantic._internal._decorators.Decorator": _reduce_pydantic_decorator,
    "torch.device": _reduce_torch_device,
    "fastapi.applications.FastAPI": _reduce_application,
    "fastapi.routing.APIRoute": _reduce_route,
    "fastapi.routing.APIWebSocketRoute": _reduce_route,
    "starlette.datastructures.State": lambda state: (type(state), (state._state,)),
    "IPython.utils.text.SList": lambda lines: (list, (list(lines),)),
}

"""The calls that a bundle's pickles make as they load.

Stored bundles name these functions, so each keeps its name and arguments for as long as its format is read.
"""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import importlib
import logging
import threading
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

NOTEBOOK = "__main__"


def attribute(module: str, *names: str) -> Any:
    return functools.reduce(getattr, names, importlib.import_module(module))


def function(code: types.CodeType, scope: dict[str, Any], closure: tuple[types.CellType, ...] | None) -> Any:
    return types.FunctionType(code, scope, None, None, closure)


def fill_function(target: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, private_globals = state
    set_attributes(target, attributes)
    target.__globals__.update(private_globals)


def annotate(annotations: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    return lambda _format: dict(annotations)


def type_alias(name: str, holder: list[Any]) -> Any:
    """Its value may mention it, so `fill_alias` supplies that later. Only the `type` statement is so lazy."""
    namespace: dict[str, Any] = {}
    exec(f"type {name} = _holder_[0]", {"_holder_": holder, "__name__": NOTEBOOK}, namespace)
    return namespace[name]


def fill_alias(_alias: Any, state: tuple[list[Any], Any]) -> None:
    holder, value = state
    holder.append(value)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def cell() -> types.CellType:
    return types.CellType()


def lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def logger(name: str, level: int, prints: bool) -> logging.Logger:
    named_logger = logging.getLogger(name)
    named_logger.setLevel(level)
    if prints and not named_logger.handlers:
        named_logger.addHandler(logging.StreamHandler())
    return named_logger


def mapping_proxy(mapping: Any) -> Any:
    return types.MappingProxyType(mapping)


def dict_view(kind: str, items: list[Any]) -> Any:
    pairs = items if kind == "items" else enumerate(items) if kind == "values" else zip(items, items, strict=True)
    return getattr(dict(pairs), kind)()


def call(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs)


def lru_cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def fill_dispatcher(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def torch_storage(data: Any, device: str) -> Any:
    import torch

    storage = (torch.from_numpy(data) if data.size else torch.empty(0, dtype=torch.uint8)).untyped_storage()
    if device == "cpu":
        return storage
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise RuntimeError("a tensor was on a GPU in the notebook, and this replica has none; pass --vram-gb")
    return storage.to(device=torch_device(device))


def torch_device(name: str) -> Any:
    """A GPU index that the notebook has and the replica lacks means the replica's first GPU."""
    import torch

    device = torch.device(name)
    is_missing = device.type == "cuda" and device.index and device.index >= torch.cuda.device_count()
    return torch.device("cuda", 0) if is_missing else device


def torch_typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


@contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """The notebook's `__init_subclass__` hooks ran there, and their effects are bundled with the class."""
    hook = "__init_subclass__"
    hooked = {c: vars(c)[hook] for b in bases for c in b.__mro__ if c.__module__ == NOTEBOOK and hook in vars(c)}
    for cls in hooked:
        type.__delattr__(cls, hook)
    try:
        yield
    finally:
        for cls, saved in hooked.items():
            type.__setattr__(cls, hook, saved)


def empty_class(meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
    """A class made without running notebook code; `fill_class` gives it its members."""
    base_metaclass: Any = next(base for base in meta.__mro__ if base.__module__ != NOTEBOOK)
    namespace = base_metaclass.__prepare__(name, bases)
    for key, value in body.items():
        namespace[key] = value
    with _without_subclass_hooks(bases):
        return base_metaclass.__new__(meta, name, bases, namespace)


def enum_class(meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any], values: dict[str, Any]) -> Any:
    return empty_class(meta, name, bases, body | values)


def named_tuple(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, defaults=defaults, module=NOTEBOOK, rename=True)


def bound(cls: type, scope: dict[str, Any]) -> type:
    """Name a class as soon as it exists: unpickling its instances may run code that mentions it."""
    scope[cls.__name__] = cls
    return cls


def fill_class(cls: Any, state: dict[str, Any]) -> None:
    for name, value in state["members"].items():
        type.__setattr__(cls, name, value)
    for name, attributes in state.get("enum_members", {}).items():
        vars(cls[name]).update(attributes)
    for virtual in state.get("virtual", ()):
        abc.ABCMeta.register(cls, virtual)
    if spec := state.get("dataclass"):
        # The generated methods have no source, so a template class with the same fields generates them again.
        fields = [(name, kind, dataclasses.field(**options)) for name, kind, options in spec["fields"]]
        hooks = {"__post_init__": None} if spec["post_init"] else {}
        template = dataclasses.make_dataclass(cls.__name__, fields, namespace=hooks, **spec["params"])
        for name in spec["generated"]:
            if name in vars(template):
                type.__setattr__(cls, name, vars(template)[name])
    if state.get("pydantic"):
        pending_models.append(cls)


pending_models: list[Any] = []
"""Pydantic models whose validators are built once every class that they mention is complete."""


pending_routes: list[tuple[Any, dict[str, Any]]] = []
"""FastAPI routes, which need those validators."""


def fill_route(route: Any, arguments: dict[str, Any]) -> None:
    pending_routes.append((route, arguments))


def finish(scope: dict[str, Any]) -> None:
    import pydantic.dataclasses

    routes, pending_routes[:] = pending_routes.copy(), []
    models, pending_models[:] = pending_models.copy(), []
    for model in models:
        for attribute_name in ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"):
            if attribute_name in vars(model):
                type.__delattr__(model, attribute_name)
    for model in models:
        rebuild = getattr(model, "model_rebuild", None)
        rebuild = rebuild or functools.partial(pydantic.dataclasses.rebuild_dataclass, model)
        rebuild(force=True, raise_errors=False, _types_namespace=scope)
    for route, arguments in routes:
        route.__init__(**arguments)


def typed_dict(name: str, extended: bool) -> Any:
    factory: Any = attribute("typing_extensions", "TypedDict") if extended else typing.TypedDict
    return factory(name, {})


def restore_state(owner: Any, name: str, value: Any, contents: Any) -> None:
    """Give a local module's variable the value it had in the notebook.

    With `contents`, `value` is a type. The object that the import made is then refilled, since defaults
    and other modules may already point to it.
    """
    if contents is None:
        setattr(owner, name, value)
        return
    if type(target := getattr(owner, name, None)) is not value:
        setattr(owner, name, target := value.__new__(value))
    container: Any = target if value in (dict, list, set) else vars(target)
    container.clear()
    (container.extend if value is list else container.update)(contents)

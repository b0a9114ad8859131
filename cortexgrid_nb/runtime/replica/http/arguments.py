"""An endpoint's parameters: validation and conversion by annotation, and the schema that describes them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import pydantic
from pydantic import ConfigDict, PlainValidator, TypeAdapter, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic_core import SchemaValidator, core_schema

from cortexgrid_nb.bundle.hints import get_signature, read_annotations
from cortexgrid_nb.bundle.interface import find_request_parameter
from cortexgrid_nb.bundle.type_imports import import_type_checking_name, read_module_source
from cortexgrid_nb.protocol import codec, frames
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http.converters import FILE_HINT, find_converter, to_image, to_path
from cortexgrid_nb.runtime.replica.http.uploads import UploadConverter, find_file_kind

CONFIG = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64", ser_json_bytes="base64")
Parameter = inspect.Parameter
VARIADIC_ARGUMENTS: Any = object()
"""The key for what goes to `*args`."""
PLAIN_CONTAINERS = ("list", "tuple", "set", "Sequence", "Iterable")
NON_SCHEMA_KEYS = ("default", "expected", "members", "metadata", "serialization")
MAX_REPORTED_ERRORS = 100
FILE_SCHEMAS: dict[Any, dict[str, Any]] = {
    to_image: {"type": "string", "format": "base64"},
    to_path: {"type": "string", "format": "path"},
}


class Arguments:
    def __init__(self, method: Callable[..., Any], *, batched: bool) -> None:
        self._signature = get_signature(method)
        self._name = method.__name__
        self.request_parameter = find_request_parameter(method)
        self.hints: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        kinds = {parameter.kind for parameter in self._signature.parameters.values()}
        scope = getattr(inspect.unwrap(method), "__globals__", {})
        for name, parameter in self._signature.parameters.items():
            if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                hint = _resolve_annotation(parameter.annotation, scope)
                hint = self.hints[name] = _get_item_type(hint) if batched else hint
                if parameter.default is None:
                    hint = typing.Optional[hint]  # noqa: UP045
                fields[name] = (hint, parameter.default)
        self._defaults = {name: default for name, (_, default) in fields.items() if default is not Parameter.empty}
        file_names = [name for name, hint in self.hints.items() if find_file_kind(hint)]
        self.file_parameters = [name for name in file_names if name not in self._defaults] or file_names
        """Those that a raw body could fill."""
        self._positional = [n for n, p in self._signature.parameters.items() if p.kind is Parameter.POSITIONAL_ONLY]
        self._batched, self._is_variadic = batched, Parameter.VAR_POSITIONAL in kinds and not batched
        # Fields are numbered because a parameter may be called anything, `model_config` or `_x` included.
        self._names = {f"p{index}": name for index, name in enumerate(fields)}
        create_model: Any = pydantic.create_model
        self.model = create_model(
            f"{self._name}_arguments",
            __config__=CONFIG | ConfigDict(extra="allow" if Parameter.VAR_KEYWORD in kinds else "forbid"),
            **{key: _create_field(name, *fields[name]) for key, name in self._names.items()},
        )
        self.model.model_rebuild(_types_namespace=scope)  # an undefined field type fails now, not on each call
        self._validator = SchemaValidator(_harden_schema(self.model.__pydantic_core_schema__), _use_prebuilt=False)
        result = _resolve_annotation(self._signature.return_annotation, scope)
        self.result = _get_item_type(result) if batched or inspect.isgeneratorfunction(method) else result

    def from_json(self, body: bytes) -> dict[str, Any]:
        return self._validate(self._validator.validate_json, body.strip() or b"{}")

    def from_msgpack(self, body: bytes, converter: UploadConverter | None = None) -> dict[str, Any]:
        try:
            args, kwargs = codec.unpack(body)
            names = [n for n, p in self._signature.parameters.items() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
            if len(args) > len(names) and not self._is_variadic:
                raise TypeError(f"it takes {len(names)} positional arguments, not {len(args)}")
            arguments = dict(**dict(zip(names, args, strict=False)), **kwargs)
        except Exception as error:
            raise HTTPError(422, f"{self._name}: {error or 'the body cannot be read'}") from error
        converter = converter or UploadConverter()
        extra_args = [converter.convert_value(value, Any) for value in args[len(names) :]]
        return self.from_values(arguments, converter) | (
            {VARIADIC_ARGUMENTS: (names, extra_args)} if extra_args else {}
        )

    def from_values(self, values: dict[str, Any], converter: UploadConverter) -> dict[str, Any]:
        converted = {}
        for name, value in values.items():
            hint = self.hints.get(name, Any)
            try:
                converted[name] = _convert_to_rows(converter.convert_value(value, hint), hint)
            except ValueError as error:
                raise HTTPError(422, f"{self._name}: {name}: {error}") from error
        return self._validate(self._validator.validate_python, converted)

    def call(self, method: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        if not self._positional and VARIADIC_ARGUMENTS not in kwargs:
            return method(**kwargs)
        rest = self._defaults | kwargs
        names, variadic = rest.pop(VARIADIC_ARGUMENTS, (self._positional, ()))
        return method(*[rest.pop(name) for name in names], *variadic, **rest)

    def _validate(self, validate: Callable[[Any], pydantic.BaseModel], data: Any) -> dict[str, Any]:
        try:
            parsed = validate(data)
        except pydantic.ValidationError as error:
            if error.error_count() > MAX_REPORTED_ERRORS:
                raise HTTPError(422, f"{self._name}: {error.error_count()} arguments or fields are invalid") from None
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            lines = [f"{'.'.join(map(str, p['loc'])) or 'the body'}: {p['msg']}" for p in problems[:5]]
            if any(problem["type"] in ("bytes_type", "bytes_invalid_encoding") for problem in problems):
                lines[-1] += FILE_HINT
            raise HTTPError(422, f"{self._name}: " + "; ".join(lines), detail=problems) from error
        # The default of an omitted argument stays the method's own object.
        values = {self._names[key]: value for key, value in vars(parsed).items() if value is not Parameter.empty}
        return (self._defaults if self._batched else {}) | values | (parsed.model_extra or {})


def _create_field(name: str, hint: Any, default: Any) -> tuple[Any, Any]:
    if isinstance(default, FieldInfo):
        return Annotated[_add_converters(hint), pydantic.Field(alias=name)], default
    if default is Parameter.empty:
        return _add_converters(hint), pydantic.Field(alias=name)
    shown: Any = {"default": default} if isinstance(default, bool | int | float | str) else {}
    omitted = pydantic.Field(alias=name, default_factory=lambda: Parameter.empty, json_schema_extra=shown)
    return _add_converters(hint), omitted


def _resolve_annotation(annotation: Any, scope: dict[str, Any]) -> Any:
    """Evaluate `annotation`. One that has an undefined name checks nothing, as in the notebook."""
    if annotation is not Parameter.empty:
        try:
            holder = types.SimpleNamespace(__annotations__={"hint": annotation})
            return _expand_alias(typing.get_type_hints(holder, scope, include_extras=True)["hint"])
        except NameError as error:
            # The bundle supplies the notebook's `TYPE_CHECKING` imports; those of a module are in its source.
            sources = read_module_source(scope.get("__name__", "")) if error.name not in scope else []
            if imported := import_type_checking_name(error.name or "", sources, scope.get("__package__")):
                return _resolve_annotation(annotation, scope | imported)
    return Any


def _expand_alias(hint: Any) -> Any:
    """Return the value of an alias from a `type` statement."""
    alias = get_origin(hint) or hint
    if not isinstance(alias, typing.TypeAliasType) or find_converter(hint):
        return hint
    arguments = dict(zip(alias.__type_params__, get_args(hint), strict=False))
    value = alias.__value__
    if isinstance(value, typing.TypeVar):
        return _expand_alias(arguments.get(value, Any))
    free = getattr(value, "__parameters__", ()) if arguments else ()
    return _expand_alias(value[tuple(arguments.get(parameter, Any) for parameter in free)] if free else value)


def _get_item_type(hint: Any) -> Any:
    return get_args(hint)[0] if get_args(hint) and not find_converter(hint) else hint if find_converter(hint) else Any


def create_result_adapter(hint: Any) -> TypeAdapter[Any]:
    with contextlib.suppress(pydantic.PydanticUserError):
        adapter: TypeAdapter[Any] = TypeAdapter(_add_converters(hint))
        adapter.json_schema()
        return adapter
    return TypeAdapter(Any)


def _add_converters(hint: Any, enclosing_hints: tuple[Any, ...] = ()) -> Any:
    """Return the hint, with arrays and frames replaced by types that pydantic can fill from JSON."""
    if convert := find_converter(hint):
        schema = FILE_SCHEMAS.get(convert, {"type": "array", "items": {}})
        return Annotated[Any, PlainValidator(lambda value, info: convert(value, info)), WithJsonSchema(schema)]
    if (value := _expand_alias(hint)) is not hint and hint not in enclosing_hints:
        return _add_converters(value, (*enclosing_hints, hint))
    if typing.is_typeddict(hint) and hint not in enclosing_hints:
        scope = vars(sys.modules[hint.__module__])
        member_hints = {name: _resolve_annotation(member, scope) for name, member in read_annotations(hint).items()}
        members = {name: _add_converters(member, (*enclosing_hints, hint)) for name, member in member_hints.items()}
        marked = {name: m if name in hint.__required_keys__ else typing.NotRequired[m] for name, m in members.items()}
        return typing.cast(Any, typing.TypedDict)(hint.__name__, marked)
    if typing.is_typeddict(hint) or getattr(hint, "_is_protocol", False):  # nothing that a value can be checked against
        return Any
    origin, arguments = get_origin(hint), get_args(hint)
    if not arguments or origin is typing.Literal:
        return hint
    if origin in (typing.Required, typing.NotRequired, typing.ReadOnly):
        return _add_converters(arguments[0], enclosing_hints)
    if origin is Annotated:
        return Annotated[_add_converters(arguments[0], enclosing_hints), *arguments[1:]]
    inner = tuple(_add_converters(argument, enclosing_hints) for argument in arguments)
    if inner == arguments:
        return hint
    return functools.reduce(operator.or_, inner) if origin in (typing.Union, types.UnionType) else origin[inner]


def _harden_schema(node: Any) -> Any:
    """Return a copy of a core schema that stops at a container's first invalid item, and takes no `str` for `bytes`.

    Pydantic otherwise builds an error for every item, and decodes a Python string as it does a JSON one, as base64.
    A `Path` field of a model takes no string either: if the method returned it, the caller would get that file.
    """
    if isinstance(node, list):
        return [_harden_schema(item) for item in node]
    if type(node) is not dict:
        return node
    is_schema = isinstance(node.get("type"), str)
    schema = {key: item if is_schema and key in NON_SCHEMA_KEYS else _harden_schema(item) for key, item in node.items()}
    if is_schema and node["type"] in ("list", "tuple", "set", "frozenset", "dict"):
        return schema | {"fail_fast": True}
    if is_schema and node["type"] == "lax-or-strict":
        path_class = node["strict_schema"].get("python_schema", {}).get("cls")
        if isinstance(path_class, type) and issubclass(path_class, Path):
            return core_schema.with_info_plain_validator_function(to_path, ref=node.get("ref"))
    if is_schema and node["type"] == "bytes":
        reference = schema.pop("ref", None)
        return core_schema.json_or_python_schema(schema, schema | {"strict": True}, ref=reference)
    return schema


def _convert_to_rows(value: Any, hint: Any) -> Any:
    """Convert an array or a frame to its rows if `hint` is a list type."""
    hint = next(iter(get_args(hint)), hint) if get_origin(hint) in (typing.Union, types.UnionType, Annotated) else hint
    if type(value) is list or getattr(hint, "__name__", "") not in PLAIN_CONTAINERS:
        return value
    rows_are_lists = getattr(_get_item_type(hint), "__name__", "") in PLAIN_CONTAINERS
    if frames.is_arrow_data(value):
        return frames.list_rows(value, as_records=not rows_are_lists)
    if not hasattr(value, "__array__"):
        return value
    if not codec.is_instance(value, "pandas", "DataFrame"):
        return value.tolist()
    return value.to_numpy(object).tolist() if rows_are_lists else value.to_dict("records")

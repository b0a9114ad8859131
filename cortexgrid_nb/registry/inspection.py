"""Reads literals and functions' defaults from a bundle's pickles, without importing or running what they name."""

import ast
import contextlib
import hashlib
import io
import pickle
import reprlib
from typing import Any

from cortexgrid_nb.bundle.manifest import Manifest, format_unit_key
from cortexgrid_nb.bundle.source import parse_snippet


class Placeholder:
    """Stands for a global that a pickle names, or for what calling it gives."""

    name = ""
    calls: list["Placeholder"]
    arguments: tuple[Any, ...]
    state: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        self = super().__new__(cls)
        vars(self).update(arguments=arguments, state=[])
        cls.calls.append(self)
        return self

    def __setstate__(self, state: Any) -> None:
        self.state.append(state)

    append = extend = __setstate__

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state.append((key, value))

    def __call__(self, *arguments: Any) -> "Placeholder":
        return type(self)(self, *arguments)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        contents = repr((self.arguments, self.state))
        return f"<{self.name} {hashlib.sha256(contents.encode()).hexdigest()[:8]}>"


class _GlobalName(type):
    def __repr__(cls) -> str:
        return str(vars(cls)["name"])


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, buffer_digests: tuple[str, ...] = ()) -> None:
        super().__init__(io.BytesIO(data), buffers=[digest.encode() for digest in buffer_digests])
        self.calls: list[Placeholder] = []
        self.is_literal = True

    def find_class(self, module: str, name: str) -> Any:
        self.is_literal = False
        return _GlobalName(name, (Placeholder,), {"name": name, "calls": self.calls})

    def persistent_load(self, persistent_id: Any) -> Any:
        self.is_literal = False
        match persistent_id:
            case ("unit", key, _):
                return _GlobalName("unit", (), {"name": format_unit_key(key)})
        return persistent_id


def read_literal(data: bytes) -> tuple[Any] | None:
    """Return the value in a tuple, or None if it is not made of built-in types alone."""
    unpickler = _InertUnpickler(data)
    try:
        value = unpickler.load()
    except Exception:  # a placeholder cannot stand for everything
        return None
    return (value,) if unpickler.is_literal else None


def read_defaults(manifest: Manifest, data: bytes, buffer_digests: tuple[str, ...]) -> dict[str, str]:
    """Return the `repr` of each default of the functions in a pickle, under a name like `Model.predict(k)`."""
    unpickler, defaults = _InertUnpickler(data, buffer_digests), {}
    with contextlib.suppress(Exception):  # the functions that were read before it are still compared
        unpickler.load()
    for call in unpickler.calls:
        if call.name == "fill_function" and (code_id := call.arguments[0].arguments[0])[0] == "source":
            snippet, attributes = manifest.snippets[code_id[1]], call.arguments[1][0]
            parameters: ast.arguments = parse_snippet(snippet).args
            names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
            values = dict(zip(reversed(names), reversed(attributes["__defaults__"] or ()), strict=False))
            for name, value in (values | (attributes["__kwdefaults__"] or {})).items():
                defaults[f"{snippet.qualname}({name})"] = repr(value)
    return defaults

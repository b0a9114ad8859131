"""What differs between two versions. It runs none of their code."""

import difflib
import io
import pickle
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from cortexgrid_nb.bundle.manifest import Manifest, Unit, format_unit_key
from cortexgrid_nb.records import ModelRequirements, Records, format_size
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.tree import File, Tree
from cortexgrid_nb.store.versions import Contents

MAX_LITERAL_BYTES = 4096
MAX_SOURCE_BYTES = 2**20

type Kind = Literal["code", "value", "weights", "config", "package", "requirement", "setting"]


@dataclass(frozen=True)
class VersionChange:
    kind: Kind
    name: str
    before: str | None
    """None if the newer version added it."""
    after: str | None
    """None if the newer version removed it."""
    diff: str = field(default="", repr=False)
    """For code, a unified diff."""


class VersionDiff(Records[VersionChange]):
    """A table of changes. As text, the diff of the code follows it."""

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *(change.diff for change in self if change.diff)])


@dataclass(frozen=True)
class VersionData:
    contents: Contents
    manifest: Manifest
    requirements: ModelRequirements


class _LiteralUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("not a literal")


def compare_versions(store: Store, old: VersionData, new: VersionData) -> VersionDiff:
    def compare[T](
        kind: Kind, select: Callable[[VersionData], Mapping[str, T]], describe: Callable[[T], str] = str
    ) -> Iterator[VersionChange]:
        before, after = select(old), select(new)
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                old_text, new_text = (describe(values[name]) if name in values else None for values in (before, after))
                if kind == "code":
                    yield _create_code_change(name, old_text, new_text)
                else:
                    yield VersionChange(kind, name, old_text, new_text)

    def list_weights(version: VersionData) -> dict[str, File]:
        tree = store.get_document(version.contents.weights, Tree) if version.contents.weights else Tree()
        return {file.path: file for file in tree.files}

    def read_module(file: File) -> str:
        if file.size > MAX_SOURCE_BYTES or not file.path.endswith(".py"):
            return _describe_file(file)
        return _read_blob(store, file.digest).decode(errors="replace")

    code_changes = [
        *compare("code", _list_functions),
        *compare("code", lambda version: {file.path: file for file in version.manifest.modules.files}, read_module),
    ]
    changed_names = {name for change in code_changes for name in (change.name, change.name.partition(".")[0])}
    value_changes = compare("value", _list_values, lambda value: _describe_unit(store, value.unit))
    return VersionDiff(
        [
            *code_changes,
            *(change for change in value_changes if change.name not in changed_names),
            *compare("weights", list_weights, _describe_file),
            *compare("config", lambda version: version.contents.config),
            *compare("package", lambda version: {r.name: r.spec for r in version.manifest.requirements}),
            *compare("requirement", lambda version: vars(version.requirements), "{:g}".format),
            *compare("setting", lambda version: version.manifest.library_settings),
        ]
    )


@dataclass(frozen=True)
class _Value:
    digests: tuple[str, ...]
    unit: Unit = field(compare=False)


def _list_values(version: VersionData) -> dict[str, _Value]:
    units = version.manifest.units
    return {format_unit_key(key): _Value((unit.blob, *unit.buffers), unit) for key, unit in units.items()}


def _list_functions(version: VersionData) -> dict[str, str]:
    """Several functions can have one qualified name, as lambdas do."""
    texts: dict[str, list[str]] = {}
    for snippet in version.manifest.snippets.values():
        texts.setdefault(snippet.qualname, []).append(snippet.text)
    return {name: "\n".join(sorted(parts)) for name, parts in texts.items()}


def _create_code_change(name: str, before: str | None, after: str | None) -> VersionChange:
    old_lines, new_lines = (before or "").splitlines(), (after or "").splitlines()
    diff = "\n".join(difflib.unified_diff(old_lines, new_lines, name, name, lineterm=""))
    sizes = [None if text is None else f"{len(text.splitlines())} line(s)" for text in (before, after)]
    return VersionChange("code", name, sizes[0], sizes[1], diff)


def _describe_file(file: File) -> str:
    return f"{format_size(file.size)}, {file.digest[:8]}"


def _describe_unit(store: Store, unit: Unit) -> str:
    if unit.size <= MAX_LITERAL_BYTES and not unit.buffers:
        try:
            value: Any = _LiteralUnpickler(io.BytesIO(_read_blob(store, unit.blob))).load()
        except pickle.UnpicklingError:
            pass
        else:
            return reprlib.Repr(maxstring=80).repr(value)
    return f"{unit.type_name}, {format_size(unit.size)}, {(unit.blob, *unit.buffers)[-1][:8]}"


def _read_blob(store: Store, digest: str) -> bytes:
    store.get_blob(digest, data := io.BytesIO())
    return data.getvalue()

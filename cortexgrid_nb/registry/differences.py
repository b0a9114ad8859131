"""What differs between two versions. It runs none of their code."""

import difflib
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from cortexgrid_nb.bundle.manifest import Manifest, Unit, compute_digest, format_unit_key
from cortexgrid_nb.records import ModelRequirements, Records, format_size
from cortexgrid_nb.registry.inspection import read_defaults, read_literal
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.tree import File, Tree
from cortexgrid_nb.store.versions import Contents

MAX_TEXT_LENGTH = 80
MAX_DIFF_LINES = 5000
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
    """For code and long values, a unified diff."""


class VersionDiff(Records[VersionChange]):
    """A table of changes. As text, the diff of the code follows it."""

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *(change.diff for change in self if change.diff)])


@dataclass(frozen=True)
class VersionData:
    contents: Contents
    manifest: Manifest
    requirements: ModelRequirements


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
                    yield _create_value_change(kind, name, old_text, new_text)

    def list_weights(version: VersionData) -> dict[str, File]:
        tree = store.get_document(version.contents.weights, Tree) if version.contents.weights else Tree()
        return {file.path: file for file in tree.files}

    def read_module(file: File) -> str:
        if file.size > MAX_SOURCE_BYTES or not file.path.endswith(".py"):
            return _describe_file(file)
        return _read_blob(store, file.digest).decode(errors="replace")

    def list_defaults(version: VersionData) -> dict[str, str]:
        """A function's unit holds their values, which its source only names."""
        units = [unit for unit in version.manifest.units.values() if unit.has_code and unit.blob not in common_blobs]
        found = [read_defaults(version.manifest, _read_blob(store, unit.blob), unit.buffers) for unit in units]
        return {name: text for defaults in found for name, text in defaults.items()}

    common_blobs = {unit.blob for unit in old.manifest.units.values() if not unit.buffers}
    common_blobs &= {unit.blob for unit in new.manifest.units.values()}
    default_changes = [change for change in compare("value", list_defaults) if change.before and change.after]
    code_changes = [
        *compare("code", _list_functions),
        *compare("code", lambda version: {file.path: file for file in version.manifest.modules.files}, read_module),
    ]
    changed_names = {name for change in code_changes for name in (change.name, change.name.partition(".")[0])}
    changed_names |= {change.name.partition("(")[0] for change in default_changes}
    value_changes = compare("value", _list_values, lambda value: _describe_unit(store, value.unit))
    return VersionDiff(
        [
            *code_changes,
            *default_changes,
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
    is_small = unit.size <= MAX_SOURCE_BYTES and not unit.buffers
    if is_small and (literal := read_literal(_read_blob(store, unit.blob))):
        return repr(literal[0])
    return f"{unit.type_name}, {format_size(unit.size)}, {compute_digest(unit.blob, unit.buffers)[:8]}"


def _create_value_change(kind: Kind, name: str, before: str | None, after: str | None) -> VersionChange:
    """Long texts are cut to where they first differ, and get a diff."""
    texts = [text or "" for text in (before, after)]
    if max(map(len, texts)) <= MAX_TEXT_LENGTH:
        return VersionChange(kind, name, before, after)
    common_length = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *texts)))
    start = max(common_length - MAX_TEXT_LENGTH // 3, 0)
    end = start + MAX_TEXT_LENGTH
    old_text, new_text = (
        text and ("..." if start else "") + text[start:end] + ("..." if end < len(text) else "")
        for text in (before, after)
    )
    old_lines, new_lines = (re.split(r"(?<=\\n)|(?<=[,.] )|\n", text) for text in texts)
    is_comparable = before and after and len(old_lines) + len(new_lines) <= MAX_DIFF_LINES
    diff = difflib.unified_diff(old_lines, new_lines, name, name, lineterm="") if is_comparable else ()
    return VersionChange(kind, name, old_text, new_text, "\n".join(diff))


def _read_blob(store: Store, digest: str) -> bytes:
    store.get_blob(digest, data := io.BytesIO())
    return data.getvalue()

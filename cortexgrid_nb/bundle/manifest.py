"""What a bundle holds. The manifest is a stored document; everything large is a blob that it names."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config

from cortexgrid_nb.store.tree import Tree

Kind = Literal["class", "member", "name", "state"]
STORED_NAMES = ConfigDict(serialize_by_alias=True)
"""A field's alias is its name in format 1."""


def compute_digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@with_config(STORED_NAMES)
@dataclass(frozen=True)
class Snippet:
    """The source of one function, and what it takes to compile it out of context."""

    text: str
    qualname: str
    free: tuple[str, ...]
    lazy_annotations: bool
    source_name: Annotated[str, Field(alias="place")] = field(compare=False)
    """The cell or file that holds the text."""
    line: int = field(compare=False)

    @property
    def key(self) -> str:
        """Excludes the source location, so that running cells in another order changes no hash."""
        return compute_digest(self.text, self.qualname, self.free, self.lazy_annotations)[:20]


@dataclass(frozen=True)
class Unit:
    """One pickle: the served class, one of its members, a notebook name, or a local module's variable."""

    kind: Kind
    owner: str
    """The unit of the class for a member, the module for state."""
    name: str
    blob: str
    buffers: tuple[str, ...]
    size: int
    type_name: str
    refs: tuple[str, ...]
    """Units that hold objects which this pickle points to."""
    uses: tuple[str, ...]
    """Units that its code may look up."""
    imports: tuple[str, ...]
    has_code: bool
    setup: bool
    """`__init__` may use it, so a change needs a new instance."""


@dataclass(frozen=True)
class Requirement:
    name: str
    spec: str
    """What is installed where the node cannot satisfy it."""
    strict: bool
    """The node's installed version is accepted only if it matches `spec`."""


@dataclass(frozen=True)
class Endpoint:
    name: str
    parameters: tuple[tuple[str, str, bool, str], ...]
    """Name, kind, whether it has a default, and annotation."""
    doc: str


@with_config(STORED_NAMES)
@dataclass(frozen=True)
class Manifest:
    class_name: str
    root: str
    units: dict[str, Unit]
    snippets: dict[str, Snippet]
    modules: Tree
    requirements: tuple[Requirement, ...]
    endpoints: tuple[Endpoint, ...]
    own_routes: bool
    python: tuple[int, int]
    bytecode: tuple[str, ...]
    """Functions whose source was not found. They load on the same Python version only."""
    omitted_names: Annotated[tuple[str, ...], Field(alias="left_behind")]
    """The notebook's other names, if the code looks names up at run time."""
    restart_reason: Annotated[str, Field(alias="entangled")]
    """Why every edit needs a new instance, if it does."""
    library_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By library, the notebook's settings that differ from the defaults."""
    tensor_bytes: int = 0
    """The size of its torch tensors."""
    cuda_bytes: int = 0
    """The size of those that load onto a GPU."""
    callees: tuple[str, ...] = ()
    """The deployed models that the class references."""
    openai_paths: tuple[str, ...] = ()
    app_cors: dict[str, Any] | None = None
    """The arguments of the CORSMiddleware of its own FastAPI application."""

    def __post_init__(self) -> None:
        if self.own_routes and self.endpoints:  # only an older `PyfuncModel` had both; it now has plain endpoints
            object.__setattr__(self, "own_routes", False)

    def _compute_digest(self, units: dict[str, Unit]) -> str:
        return compute_digest(
            [(key, unit.blob, unit.buffers, unit.imports) for key, unit in sorted(units.items())],
            [(file.path, file.digest) for file in self.modules.files],
            [(requirement.spec, requirement.strict) for requirement in self.requirements],
            *([self.library_settings] if self.library_settings else []),
        )

    @property
    def content_digest(self) -> str:
        return self._compute_digest(self.units)

    @property
    def setup_digest(self) -> str:
        return self._compute_digest({key: unit for key, unit in self.units.items() if unit.setup})

    @property
    def imports(self) -> list[str]:
        return sorted({module for unit in self.units.values() for module in unit.imports})

    def list_blobs(self) -> set[str]:
        in_units = {digest for unit in self.units.values() for digest in (unit.blob, *unit.buffers)}
        return in_units | {file.digest for file in self.modules.files}

    def list_changes(self, old: Manifest, *, setup_only: bool) -> list[str]:
        """Return the names of the units, files and settings that differ from `old`."""

        def list_versions(manifest: Manifest) -> dict[str, object]:
            versions: dict[str, object] = {file.path: file.digest for file in manifest.modules.files}
            versions["packages"] = manifest.requirements
            versions |= {f"the settings of {name}": values for name, values in manifest.library_settings.items()}
            units = manifest.units.items()
            return versions | {key: (u.blob, u.buffers) for key, u in units if u.setup or not setup_only}

        before, after = list_versions(old), list_versions(self)
        return [format_unit_key(key) for key in {**after, **before} if before.get(key) != after.get(key)]


def format_unit_key(unit_key: str) -> str:
    """Return the name that the user knows a unit by: `forest`, `Digits.predict`."""
    return unit_key.rpartition(":")[2]

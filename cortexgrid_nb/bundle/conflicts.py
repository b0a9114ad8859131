"""Requirements that a replica could install but not run with, found before anything is stored."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterable

from packaging.requirements import Requirement as ParsedRequirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from cortexgrid_nb.bundle.manifest import Requirement
from cortexgrid_nb.errors import InvalidRequest

MINOR_VERSION_PICKLES = frozenset({"scikit-learn"})
"""Libraries that cannot load the objects of a later minor version. Most others fail only across major versions."""


def check_overrides(pins: Iterable[Requirement], overrides: Iterable[Requirement]) -> None:
    """`pins` are the kernel's versions. A strict one has created a value that the bundle holds."""
    strict_pins = {pin.name: ParsedRequirement(pin.spec).specifier for pin in pins if pin.strict}
    for override in overrides:
        if conflict := find_runtime_conflict(override):
            raise InvalidRequest(f"--pip {override.spec} conflicts with {conflict}, which every replica needs")
        for pin in strict_pins.get(override.name, ()):
            if pin.operator == "==" and "*" not in pin.version:
                version = Version(pin.version)
                oldest = f"{version.major}.{version.minor if override.name in MINOR_VERSION_PICKLES else 0}"
                if _excludes(override, SpecifierSet(f">={oldest}.dev0")):
                    raise InvalidRequest(
                        f"--pip {override.spec} cannot load the values that the class holds, which {override.name} "
                        f"{version} created; allow {oldest} or later, or create them in a kernel with that version"
                    )


def find_runtime_conflict(requirement: Requirement) -> str | None:
    """Return the requirement of Ray Serve that no version within `requirement` satisfies, if there is one."""
    for needed in _list_runtime_requirements():
        if canonicalize_name(needed.name) == requirement.name and _excludes(requirement, needed.specifier):
            return f"Ray Serve's {needed.name}{needed.specifier}"
    return None


def _excludes(requirement: Requirement, versions: SpecifierSet) -> bool:
    parsed = ParsedRequirement(requirement.spec)
    applies = parsed.marker is None or parsed.marker.evaluate()
    return applies and (parsed.specifier & versions).is_unsatisfiable()


@functools.cache
def _list_runtime_requirements() -> list[ParsedRequirement]:
    """Those of `ray[serve]`, and of the two libraries that it calls on every request."""
    texts = [text for name in ("ray", "fastapi", "starlette") for text in importlib.metadata.requires(name) or ()]
    parsed = map(ParsedRequirement, texts)
    return [item for item in parsed if item.marker is None or item.marker.evaluate({"extra": "serve"})]

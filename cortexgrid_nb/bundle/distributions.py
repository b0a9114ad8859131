"""Where a module comes from, and the pinned distribution that provides an installed one."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as ParsedRequirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from cortexgrid_nb.bundle.conflicts import check_overrides
from cortexgrid_nb.bundle.manifest import Requirement
from cortexgrid_nb.bundle.origins import get_origin_url
from cortexgrid_nb.errors import BundleError, InvalidRequest
from cortexgrid_nb.records import redact_credentials

# Every replica has these already.
PROVIDED = {"__main__", "cortexgrid_nb", "ray", *sys.stdlib_module_names}

_CacheKey = tuple[tuple[str, int], ...]
"""The site directories and their mtimes, which an installation changes."""


def find_module_paths(top_level: str) -> list[Path]:
    """The file or directories of a top-level module, without importing it. Empty if there is none."""
    module = sys.modules.get(top_level)
    paths: Any
    if module is None:
        try:
            spec = importlib.util.find_spec(top_level)
        except (ImportError, ValueError):
            return []
        paths = (spec.submodule_search_locations or [spec.origin]) if spec else []
    else:
        paths = vars(module).get("__path__") or [vars(module).get("__file__")]
    return [Path(path).absolute() for path in paths if path and os.path.exists(path)]


def is_installed(path: Path) -> bool:
    """An editable install is not: its files lie outside these directories, and are bundled as source."""
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def find_local_paths(top_level: str) -> list[Path]:
    if top_level in PROVIDED and top_level not in sys.stdlib_module_names:
        return []
    return [path for path in find_module_paths(top_level) if not (is_installed(path) or _is_in_target(path))]


def _is_in_target(path: Path) -> bool:
    """Return whether `pip install --target` put this top-level module in its directory."""
    return path.name in _list_target_names(path.parent, path.parent.stat().st_mtime_ns)


@lru_cache(maxsize=64)
def _list_target_names(directory: Path, modified_at: int) -> set[str]:
    records = [path.read_text(errors="replace") for path in directory.glob("*.dist-info/RECORD")]
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def parse_requirements(texts: Sequence[str]) -> list[Requirement]:
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts:
        try:
            parsed = ParsedRequirement(text)
        except InvalidRequirement:
            raise InvalidRequest(
                f"{redact_credentials(text)!r} is not a requirement; write it like 'numpy==2.1'"
            ) from None
        requirements.append(Requirement(canonicalize_name(parsed.name), str(parsed), strict=True))
    return requirements


def pin_requirements(modules: Mapping[str, bool], overrides: Sequence[Requirement]) -> tuple[Requirement, ...]:
    """`modules` maps each module to whether a serialized value depends on its exact version."""
    cache_key = _get_cache_key()
    pinned: dict[str, Requirement] = {}
    for module, strict in modules.items():
        top_level = module.partition(".")[0]
        if top_level in PROVIDED or find_local_paths(top_level) or not find_module_paths(top_level):
            continue
        if top_level not in _index_distributions(cache_key) and not overrides:
            raise BundleError(f"no installed distribution provides {module}; name its package with --pip")
        providers = _find_providers(module, cache_key)
        # Every distribution in a pkgutil-style namespace has its `__init__.py`; the submodule decides.
        if not providers or (len(providers) > 1 and any(other.startswith(f"{module}.") for other in modules)):
            continue
        name, spec = providers[0]
        pinned[name] = Requirement(name, spec, strict or (name in pinned and pinned[name].strict))
    check_overrides(pinned.values(), overrides)
    return merge_requirements(pinned.values(), overrides)


def merge_requirements(defaults: Iterable[Requirement], overrides: Iterable[Requirement]) -> tuple[Requirement, ...]:
    by_name = {requirement.name: requirement for requirement in (*defaults, *overrides)}
    return tuple(by_name[name] for name in sorted(by_name))


def prepare_distribution_index() -> None:
    _index_distributions(_get_cache_key())


def _get_cache_key() -> _CacheKey:
    directories = [(path, os.stat(path).st_mtime_ns) for path in map(os.path.abspath, sys.path) if os.path.isdir(path)]
    return tuple(
        (path, at) for path, at in directories if is_installed(Path(path)) or _list_target_names(Path(path), at)
    )


@cache
def _find_providers(module: str, cache_key: _CacheKey) -> list[tuple[str, str]]:
    """Return the name and pin of each distribution that has the file of `module`, or of its nearest parent.

    A namespace package such as `google` or `google.cloud` has no file, and so no provider.
    """
    parts = module.split(".")
    candidates = _index_distributions(cache_key).get(parts[0], [])
    if len(candidates) > 1:
        records = [(candidate, "\n" + _read_file_list(candidate)) for candidate in candidates]
        for depth in range(len(parts), 0, -1):
            path = "\n" + "/".join(parts[:depth])
            candidates = [item for item, text in records if f"{path}/__init__." in text or f"{path}." in text]
            if not candidates:  # a namespace that only one distribution contributes to, or a list of top-level names
                candidates = [item for item, text in records if f"{path}/" in text or f"{path}\n" in text]
                candidates = candidates if len(candidates) == 1 else []
            if candidates:
                break
    return [_format_pin(candidate) for candidate in candidates]


def _format_pin(distribution: Distribution) -> tuple[str, str]:
    name = canonicalize_name(distribution.name)
    if url := get_origin_url(distribution):
        return name, f"{name} @ {url}"
    # A local version label such as +cpu names a build for this machine, which an index may not have.
    return name, f"{name}=={Version(distribution.version).public}"


@lru_cache(maxsize=1)
def _index_distributions(cache_key: _CacheKey) -> dict[str, list[Distribution]]:
    """Map each top-level name to its distributions. `packages_distributions` takes several times as long."""
    index: dict[str, list[Distribution]] = {}
    for distribution in importlib.metadata.distributions():
        for top_level in {line.partition("/")[0] for line in _read_file_list(distribution).splitlines()}:
            index.setdefault(top_level.partition(".")[0], []).append(distribution)
    return index


def _read_file_list(distribution: Distribution) -> str:
    return distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""

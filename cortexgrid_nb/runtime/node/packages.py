"""Installs the requirements that a node does not satisfy into an overlay directory, which precedes its packages."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from packaging.requirements import Requirement as ParsedRequirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from cortexgrid_nb.bundle.manifest import Requirement, compute_digest
from cortexgrid_nb.bundle.origins import BLOB_SCHEME, FILES_KEY, join_fragment, matches_origin, split_fragment
from cortexgrid_nb.errors import BundleError, ServiceError
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.runtime.node.pip_config import get_uv_settings

INSTALL_TIMEOUT_S = 3600
# uv's and git's messages for a failure that a later attempt may not have.
TRANSIENT_FAILURE = re.compile(
    r"error sending request|HTTP status server error|HTTP status client error \((408|429)|Request failed after"
    r"|network timeout|timed out|response body|Could not resolve host|Failed to connect|Connection (refused|reset)"
    r"|returned error: 5\d\d|No space left on device",
    re.IGNORECASE,
)


def get_overlay_path(cache: str, requirements: Sequence[Requirement]) -> Path:
    """The controller computes this path for every node, so it depends on the minor Python version only."""
    digest = compute_digest(sys.implementation.cache_tag, [(r.spec, r.strict) for r in requirements])
    return Path(cache, "packages", digest[:20])


def find_unsatisfied(requirements: Sequence[Requirement]) -> list[Requirement]:
    return [requirement for requirement in requirements if not _is_satisfied(requirement)]


def install_requirements(
    cache: str, requirements: Sequence[Requirement], fetch_blob: Callable[[str], Path] | None = None
) -> bool:
    """Return whether a new process is needed, since this one has imported its libraries without the overlay.

    `fetch_blob` provides the wheels that the bundle holds.
    Raise ServiceError if a package index is unavailable, and BundleError if a requirement is wrong.
    """
    overlay = get_overlay_path(cache, requirements)
    overlay.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(overlay.parent / "lock", mode=0o600):
        if not overlay.exists():
            with tempfile.TemporaryDirectory(dir=overlay.parent, suffix=".part") as wheel_directory:
                linked = [_link_bundled_wheel(item, Path(wheel_directory), fetch_blob) for item in requirements]
                _create_overlay(overlay, linked)
    return str(overlay) not in sys.path and any(overlay.iterdir())


def _link_bundled_wheel(
    requirement: Requirement, directory: Path, fetch_blob: Callable[[str], Path] | None
) -> Requirement:
    """uv takes a wheel only from a file that has the wheel's name."""
    url = urlsplit(ParsedRequirement(requirement.spec).url or "")
    if url.scheme != BLOB_SCHEME or fetch_blob is None:
        return requirement
    (link := directory / Path(unquote(url.path)).name).symlink_to(fetch_blob(url.netloc))
    return replace(requirement, spec=f"{requirement.name} @ {link.as_uri()}")


def _is_satisfied(requirement: Requirement) -> bool:
    parsed = ParsedRequirement(requirement.spec)
    if parsed.marker and not parsed.marker.evaluate():
        return True
    try:
        distribution = importlib.metadata.distribution(parsed.name)
        version = Version(distribution.version)
    except (importlib.metadata.PackageNotFoundError, InvalidVersion):
        return False
    if parsed.extras:  # only the resolver knows
        return False
    if parsed.url:
        return matches_origin(distribution, parsed.url) or _replaces_unusable_wheel(version, parsed.url)
    if parsed.specifier.contains(version, prereleases=True):
        return True
    return not requirement.strict and all(_is_compatible(version, Version(pin.version)) for pin in parsed.specifier)


def _is_compatible(installed: Version, pinned: Version) -> bool:
    """Follows semantic versioning: the same major version, or before 1.0 the same minor version."""
    return installed.major == pinned.major and (pinned.major > 0 or installed.minor == pinned.minor)


def _replaces_unusable_wheel(installed: Version, url: str) -> bool:
    """A wheel for another platform, or on the kernel's disk, is satisfied by the node's build of that version."""
    parts = urlsplit(url)
    path = Path(unquote(parts.path))
    try:
        _, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename:
        return False
    is_unusable = tags.isdisjoint(sys_tags()) or (parts.scheme == "file" and not path.exists())
    return is_unusable and version.public == installed.public


def _create_overlay(overlay: Path, requirements: Sequence[Requirement]) -> None:
    flags, environment = get_uv_settings()
    uv = [_find_uv(overlay.parent), "pip", "install", "--python", sys.executable, "--color", "never", *flags]
    specs: list[str] = []
    url_specs: dict[str, str] = {}
    for requirement in requirements:
        parsed = ParsedRequirement(requirement.spec)
        if parsed.marker and not parsed.marker.evaluate():
            continue
        if _is_satisfied(requirement):
            keep_version = parsed.url or not requirement.strict
            specs.append(_pin_installed_version(parsed.name, exact=bool(parsed.url)) if keep_version else str(parsed))
        elif parsed.url:
            url, parameters = split_fragment(parsed.url)
            if parameters.pop(FILES_KEY, None):
                uv += ["--refresh-package", parsed.name]  # uv caches a directory's build until its metadata changes
            parsed.url = join_fragment(url, parameters)
            url_specs[canonicalize_name(parsed.name)] = f"{parsed.name} @ {parsed.url}"
            specs.append(str(parsed))
        else:
            specs.append(requirement.spec)
    specs.append(_pin_installed_version("ray", exact=True))
    # With --target, uv ignores the node's packages. A dry run without it lists only those that must change.
    loose_names = {requirement.name for requirement in requirements if not requirement.strict} - url_specs.keys()
    plan = _resolve_specs([*uv, "--dry-run", "--break-system-packages", "--"], specs, loose_names, environment)
    planned = re.findall(r"^ \+ (([\w.-]+)(?:==| @ )\S+)", plan, re.MULTILINE)
    changes = {canonicalize_name(name): spec for spec, name in planned} | url_specs  # uv masks credentials in its plan
    partial_overlay = overlay.with_suffix(".part")
    shutil.rmtree(partial_overlay, ignore_errors=True)
    partial_overlay.mkdir()
    if changes:
        options = ["--no-deps", "--compile-bytecode", "--target", str(partial_overlay)]
        _check_uv_result(_run_command([*uv, *options, "--", *changes.values()], environment))
    partial_overlay.rename(overlay)


def create_virtual_environment(path: Path, specs: Sequence[str], cache: str) -> None:
    flags, environment = get_uv_settings()
    uv = _find_uv(Path(cache, "packages"))
    _check_uv_result(_run_command([uv, "venv", "--clear", "--python", sys.executable, str(path)], environment))
    options = ["--python", str(path / "bin" / "python"), "--color", "never", "--compile-bytecode", *flags]
    _check_uv_result(_run_command([uv, "pip", "install", *options, "--", *specs], environment))


def _resolve_specs(command: list[str], specs: list[str], loose_names: set[str], environment: dict[str, str]) -> str:
    """Return uv's plan. A pin that only records the kernel's version gives way to one that the model needs."""
    result = _run_command([*command, *specs], environment)
    reason = " ".join(result.stderr.split())
    if result.returncode and re.search("No solution found.* depends? on ", reason):
        names = [canonicalize_name(ParsedRequirement(spec).name) for spec in specs]
        if conflicts := {name for name in loose_names if re.search(rf"(?<![\w-]){name}(?![\w-])", reason)}:
            relaxed = [name if name in conflicts else spec for name, spec in zip(names, specs, strict=True)]
            return _resolve_specs(command, relaxed, loose_names - conflicts, environment)
    return _check_uv_result(result)


def _pin_installed_version(name: str, *, exact: bool) -> str:
    """Without `exact`, the resolver may choose another version within the range that `_is_compatible` accepts."""
    version = Version(importlib.metadata.version(name))
    if exact:
        return f"{name}=={version}"
    return f"{name}=={version.major}.*" if version.major else f"{name}==0.{version.minor}.*"


def _find_uv(directory: Path) -> str:
    """Install uv under `directory` if the node has none."""
    target = directory / "uv"
    search_path = os.pathsep.join([str(Path(sys.executable).parent), str(target / "bin"), os.environ.get("PATH", "")])
    if not shutil.which("uv", path=search_path):
        result = _run_command([sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target), "uv"], None)
        if result.returncode:
            raise ServiceError(f"The node has no uv, and pip could not install it:\n{_format_stderr(result.stderr)}")
    return shutil.which("uv", path=search_path) or "uv"


def _check_uv_result(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode == 0:
        return result.stderr
    cause = _format_stderr(result.stderr)
    if result.returncode < 0 or TRANSIENT_FAILURE.search(" ".join(result.stderr.split())):
        raise ServiceError(f"The node could not download the model's packages:\n{cause}")
    raise BundleError(f"The node could not install the model's packages; correct them with --pip:\n{cause}")


def _run_command(command: list[str], environment: dict[str, str] | None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=environment,
            timeout=INSTALL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ServiceError(f"Installing the model's packages took more than {INSTALL_TIMEOUT_S} s") from None


def _format_stderr(stderr: str) -> str:
    return redact_credentials("\n".join(stderr.strip().splitlines()[-8:]))

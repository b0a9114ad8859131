"""The origin of an installed distribution (PEP 610), as the URL of a requirement."""

from __future__ import annotations

import hashlib
import json
from importlib.metadata import Distribution
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

BLOB_SCHEME = "blob"
"""`blob://DIGEST/NAME.whl` is a wheel that the bundle holds."""
FILES_KEY = "installed_files"
"""A URL fragment parameter with the digest of a local install's files, since a path does not identify its content."""


def get_origin_url(distribution: Distribution) -> str | None:
    """Return a URL that installs `distribution` again, or None if it came from a package index."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    # conda packages record the directory that they were built in.
    if not origin.get("url") or (distribution.read_text("INSTALLER") or "").strip() == "conda":
        return None
    url, parameters = split_fragment(origin["url"])
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        parameters["subdirectory"] = subdirectory
    if url.startswith("file:"):
        parameters[FILES_KEY] = compute_files_digest(distribution)
    elif sha256 := origin.get("archive_info", {}).get("hashes", {}).get("sha256"):
        parameters["sha256"] = sha256
    return join_fragment(url, parameters)


def matches_origin(distribution: Distribution, requested_url: str) -> bool:
    """Return whether `distribution` is what installing `requested_url` gives."""
    url, parameters = split_fragment(requested_url)
    if FILES_KEY in parameters:
        return parameters[FILES_KEY] == compute_files_digest(distribution)
    installed_url, installed_parameters = split_fragment(get_origin_url(distribution) or "")
    if parameters.get("subdirectory") != installed_parameters.get("subdirectory"):
        return False
    if "sha256" in parameters and "sha256" in installed_parameters:
        return parameters["sha256"] == installed_parameters["sha256"]
    # For a repository, only a commit id matches: a branch or a tag can have moved.
    return _remove_credentials(url) == _remove_credentials(installed_url)


def compute_files_digest(distribution: Distribution) -> str:
    """Hash the RECORD entries that do not depend on the installer or the environment."""
    entries = sorted(
        line
        for line in (distribution.read_text("RECORD") or "").splitlines()
        if "=" in line and ".dist-info/" not in line and not line.startswith(("../", "bin/")) and ".pyc," not in line
    )
    return hashlib.sha256("\n".join([distribution.version, *entries]).encode()).hexdigest()[:20]


def split_fragment(url: str) -> tuple[str, dict[str, str]]:
    base_url, _, fragment = url.partition("#")
    return base_url, dict(parse_qsl(fragment))


def join_fragment(url: str, parameters: dict[str, str]) -> str:
    return f"{url}#{urlencode(parameters, safe='/')}" if parameters else url


def _remove_credentials(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))

"""The origins of `--cors`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from cortexgrid_nb.errors import InvalidRequest

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?")


def normalize_origins(origins: str | Iterable[str]) -> tuple[str, ...]:
    """Return each origin as a browser sends it: in lower case, with no default port and no trailing slash."""
    normalized = set()
    for origin in [origins] if isinstance(origins, str) else origins:
        text = str(origin).lower().removesuffix("/")
        if not ORIGIN.fullmatch(text):
            raise InvalidRequest(
                f"cors origin {origin!r} must be SCHEME://HOST[:PORT] with no path, as in http://localhost:3000, or *"
            )
        normalized.add(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text))
    return tuple(sorted(normalized))

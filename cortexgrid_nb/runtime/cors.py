"""Cross-origin requests. A preflight gets its response before the key check, and resumes nothing."""

from __future__ import annotations

from collections.abc import Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.store.documents import Release


def add_cors(app: ASGIApp, scope: Scope, releases: Iterable[Release]) -> ASGIApp:
    """Wrap `app` in the first policy of `releases` that allows the request's origin, or else in one that refuses it."""
    origin = asgi.get_header(scope, b"origin").decode("latin-1")
    policies = []
    for release in releases if origin else ():
        if release.cors:
            everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
            policies.append(CORSMiddleware(app, release.cors, **everything))  # type: ignore[arg-type]
        if release.app_cors is not None:
            policies.append(CORSMiddleware(app, **release.app_cors))
    return next((policy for policy in policies if policy.is_allowed_origin(origin)), policies[0] if policies else app)

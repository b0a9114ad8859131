"""Ray's dashboard over HTTP: jobs, packages and the nodes' GPUs."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import requests

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors
from cortexgrid_nb.records import redact_credentials


class Dashboard:
    def __init__(self, url: str) -> None:
        self._base_url = url.rstrip("/")
        self.url = redact_credentials(self._base_url)
        """For messages."""
        self._session = create_session(url)

    def request(self, method: str, path: str, *, allow: tuple[int, ...] = (), **options: Any) -> requests.Response:
        with translate_connection_errors("Ray's dashboard", self.url):
            response = self._session.request(
                method, self._base_url + path, headers=self._headers, timeout=(3, 60), **options
            )
        if response.status_code in (401, 403):
            raise ServiceError(
                f"Ray at {self.url} refused the token; set RAY_AUTH_TOKEN to the cluster's, "
                "or put it in ~/.ray/auth_token"
            )
        if not response.ok and response.status_code not in allow:
            raise ServiceError(f"Ray's dashboard at {self.url} returned {response.status_code}: {response.text[-300:]}")
        return response

    @cached_property
    def _headers(self) -> dict[str, str]:
        """A cluster with its token off refuses any request that carries one."""
        with translate_connection_errors("Ray's dashboard", self.url):
            mode = self._session.get(f"{self._base_url}/api/authentication_mode", timeout=(3, 5))
        if not mode.ok or '"disabled"' in mode.text:
            return {}
        path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
        token = os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.exists() else "")
        return {"Authorization": f"Bearer {token.strip()}"}

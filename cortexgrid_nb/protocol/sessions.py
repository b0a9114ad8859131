"""HTTP sessions, and the translation of connection failures into ServiceError."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import requests
import urllib3

from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.records import redact_credentials

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def create_session(url: str) -> requests.Session:
    """Reads the proxy settings once, not for each request, and never sends loopback through a proxy."""
    session = requests.Session()
    if urlsplit(url).hostname not in LOOPBACK:
        settings = session.merge_environment_settings(url, {}, None, None, None)
        session.proxies, session.verify = dict(settings["proxies"]), settings["verify"]
    session.trust_env = False
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


@contextmanager
def translate_connection_errors(service: str, url: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:
            cause = inner
        reason = getattr(cause, "strerror", None) or cause
        # The chained exception could show a password that `url` contains.
        raise ServiceError(redact_credentials(f"{service} at {url} did not respond: {reason}")) from None

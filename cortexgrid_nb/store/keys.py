"""Named keys. The store holds each one's hash, never the key."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.records import ModelRef, check_name

NAMED_KEYS = "grid/keys/"
LIMITED_KEY_PREFIX = "limited_"
"""The router sends the requests of a key with `max_concurrency` through the gateway, which counts them."""


@dataclass(frozen=True, kw_only=True)
class NamedKey:
    name: str
    models: tuple[str, ...]
    """Full model names, or patterns in which an omitted part matches anything."""
    created_at: datetime
    owner: str
    digest: str = field(repr=False)
    own_models_only: bool = False
    """Whether it opens only the models that `owner` has deployed."""
    expires_at: datetime | None = None
    max_concurrency: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at.timestamp()

    def matches_model(self, ref: ModelRef, model_owner: str) -> bool:
        if self.own_models_only and model_owner != self.owner:
            return False
        parts = (ref.family, ref.suffix, ref.run_name)
        return any(all(map(fnmatchcase, parts, pattern.split("/"))) for pattern in self.models)


def get_named_key_path(name: str) -> str:
    return f"{NAMED_KEYS}{check_name('key name', name)}.json"


def generate_key() -> str:
    return secrets.token_urlsafe(32)


def hash_key(key: bytes) -> str:
    """A key has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(key).hexdigest()


def parse_model_patterns(models: str | Iterable[str]) -> tuple[str, ...]:
    """Complete each name as a deploy would, and validate each pattern."""
    if not isinstance(models, Iterable) or not (texts := [models] if isinstance(models, str) else list(models)):
        raise InvalidRequest(f"models must list at least one name or pattern, such as 'chat/*', not {models!r}")
    patterns = []
    for text in texts:
        if not isinstance(text, str) or not re.search(r"[*?]", text):
            patterns.append(str(ModelRef.parse(text)))
        elif re.fullmatch(r"[\w.*?-]+(/[\w.*?-]+){0,2}", text, re.ASCII):
            patterns.append(text)
        else:
            raise InvalidRequest(f"{text!r} is not a pattern; write FAMILY[/SUFFIX[/RUN_NAME]] with * or ?")
    return tuple(dict.fromkeys(patterns))

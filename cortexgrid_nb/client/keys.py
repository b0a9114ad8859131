"""The creation of a named key."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from cortexgrid_nb.records import (
    Duration,
    check_name,
    get_current_user,
    parse_duration,
    to_datetime,
    validate_positive_integer,
)
from cortexgrid_nb.store.keys import LIMITED_KEY_PREFIX, NamedKey, generate_key, hash_key, parse_model_patterns


def create_named_key(
    name: str, models: str | Iterable[str] | None, expires_in: Duration | None, max_concurrency: int | None
) -> tuple[str, NamedKey]:
    """Return the key, and the record that the grid stores in its place."""
    check_name("key name", name)
    key = generate_key()
    if max_concurrency is not None:
        max_concurrency = validate_positive_integer("max_concurrency", max_concurrency)
        key = LIMITED_KEY_PREFIX + key
    return key, NamedKey(
        name=name,
        models=parse_model_patterns("*" if models is None else models),
        created_at=datetime.now(UTC).replace(microsecond=0),
        owner=get_current_user(),
        digest=hash_key(key.encode()),
        own_models_only=models is None,
        expires_at=None if expires_in is None else to_datetime(time.time() + parse_duration("expires_in", expires_in)),
        max_concurrency=max_concurrency,
    )

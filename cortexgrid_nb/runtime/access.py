"""Who may call a model."""

from __future__ import annotations

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.store.documents import DeploymentRecord
from cortexgrid_nb.store.keys import NamedKey, hash_key

CALLER_SEPARATOR = "~"
"""A model that calls another appends this, and its own name, to the callee's key."""


class Caller(NamedTuple):
    name: str
    """A named key's name, or a text in parentheses, which no name can equal."""
    is_trusted: bool
    """It has presented a valid key, and so may see tracebacks."""


MODEL_KEY_CALLER = Caller("(model key)", True)
ANONYMOUS_CALLER = Caller("(no valid key)", False)


@dataclass(frozen=True)
class ModelAccess:
    """The keys that may call one model."""

    model_key: str = field(default="", repr=False)
    keys_by_digest: Mapping[str, NamedKey] = field(default_factory=dict, repr=False)


def create_model_access(record: DeploymentRecord, named_keys: Iterable[NamedKey]) -> ModelAccess:
    return ModelAccess(record.key, {k.digest: k for k in named_keys if k.matches_model(record.ref, record.owner)})


def append_caller(key: str, caller: ModelRef) -> str:
    return f"{key}{CALLER_SEPARATOR}{caller}"


def authorize_caller(presented: bytes, access: ModelAccess, *, is_public: bool) -> Caller | None:
    """Return who has presented this key, or None if they may not call the model."""
    if presented:
        model_key, _, calling_model = presented.partition(CALLER_SEPARATOR.encode())
        if model_key and is_same_key(model_key, access.model_key):
            return (
                Caller(f"(model {calling_model[:200].decode('latin-1')})", True) if calling_model else MODEL_KEY_CALLER
            )
        if (key := access.keys_by_digest.get(hash_key(presented))) and not key.has_expired:
            return Caller(key.name, True)
    return ANONYMOUS_CALLER if is_public else None


def is_same_key(presented: bytes, key: str) -> bool:
    return hmac.compare_digest(presented, key.encode())

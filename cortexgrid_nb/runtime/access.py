"""Who may call a model."""

from __future__ import annotations

import hmac
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cortexgrid_nb.store.documents import DeploymentRecord
from cortexgrid_nb.store.keys import NamedKey, hash_key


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
    names_by_digest: Mapping[str, str] = field(default_factory=dict, repr=False)


def create_model_access(record: DeploymentRecord, named_keys: Iterable[NamedKey]) -> ModelAccess:
    return ModelAccess(record.key, {key.digest: key.name for key in named_keys if key.matches_model(record.ref)})


def authorize_caller(presented: bytes, access: ModelAccess, *, is_public: bool) -> Caller | None:
    """Return who has presented this key, or None if they may not call the model."""
    if presented:
        if is_same_key(presented, access.model_key):
            return MODEL_KEY_CALLER
        if name := access.names_by_digest.get(hash_key(presented)):
            return Caller(name, True)
    return ANONYMOUS_CALLER if is_public else None


def is_same_key(presented: bytes, key: str) -> bool:
    return hmac.compare_digest(presented, key.encode())

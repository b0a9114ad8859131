"""Another model, as a served class sees it in a replica.

Stored bundles name `load_reference` and this module, so both keep their names for as long as the format is read.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from cortexgrid_nb.calling.clients import AsyncClient, Client, Reference
from cortexgrid_nb.calling.exchange import Address, Target
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.replica_context import get_replica_context


class CallableModel:
    """The calling half of a Deployment."""

    ref: ModelRef

    @cached_property
    def client(self) -> Client:
        """The endpoints, as methods."""
        return self.create_client()

    @cached_property
    def async_client(self) -> AsyncClient:
        """The endpoints, as methods to `await`."""
        return self.create_async_client()

    def create_client(self, timeout: float | None = None) -> Client:
        """A client whose calls raise WaitTimeout if no result, or no next item, arrives for `timeout` seconds."""
        return Client._from_target(self._create_target(timeout))

    def create_async_client(self, timeout: float | None = None) -> AsyncClient:
        """The same, for `await`."""
        return AsyncClient._from_target(self._create_target(timeout))

    def _create_target(self, timeout: float | None) -> Target:
        raise NotImplementedError

    def __cortexgrid_reference__(self) -> Reference:
        return Reference(str(self.ref))


class ModelReference(CallableModel):
    """It can call the model, and not manage it."""

    def __init__(self, ref: ModelRef) -> None:
        self.ref = ref
        self.family, self.suffix, self.run_name = ref.family, ref.suffix, ref.run_name

    @property
    def url(self) -> str:
        return self._locate().url

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._locate().key}"}

    def _create_target(self, timeout: float | None) -> Target:
        return Target(str(self.ref), self._locate, None, timeout)

    def _locate(self) -> Address:
        if (context := get_replica_context()) is None:
            raise InvalidRequest(f"the reference to {self.ref} works only in a replica")
        return Address(*context.locate_model(str(self.ref)))

    def __repr__(self) -> str:
        return f"<reference to {self.ref}>"


def load_reference(name: str, kind: str, timeout: float | None, method: str) -> Any:
    model = ModelReference(ModelRef.parse(name))
    if kind == "deployment":
        return model
    client = model.create_client(timeout) if kind == "client" else model.create_async_client(timeout)
    return getattr(client, method) if method else client

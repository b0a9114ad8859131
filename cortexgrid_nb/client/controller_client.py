"""The controller's API as typed, synchronous methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import socket
import typing
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Concatenate
from urllib.parse import quote, urlsplit

import pydantic_core
from pydantic import TypeAdapter
from requests import Response

from cortexgrid_nb.calling.jobs import Job
from cortexgrid_nb.errors import NotFound, ServiceError, StoreError
from cortexgrid_nb.protocol.schemas import CONTROLLER_ROUTE, USER_HEADER, GridView, decode_error
from cortexgrid_nb.protocol.sessions import create_session, translate_connection_errors
from cortexgrid_nb.records import ModelRef, ServingPhase, get_current_user
from cortexgrid_nb.runtime.controller.administration import AdministrationAPI
from cortexgrid_nb.runtime.controller.api import ControllerAPI
from cortexgrid_nb.runtime.controller.sharing import SharingAPI
from cortexgrid_nb.runtime.ports import format_address
from cortexgrid_nb.store.documents import CREDENTIAL_KEY
from cortexgrid_nb.store.store import Store

RESPONSE_TIMEOUT_S = 90
"""Longer than the gateway waits for a controller that is restarting."""
PROBE_TIMEOUT_S = 15
SAVE_HISTORY_TIMEOUT_S = 3
ROUTER_TIMEOUT_S = 0.5


class ControllerUnavailable(ServiceError):
    """Nothing responds for the controller at this address."""


@functools.cache
def _get_result_adapter(method: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(typing.get_type_hints(method)["return"])


def _create_stub[A, **P, R](
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[ControllerClient, P], R]:
    signature = inspect.signature(method)

    def call(self: ControllerClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
        _, *arguments = signature.bind(None, *args, **kwargs).arguments.items()
        result: R = self._post(method, dict(arguments))
        return result

    return call


class ControllerClient:
    """The credential is in the store, so the Serve port alone gives no control."""

    hello = _create_stub(ControllerAPI.hello)
    preload_modules = _create_stub(ControllerAPI.preload_modules)
    deploy_release = _create_stub(ControllerAPI.deploy_release)
    cancel_release = _create_stub(ControllerAPI.cancel_release)
    roll_back_model = _create_stub(ControllerAPI.roll_back_model)
    scale_model = _create_stub(ControllerAPI.scale_model)
    pin_model = _create_stub(ControllerAPI.pin_model)
    pause_model = _create_stub(ControllerAPI.pause_model)
    resume_model = _create_stub(ControllerAPI.resume_model)
    restart_model = _create_stub(ControllerAPI.restart_model)
    undeploy_model = _create_stub(ControllerAPI.undeploy_model)
    update_policy = _create_stub(ControllerAPI.update_policy)
    check_call_chains = _create_stub(ControllerAPI.check_call_chains)
    check_grid = _create_stub(ControllerAPI.check_grid)
    get_key = _create_stub(ControllerAPI.get_key)
    create_key = _create_stub(AdministrationAPI.create_key)
    list_keys = _create_stub(AdministrationAPI.list_keys)
    revoke_key = _create_stub(AdministrationAPI.revoke_key)
    rotate_key = _create_stub(AdministrationAPI.rotate_key)
    get_unsaved_history = _create_stub(AdministrationAPI.get_unsaved_history)
    forget_versions = _create_stub(AdministrationAPI.forget_versions)
    inspect_disks = _create_stub(AdministrationAPI.inspect_disks)
    list_jobs = _create_stub(SharingAPI.list_jobs)
    check_no_running_jobs = _create_stub(SharingAPI.check_no_running_jobs)
    create_reservation = _create_stub(SharingAPI.create_reservation)
    renew_reservation = _create_stub(SharingAPI.renew_reservation)
    release_reservation = _create_stub(SharingAPI.release_reservation)
    disable_model = _create_stub(SharingAPI.disable_model)
    drain_node = _create_stub(SharingAPI.drain_node)
    undrain_node = _create_stub(SharingAPI.undrain_node)

    def __init__(
        self, serve_url: str, store: Store, hint: str, *, is_local: bool = False, credential: str = ""
    ) -> None:
        """`hint` is the next step for a user whose controller does not respond."""
        self.url, self._store, self._hint, self._is_local = serve_url, store, hint, is_local
        self._session = create_session(serve_url)
        self._credential = credential

    def get_job(self, job_id: str) -> Job:
        """The credential opens every job. It is read by the first call, once the address has proved to be a grid."""
        self.hello()
        return Job(quote(str(job_id).strip(), safe=""), self.url, self._credential)

    def switch_to_router(self) -> None:
        """Leave out Serve's proxy from now on, if the router's own port leads to the same controller."""
        info, address = self.hello(), urlsplit(self.url)
        if address.scheme != "http" or address.path or address.port == info.router_port:
            return
        host, port = str(address.hostname), info.router_port
        direct = ControllerClient(f"http://{format_address(host, port)}", self._store, self._hint)
        with contextlib.suppress(OSError, ServiceError), socket.create_connection((host, port), ROUTER_TIMEOUT_S):
            if direct.hello().instance_id == info.instance_id:
                self.url = direct.url

    def get_view(
        self,
        only: Sequence[ModelRef] | None = None,
        after: str = "",
        wait_s: float = 0,
        timeout_s: float = RESPONSE_TIMEOUT_S,
    ) -> GridView:
        view: GridView = self._post(ControllerAPI.get_view, {"only": only, "after": after, "wait_s": wait_s}, timeout_s)
        allocations = view.snapshot.allocations
        if self._is_local and any(allocation.holder_pid == os.getpid() for allocation in allocations):
            named = tuple(replace(a, holder="this kernel") if a.holder_pid == os.getpid() else a for a in allocations)
            return replace(view, snapshot=replace(view.snapshot, allocations=named))
        return view

    def list_phases(self, timeout_s: float = RESPONSE_TIMEOUT_S) -> dict[str, ServingPhase]:
        phases: dict[str, ServingPhase] = self._post(ControllerAPI.list_phases, {}, timeout_s)
        return phases

    def save_history(self) -> None:
        """Its timeout is short, since it precedes stopping a grid whose controller may hang."""
        self._post(AdministrationAPI.save_history, {}, SAVE_HISTORY_TIMEOUT_S)

    def _post(
        self, method: Callable[..., Any], arguments: dict[str, Any], timeout_s: float = RESPONSE_TIMEOUT_S
    ) -> Any:
        if not self._credential:
            # A mistyped address must not receive the credential. A grid's gateway refuses this at once.
            refusal = self._send_request(ControllerAPI.hello, {}, min(timeout_s, PROBE_TIMEOUT_S))
            if refusal.status_code != 401 or not decode_error(refusal.content):
                raise self._create_unavailable_error(refusal)
            with contextlib.suppress(NotFound, StoreError):  # the controller writes it when it starts
                self._credential = self._store.read(CREDENTIAL_KEY, str)
        response = self._send_request(method, arguments, timeout_s)
        if response.ok and response.headers.get("content-type") == "application/json":
            with contextlib.suppress(ValueError):  # another service at this address
                return _get_result_adapter(method).validate_json(response.content)
        decoded = decode_error(response.content)
        if decoded and response.status_code == 400:
            raise decoded
        if decoded and response.status_code == 401:
            raise ServiceError(f"the grid at {self.url} was started with another store than {self._store.uri}")
        raise self._create_unavailable_error(response)

    def _send_request(self, method: Callable[..., Any], arguments: dict[str, Any], timeout_s: float) -> Response:
        try:
            with translate_connection_errors("The grid", self.url):
                return self._session.post(
                    f"{self.url}{CONTROLLER_ROUTE}/{method.__name__}",
                    data=pydantic_core.to_json(arguments),
                    headers={"Authorization": f"Bearer {self._credential}", USER_HEADER: get_current_user()},
                    timeout=(3, timeout_s),
                )
        except ServiceError as error:
            raise ControllerUnavailable(f"{error}; {self._hint}") from error

    def _create_unavailable_error(self, response: Response) -> ControllerUnavailable:
        cause = decode_error(response.content) or f"the response had status {response.status_code}"
        return ControllerUnavailable(f"the grid's controller at {self.url} is not responding ({cause}); {self._hint}")

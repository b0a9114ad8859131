"""The handle on one deployed model."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from cortexgrid_nb.bundle.manifest import Endpoint
from cortexgrid_nb.calling.exchange import Address, Target
from cortexgrid_nb.calling.references import CallableModel
from cortexgrid_nb.client.controller_client import ControllerClient, ControllerUnavailable
from cortexgrid_nb.client.history import Since
from cortexgrid_nb.client.releases import load_release
from cortexgrid_nb.errors import Conflict, InvalidRequest, ModelDeployFailed, NotFound, WaitTimeout
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol.schemas import ModelView
from cortexgrid_nb.records import (
    Duration,
    JobStatus,
    ModelRef,
    Records,
    ReplicaPlacement,
    RequestRecord,
    ServingPhase,
    ServingStatus,
    parse_duration,
    validate_positive_integer,
)
from cortexgrid_nb.store.keys import generate_key

if TYPE_CHECKING:
    from cortexgrid_nb.client.grid import Grid

DEFAULT_TIMEOUT_S = 300
OUTAGE_TIMEOUT_S = 30
"""A wait survives a controller that restarts within this time."""
FORCE_HINT = "; force=True ends its calls"

type ViewListener = Callable[[ModelView, float], None]


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout must be 0 or more seconds, or None, not {timeout!r}")
        self._timeout = math.inf if timeout is None else timeout
        self._end = time.monotonic() + self._timeout

    @property
    def remaining_s(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def raise_if_expired(self, description: str) -> None:
        if not self.remaining_s:
            raise WaitTimeout(f"after {self._timeout:g} s, {description}")


class Logs(str):
    """Text that displays as itself."""

    __repr__ = str.__str__


def validate_replica_count(num_replicas: int) -> int:
    return validate_positive_integer("num_replicas", num_replicas)


class Deployment(CallableModel):
    def __init__(self, grid: Grid, ref: ModelRef) -> None:
        self.grid, self.ref = grid, ref
        self.family, self.suffix, self.run_name = ref.family, ref.suffix, ref.run_name

    @property
    def url(self) -> str:
        """Where its endpoints are."""
        return self.grid.router_url + self.ref.route

    @property
    def phase(self) -> ServingPhase:
        """Where the model is in its serving lifecycle."""
        return self.status().phase

    @property
    def headers(self) -> dict[str, str]:
        """What a plain HTTP client must send."""
        return _Headers(Authorization=f"Bearer {self.grid.controller.get_key(self.ref)}")

    def status(self) -> ServingStatus:
        """The phase, with the reason for it."""
        return self.create_status(self.get_view())

    def placements(self) -> Records[ReplicaPlacement]:
        """The node and GPUs of each replica that holds resources."""
        view = self.get_view()
        return Records(replica for replica in (view.replicas if view else ()) if replica.state != "STOPPING")

    def logs(self, lines: int = 200) -> str:
        """The model's latest output and errors, each line with its local time."""
        if not isinstance(lines, int) or lines < 0:
            raise InvalidRequest(f"lines must be a whole number, 0 or more, not {lines!r}")
        return Logs("\n".join(self.grid.history.read_logs(self.ref, lines)))

    def list_requests(self, since: Since = None) -> Records[RequestRecord]:
        """The requests under this name, oldest first. `since` is a datetime, a timedelta or an ISO 8601 text."""
        return self.grid.history.list_requests(self.ref, since)

    def rotate_key(self) -> None:
        """Replace the model's own key. On return, no replica accepts the old one; `headers` has the new one."""
        self.grid.controller.rotate_key(self.ref, key := generate_key())
        self._key = key

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Return once the newest version is ready. Raises ModelDeployFailed if it cannot start."""
        deadline, view = Deadline(timeout), self.get_view()
        if view is None or (release := view.newest) is None:
            raise NotFound(f"{self.ref} is not deployed")
        self.wait_for_release((view.failure.release if view.failure and not view.candidate else release).id, deadline)

    def scale(self, num_replicas: int) -> None:
        """Set the most replicas to run. Those beyond the first use free capacity only."""
        self.grid.controller.scale_model(self.ref, validate_replica_count(num_replicas))
        self.wait_until(lambda view: view is None or view.settled or view.phase is not ServingPhase.RUNNING)

    def pause(self, *, unload: bool = False, force: bool = False, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Release the model's GPU once its requests have finished. The next request resumes it.

        `unload` also ends its process. `force` does not wait for the requests in flight, which fail.
        """
        deadline = Deadline(timeout)
        for controller in self._iterate_controllers():
            controller.pause_model(self.ref, unload, force)
            self.wait_until(lambda view: view is None or not view.pausing, deadline, hint=FORCE_HINT)

    def resume(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Resume the model now, or try a failed one again."""
        deadline = Deadline(timeout)
        for controller in self._iterate_controllers():
            controller.resume_model(self.ref)
            self._wait_for_newest(deadline)

    def restart(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Replace every replica with a new process. A call that is still running then fails."""
        deadline = Deadline(timeout)
        for controller in self._iterate_controllers():
            controller.restart_model(self.ref)
            self._wait_for_newest(deadline)
        self.wait_until(
            lambda v: not v or not (v.candidate or any(r.state == "STOPPING" for r in v.replicas)), deadline
        )

    def pin(self, duration: Duration | None = None) -> None:
        """Never pause this model for another, or not for `duration`."""
        self.grid.controller.pin_model(
            self.ref, True, None if duration is None else parse_duration("duration", duration)
        )

    def disable(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Pause the model, and respond to every call with 503 until `enable()`. Queued jobs wait."""
        deadline = Deadline(timeout)
        self.grid.controller.disable_model(self.ref, True)
        self.wait_until(lambda view: view is None or not (view.replicas and view.is_disabled), deadline)

    def enable(self) -> None:
        """Let the next request resume the model."""
        self.grid.controller.disable_model(self.ref, False)

    def list_jobs(self) -> Records[JobStatus]:
        """The jobs under this name that are unfinished or still kept, oldest first."""
        return Records(self.grid.controller.list_jobs(self.ref))

    def unpin(self) -> None:
        """Let the scheduler pause this model again."""
        self.grid.controller.pin_model(self.ref, False)

    def rollback(self, timeout: float | None = DEFAULT_TIMEOUT_S, *, version: int | None = None) -> None:
        """Serve `version`, by default the one that was served before this one. Who may call it does not change."""
        deadline, release_id, chosen = Deadline(timeout), uuid.uuid4().hex, None
        if version is not None:
            if (view := self.get_view()) is None or view.newest is None:
                raise NotFound(f"{self.ref} is not deployed; deploy_model(..., version={version}) deploys it")
            chosen, _ = load_release(self.grid.registry, self.ref, view.newest.source or self.ref, version)
        self.grid.controller.roll_back_model(self.ref, release_id, chosen)
        self.wait_for_release(release_id, deadline)

    def undeploy(self, *, force: bool = False, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Stop serving, once the requests in flight have finished or at once with `force`. The versions stay."""
        deadline = Deadline(timeout)
        self.grid.controller.undeploy_model(self.ref, force)
        self.wait_until(lambda view: view is None or view.phase is not ServingPhase.DELETING, deadline, hint=FORCE_HINT)

    def get_view(self) -> ModelView | None:
        return self.grid.controller.get_view([self.ref]).models.get(str(self.ref))

    def create_status(self, view: ModelView | None) -> ServingStatus:
        phase, message = (view.phase, view.message) if view else (ServingPhase.NOT_DEPLOYED, "not deployed")
        version = view.release.version if view and view.release else None
        return ServingStatus(self.family, self.suffix, self.run_name, phase, message, self.url, version)

    def list_endpoints(self) -> tuple[Endpoint, ...]:
        view = self.get_view()
        if view is None or (release := view.release or view.newest) is None:
            raise NotFound(f"{self.ref} is not deployed")
        return self.grid.registry.get_manifest(release.bundle).endpoints

    def wait_for_release(self, release_id: str, deadline: Deadline, listener: ViewListener | None = None) -> None:
        """Wait for the outcome of one release. Raises ModelDeployFailed, Conflict or WaitTimeout."""

        def has_outcome(view: ModelView | None) -> bool:
            if view is None or view.phase is ServingPhase.DELETING:
                raise Conflict(f"{self.ref} was undeployed before this version was ready")
            if view.failure and view.failure.release.id == release_id:
                kept = view.release if view.phase is not ServingPhase.FAILED else None
                if kept and not (view.settled or view.candidate or view.phase is ServingPhase.WAITING):
                    return False  # the previous version is being restored
                failed = f"version {view.failure.release.version} of {self.ref} could not start"
                note = f"\nVersion {kept.version} still serves{', with no key' if kept.public else ''}." if kept else ""
                raise ModelDeployFailed(f"{failed}:\n{view.failure.message}{note}")
            if view.candidate and view.candidate.id == release_id:
                return False
            if view.release and view.release.id == release_id:
                if view.start_error:
                    raise ModelDeployFailed(f"{self.ref} could not start, and stays paused:\n{view.start_error}")
                return view.settled or bool(view.candidate and any(r.state == "RUNNING" for r in view.replicas))
            cause = f"by version {view.candidate.version}, from {view.owner}" if view.candidate else "or cancelled"
            raise Conflict(f"this version of {self.ref} was replaced {cause}, from another kernel")

        self.wait_until(has_outcome, deadline, listener)

    def wait_until(
        self,
        condition: Callable[[ModelView | None], bool],
        deadline: Deadline | None = None,
        listener: ViewListener | None = None,
        hint: str = "",
    ) -> None:
        deadline = deadline or Deadline(DEFAULT_TIMEOUT_S)
        revision, responded_at = "", time.monotonic()
        while True:
            try:
                grid = self.grid.controller.get_view([self.ref], revision, min(deadline.remaining_s, 0.5))
            except ControllerUnavailable:
                is_overdue = time.monotonic() > responded_at + OUTAGE_TIMEOUT_S or not deadline.remaining_s
                if is_overdue or not self.grid.may_be_up():
                    raise
                time.sleep(0.2)
                continue
            revision, responded_at, view = grid.revision, time.monotonic(), grid.models.get(str(self.ref))
            if view and listener:
                listener(view, grid.now)
            if condition(view):
                return
            status = self.create_status(view)
            *stack, summary = status.message.splitlines()
            description = f"{self.ref} is still {status.phase}: {summary}. The grid continues with it{hint}"
            deadline.raise_if_expired("\n".join([description, *stack]))

    def _iterate_controllers(self) -> Iterator[ControllerClient]:
        """Yield again if the controller has restarted meanwhile: it forgets a command that changes no record."""
        previous_id = None
        while (instance_id := self.grid.controller.hello().instance_id) != previous_id:
            previous_id = instance_id
            yield self.grid.controller

    def _wait_for_newest(self, deadline: Deadline) -> None:
        """If an update overtakes the release, wait for that update instead."""
        while (view := self.get_view()) and view.newest:
            try:
                return self.wait_for_release(view.newest.id, deadline)
            except Conflict:
                if self.phase in (ServingPhase.DELETING, ServingPhase.NOT_DEPLOYED):
                    raise
        return None

    def _create_target(self, timeout: float | None) -> Target:
        def locate() -> Address:
            return Address(self.url, self.grid.controller.get_key(self.ref))

        return Target(str(self.ref), locate, self.list_endpoints, timeout)

    def __repr__(self) -> str:
        return f"<Deployment {self.ref} at {self.url}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Deployment holds a connection and a key")

    def _ipython_display_(self) -> None:
        get_presenter().show_object(self)


class _Headers(dict[str, str]):
    def __repr__(self) -> str:
        return "{'Authorization': 'Bearer <hidden>'}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

"""The calls that the gateway and the replicas make to the controller. It implements `ControllerActor`."""

from __future__ import annotations

import asyncio
import inspect

import pydantic
import pydantic_core

from cortexgrid_nb.errors import CortexGridError, InvalidRequest, NotFound
from cortexgrid_nb.protocol.schemas import PROTOCOL, encode_error
from cortexgrid_nb.records import JobStatus
from cortexgrid_nb.runtime.access import authorize_caller, create_model_access, is_same_key
from cortexgrid_nb.runtime.controller.actions import SetCause
from cortexgrid_nb.runtime.controller.administration import AdministrationAPI
from cortexgrid_nb.runtime.controller.api import MAX_VIEW_WAIT_S, ControllerAPI
from cortexgrid_nb.runtime.controller.catalog import Catalog
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.event_log import current_user
from cortexgrid_nb.runtime.controller.prometheus import render_metrics
from cortexgrid_nb.runtime.controller.sharing import SharingAPI
from cortexgrid_nb.runtime.messages import CatalogUpdate, Demand, ReplicaStatus, ReplicaTargetState
from cortexgrid_nb.store.jobs import JobRecord
from cortexgrid_nb.store.keys import hash_key


class ControllerService:
    protocol = PROTOCOL

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._catalog = Catalog(controller)
        apis = (ControllerAPI(controller), AdministrationAPI(controller), SharingAPI(controller))
        methods = [method for api in apis for method in inspect.getmembers(api, inspect.iscoroutinefunction)]
        self._operations = {name: pydantic.validate_call(method) for name, method in methods if name[0] != "_"}
        self._startup_steps: dict[str, asyncio.Task[None]] = {}

    @property
    def credential(self) -> str:
        return self._controller.credential

    async def wait_until_ready(self) -> None:
        """Raises if the store cannot be used from here."""
        await self._run_once("load_documents")
        await self._run_once("recover")

    async def check_credential(self, credential: bytes) -> bool:
        await self._run_once("load_documents")
        return is_same_key(credential, self._controller.credential)

    async def call_operation(self, name: str, body: bytes, user: str = "") -> tuple[int, bytes]:
        await self.wait_until_ready()
        current_user.set(user)
        try:
            if name not in self._operations:
                raise NotFound(f"the controller has no operation {name!r}; upgrade cortexgrid-nb")
            return 200, pydantic_core.to_json(await self._operations[name](**pydantic_core.from_json(body)))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            return 400, encode_error(InvalidRequest(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"))
        except CortexGridError as error:
            return 400, encode_error(error)

    async def call_with_credential(
        self, credential: bytes, name: str, body: bytes, user: str
    ) -> tuple[int, bytes] | None:
        return await self.call_operation(name, body, user) if await self.check_credential(credential) else None

    async def report_status(self, status: ReplicaStatus) -> None:
        await self._run_once("load_documents")
        self._start_once("recover")
        self._controller.record_status(status)

    async def wait_for_target(self, replica_id: str, known_tag: object) -> ReplicaTargetState | None:
        return await self._controller.replicas.wait_for_target(replica_id, known_tag)

    async def wait_for_catalog(self, known_revision: tuple[str, int], wait_s: float) -> CatalogUpdate:
        await self.wait_until_ready()
        return await self._catalog.wait_for_update(known_revision, wait_s)

    async def report_demand(self, demand: Demand) -> None:
        await self.wait_until_ready()
        self._catalog.record_demand(demand)

    async def submit_job(self, job: JobRecord) -> JobStatus:
        await self.wait_until_ready()
        await self._controller.jobs.submit_job(job)
        if state := self._controller.states.get(str(job.ref)):
            self._controller.scheduler.executor.apply_action(state, SetCause(job.caller))
        return self._controller.jobs.describe_job(self._controller.jobs.get_job(job.id))

    async def follow_job(self, job_id: str, key: bytes, wait_s: float, cancel: bool) -> tuple[JobStatus, bool] | None:
        await self.wait_until_ready()
        jobs, clock = self._controller.jobs, self._controller.clock
        if not self._may_follow(jobs.get_job(job_id), key):
            return None
        if cancel:
            await jobs.cancel_job(job_id)
        deadline = clock.now() + min(wait_s, MAX_VIEW_WAIT_S)
        while not (job := jobs.get_job(job_id)).phase.is_final and (remaining_s := deadline - clock.now()) > 1e-3:
            await self._controller.events.wait_for_change(remaining_s)
        return jobs.describe_job(job), job.has_result

    def _may_follow(self, job: JobRecord, key: bytes) -> bool:
        """A job that needed no key is protected by its random id. A named key must still be valid."""
        controller, digest = self._controller, hash_key(key)
        if not job.key_digest or is_same_key(key, controller.credential):
            return True
        named_keys, state = controller.scheduler.named_keys, controller.states.get(str(job.ref))
        if (named_key := named_keys.get(job.caller)) and named_key.digest == digest == job.key_digest:
            return not named_key.has_expired
        if state is None:  # undeployed, so its own key is known only by its digest
            return job.caller.startswith("(") and digest == job.key_digest
        return authorize_caller(key, create_model_access(state.record, ()), is_public=False) is not None

    async def render_metrics(self, key: bytes) -> bytes | None:
        await self.wait_until_ready()
        return render_metrics(self._controller, key)

    def _start_once(self, step: str) -> asyncio.Task[None]:
        """Ray restarts the actor without calling it, so the first call starts it. A failed step runs again."""
        task = self._startup_steps.get(step)
        if task is None or (task.done() and task.exception()):
            task = self._startup_steps[step] = asyncio.create_task(getattr(self._controller, step)())
        return task

    async def _run_once(self, step: str) -> None:
        if not (task := self._start_once(step)).done():
            await asyncio.shield(task)

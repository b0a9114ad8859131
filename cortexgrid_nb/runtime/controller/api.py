"""What a client may ask of the controller. Each public method is `POST /r/_grid/<name>`, with JSON arguments."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from cortexgrid_nb.errors import Conflict, DoesNotFit, NotFound
from cortexgrid_nb.placement.fit import explain_refusal
from cortexgrid_nb.placement.snapshot import CallNode, Node, Policy
from cortexgrid_nb.protocol.schemas import ControllerInfo, GridCheck, GridView, NodeCheck
from cortexgrid_nb.records import ModelRef, ServingPhase, format_duration
from cortexgrid_nb.runtime.controller import actions, dependencies, record_edits
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.event_log import current_user
from cortexgrid_nb.runtime.controller.reports import KEY_UPDATE_TIMEOUT_S, request_reports
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal
from cortexgrid_nb.runtime.controller.views import create_model_view, describe_phase
from cortexgrid_nb.store.documents import POLICY_KEY, DeploymentRecord, Release, check_owner, get_record_key
from cortexgrid_nb.store.keys import generate_key
from cortexgrid_nb.store.store import get_adapter

MAX_VIEW_WAIT_S = 10
DELETION_WAIT_TIMEOUT_S = 30
CHECK_TIMEOUT_S = 30
RESTART_GRACE_PERIOD_S = 2.0


class BaseAPI:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._states, self._events, self._clock = controller.states, controller.events, controller.clock
        self._apply = controller.scheduler.executor.apply_action

    async def _edit_record(self, state: DeploymentState, edit: Callable[[DeploymentRecord], DeploymentRecord]) -> None:
        """A user's change takes effect only once it is stored."""
        async with state.record_lock:
            if state.goal is Goal.DELETE:
                raise NotFound(f"{state.name} was undeployed")
            before, key = state.record, get_record_key(state.record.ref)
            await self._controller.store.write(key, edited := edit(before))
            state.saved_record = edited
            state.record = edited if state.record is before else edit(state.record)  # an outcome came meanwhile
        self._controller.unreadable_documents.pop(key, None)
        self._apply(state, actions.SetCause(current_user.get()))

    async def _edit_policy(self, edit: Callable[[Policy], Policy]) -> None:
        async with self._controller.policy_lock:
            await self._controller.store.write(POLICY_KEY, policy := edit(self._controller.scheduler.policy))
            self._controller.scheduler.policy = policy
            self._controller.nodes.set_drained_names(policy.drained_nodes)
        self._controller.unreadable_documents.pop(POLICY_KEY, None)
        self._events.notify_change()

    def _get_state(self, ref: ModelRef) -> DeploymentState:
        state = self._states.get(str(ref))
        if state is None or state.goal is Goal.DELETE:
            raise NotFound(f"{ref} is not deployed")
        return state


class ControllerAPI(BaseAPI):
    async def hello(self) -> ControllerInfo:
        """Clients of every release call it by this name."""
        return replace(self._controller.backend.get_info(), instance_id=self._controller.instance_id)

    async def get_view(self, only: tuple[ModelRef, ...] | None = None, after: str = "", wait_s: float = 0) -> GridView:
        """With `after`, wait up to `wait_s` for a later revision. `only` leaves out other models and the events."""
        events, nodes, jobs = self._events, self._controller.nodes, self._controller.jobs
        if after == events.revision:
            await events.wait_for_change(min(wait_s, MAX_VIEW_WAIT_S))
        now = self._clock.now()
        selected = self._states.values() if only is None else (self._states.get(str(ref)) for ref in only)
        states = [state for state in selected if state and not state.is_hidden]
        callers = dependencies.index_callers(self._states)
        return GridView(
            revision=events.revision,
            now=now,
            python=self._controller.backend.get_info().python,
            snapshot=self._controller.scheduler.create_snapshot(),
            models={
                state.name: create_model_view(state, nodes.nodes, now, callers.get(state.name, ())) for state in states
            },
            events=tuple(events.events) if only is None else (),
            jobs=tuple(map(jobs.describe_job, jobs.list_jobs(unfinished_only=True))) if only is None else (),
            reservations=self._controller.reservations.list_views(),
            intervals=events.intervals if only is None else (),
            used_mib={
                key: dict(enumerate(gpu.used_mib for gpu in report.gpus)) for key, report in nodes.reports.items()
            },
        )

    async def list_phases(self) -> dict[str, ServingPhase]:
        """By model name. A view of every model takes many times as long."""
        now = self._clock.now()
        return {name: describe_phase(state, now)[0] for name, state in self._states.items() if not state.is_hidden}

    async def preload_modules(self, modules: list[str], environment: dict[str, str] | None = None) -> None:
        """A hint that a deploy with these imports may follow."""
        await self._controller.backend.preload_modules(modules, environment)

    async def deploy_release(
        self,
        ref: ModelRef,
        owner: str,
        release: Release,
        num_replicas: PositiveInt | None = 1,
        pinned: bool | None = None,
        force: bool = False,
        environment: dict[str, str] | None = None,
    ) -> str:
        """Return the id of the release to wait for: an earlier one, if this one would change nothing."""
        if reason := explain_refusal(list(self._controller.nodes.nodes.values()), release.requirements):
            raise DoesNotFit(f"{ref} {reason}")
        self._check_dependencies(ref, CallNode(release.requirements, release.callees))
        deadline = self._clock.now() + DELETION_WAIT_TIMEOUT_S
        while (existing := self._states.get(str(ref))) and existing.goal is Goal.DELETE:
            if self._clock.now() > deadline:
                raise Conflict(f"{ref} is still being undeployed; end its calls with undeploy(force=True)")
            await self._events.wait_for_change(1)
        state = existing or DeploymentState(DeploymentRecord(ref, owner, generate_key()))
        self._states[state.name], previous_owner = state, state.record.owner

        def edit(record: DeploymentRecord) -> DeploymentRecord:
            check_owner(ref, record.owner, owner, force)
            record = record_edits.add_environment(replace(record, owner=owner), release, environment)
            return record_edits.propose_release(record, release, num_replicas, pinned, is_failed=state.is_failed)

        try:
            await self._edit_record(state, edit)
        finally:
            if state.newest_release is None and state.record.failure is None:
                self._apply(state, actions.SetGoal(Goal.DELETE))
        self._apply(state, actions.ClearFailures())
        if state.record.owner != previous_owner:  # other keys open it now
            await request_reports(self._controller, [state], KEY_UPDATE_TIMEOUT_S)
        if state.record.candidate and state.goal is not Goal.RUN:
            self._apply(state, actions.SetGoal(Goal.NONE))
        return (state.newest_release or release).id

    async def cancel_release(self, ref: ModelRef, release_id: str) -> None:
        """Withdraw a release that has not loaded yet."""
        state = self._states.get(str(ref))
        if (
            state
            and state.goal is not Goal.DELETE
            and (candidate := state.record.candidate)
            and candidate.id == release_id
        ):
            self._events.record_event(state.name, "cancelled", f"version {candidate.version} was cancelled")
            # It takes effect before it is stored, or the release could load in between.
            state.record = record_edits.withdraw_candidate(state.record, release_id)
            if state.record.release is None:
                await self.undeploy_model(ref, force=True)
            else:
                await self._edit_record(state, lambda record: record)

    async def roll_back_model(self, ref: ModelRef, release_id: str, chosen: Release | None = None) -> None:
        """The caller chooses `release_id`, so that a repeated request does not go back twice."""
        if chosen and (reason := explain_refusal(list(self._controller.nodes.nodes.values()), chosen.requirements)):
            raise DoesNotFit(f"version {chosen.version} of {ref} {reason}")

        def edit(record: DeploymentRecord) -> DeploymentRecord:
            if release_id in (release.id for release in (record.candidate, record.release) if release):
                return record
            if chosen:
                record = record_edits.propose_version(record, replace(chosen, id=release_id))
            else:
                record = record_edits.propose_rollback(record, release_id)
            if record.candidate:
                self._check_dependencies(ref, CallNode(record.candidate.requirements, record.candidate.callees))
            return record

        await self._edit_record(state := self._get_state(ref), edit)
        self._apply(state, actions.SetGoal(Goal.NONE))

    async def scale_model(self, ref: ModelRef, num_replicas: PositiveInt) -> None:
        await self._edit_record(
            self._get_state(ref), lambda record: record_edits.set_replica_count(record, num_replicas)
        )

    async def pin_model(self, ref: ModelRef, pinned: bool, duration_s: float | None = None) -> None:
        until = self._clock.now() + duration_s if duration_s else None
        await self._edit_record(self._get_state(ref), lambda record: replace(record, pinned=pinned, pinned_until=until))
        kind = "pinned" if pinned else "unpinned"
        self._events.record_event(str(ref), kind, kind + (f" for {format_duration(duration_s)}" if duration_s else ""))

    async def pause_model(self, ref: ModelRef, unload: bool = False, force: bool = False) -> None:
        state = self._get_state(ref)
        if candidate := state.record.candidate:
            if not force:
                raise Conflict(f"{ref} is still deploying; wait for it, or cancel that with pause(force=True)")
            error = "the deploy was cancelled by pause(force=True)"
            await self._edit_record(state, lambda record: record_edits.fail_release(record, candidate, error))
        self._apply(state, actions.SetGoal(Goal.UNLOAD if unload else Goal.SUSPEND, force))

    async def resume_model(self, ref: ModelRef) -> None:
        state = self._get_state(ref)
        if state.record.is_disabled:
            raise Conflict(f"{ref} is disabled; call enable() first")
        if state.is_failed and (failure := state.record.failure):
            candidate = None if state.record.release else failure.release
            await self._edit_record(state, lambda record: replace(record, failure=None, candidate=candidate))
        self._apply(state, actions.ClearFailures())
        self._apply(state, actions.SetGoal(Goal.RUN))

    async def restart_model(self, ref: ModelRef) -> None:
        await self.resume_model(ref)
        self._apply(state := self._get_state(ref), actions.CancelStart())
        self._apply(state, actions.RequestRestart("restarted by request", RESTART_GRACE_PERIOD_S))

    async def undeploy_model(self, ref: ModelRef, force: bool = False) -> None:
        """Does nothing if the model is not deployed. A record that cannot be read is deleted too."""
        if (key := get_record_key(ref)) in self._controller.unreadable_documents:
            await self._controller.store.delete(key)
            self._controller.unreadable_documents.pop(key, None)
        if state := self._states.get(str(ref)):
            if not force:
                dependencies.check_no_callers(self._states, state.name)
                self._controller.jobs.check_no_running_jobs(state.replicas.__contains__, f"undeploying {ref}")
            async with state.record_lock:
                if state.goal is not Goal.DELETE:
                    await self._controller.store.delete(get_record_key(ref))
                self._apply(state, actions.SetGoal(Goal.DELETE, force))

    async def update_policy(self, changes: dict[str, Any]) -> None:
        """`changes` has fields of `Policy`."""
        await self._edit_policy(lambda policy: get_adapter(Policy).validate_python(vars(policy) | changes))
        self._events.record_event("", "settings", ", ".join(f"{name}={value}" for name, value in changes.items()))

    async def check_grid(self) -> GridCheck:
        checks = await asyncio.gather(*map(self._check_node, self._controller.nodes.nodes.values()))
        return GridCheck(nodes=tuple(checks), unreadable_documents=self._controller.unreadable_documents)

    async def get_key(self, ref: ModelRef) -> str:
        return self._get_state(ref).record.key

    async def check_call_chains(self, ref: ModelRef, proposed: CallNode) -> dict[str, CallNode]:
        """Raise what a deploy would about calls between models, or return the call graph that it would give."""
        return self._check_dependencies(ref, proposed)

    def _check_dependencies(self, ref: ModelRef, proposed: CallNode) -> dict[str, CallNode]:
        nodes = list(self._controller.nodes.nodes.values())
        return dependencies.check_dependencies(self._states, nodes, str(ref), proposed)

    async def _check_node(self, node: Node) -> NodeCheck:
        try:
            async with self._clock.timeout(CHECK_TIMEOUT_S):
                store_error = await self._controller.backend.check_store(node.id)
        except Exception as error:
            store_error = f"the check failed with {error!r}"
        report = self._controller.nodes.reports.get(node.id)
        return NodeCheck(
            name=f"{node.name} ({node.id[:6]})",
            store_error=store_error,
            checkpoint_error=report.checkpoint_error if report else None,
            gpu_errors=tuple(f"GPU {gpu.uuid}: {gpu.error}" for gpu in (report.gpus if report else ()) if gpu.error),
        )

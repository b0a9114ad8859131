"""The part of the controller's API for sharing the GPUs: jobs, reservations and maintenance."""

from __future__ import annotations

import re
from dataclasses import replace

from cortexgrid_nb.errors import NotFound
from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.protocol.schemas import ReservationView
from cortexgrid_nb.records import JobStatus, ModelRef
from cortexgrid_nb.runtime.controller import actions
from cortexgrid_nb.runtime.controller.api import MAX_VIEW_WAIT_S, BaseAPI
from cortexgrid_nb.runtime.controller.state import Goal, Replica
from cortexgrid_nb.store.reservations import ReservationRecord


class SharingAPI(BaseAPI):
    async def list_jobs(self, ref: ModelRef | None = None) -> list[JobStatus]:
        jobs = self._controller.jobs
        return [jobs.describe_job(job) for job in jobs.list_jobs(unfinished_only=False) if ref in (None, job.ref)]

    async def check_no_running_jobs(self, action: str) -> None:
        self._controller.jobs.check_no_running_jobs(lambda _: True, action)

    async def create_reservation(self, record: ReservationRecord) -> None:
        await self._controller.reservations.create_reservation(record)

    async def renew_reservation(self, reservation_id: str, wait_s: float = 0) -> ReservationView | None:
        """Return None if it has ended. Wait up to `wait_s` for it to be ready."""
        deadline = self._clock.now() + min(wait_s, MAX_VIEW_WAIT_S)
        while (view := self._controller.reservations.renew_reservation(reservation_id)) and not view.is_ready:
            if (remaining_s := deadline - self._clock.now()) < 1e-3:
                break
            await self._events.wait_for_change(remaining_s)
        return view

    async def release_reservation(self, reservation_id: str) -> None:
        await self._controller.reservations.end_reservation(reservation_id, "was released")

    async def disable_model(self, ref: ModelRef, is_disabled: bool) -> None:
        await self._edit_record(state := self._get_state(ref), lambda record: replace(record, is_disabled=is_disabled))
        kind = "disabled" if is_disabled else "enabled"
        self._events.record_event(state.name, kind, kind)
        if is_disabled:
            self._apply(state, actions.SetGoal(Goal.SUSPEND if not state.record.candidate else Goal.NONE))

    async def drain_node(self, name: str, force: bool = False, until_exit: bool = False) -> list[str]:
        """Return the ids of the nodes that `name` means: a node's name or id, or a machine's name.

        `until_exit` drains them only until they leave the cluster.
        """
        node_ids = self._find_node_ids(name)
        label = self._controller.nodes.nodes[name].name if name in node_ids else name

        def is_affected(replica: Replica) -> bool:
            return replica.node in node_ids

        if not force:
            self._controller.jobs.check_no_running_jobs(is_affected, f"draining {label}")
        await self._edit_drained_nodes(set(node_ids if until_exit else [name]), set())
        self._events.record_event("", "drain", f"{label} is drained")
        for state in self._states.values() if force else ():
            for replica in filter(is_affected, state.replicas):
                if replica.job:
                    self._apply(state, actions.KillReplica(replica, f"ended {replica.job} to drain {label}"))
        return node_ids

    async def undrain_node(self, name: str) -> None:
        drained = set(self._controller.scheduler.policy.drained_nodes)
        names = {name} if name in drained else set(self._find_node_ids(name))
        if names.isdisjoint(drained) and drained:
            raise NotFound(f"{name} was not drained under that name; the drained are {list_names(sorted(drained))}")
        await self._edit_drained_nodes(set(), names)
        self._events.record_event("", "drain", f"{name} takes models again")

    def _find_node_ids(self, name: str) -> list[str]:
        nodes = self._controller.nodes
        if not (node_ids := [node_id for node_id in nodes.nodes if name in nodes.list_names(node_id)]):
            raise NotFound(
                f"there is no node {name!r}; the nodes are {list_names(n.name for n in nodes.nodes.values())}"
            )
        return node_ids

    async def _edit_drained_nodes(self, added: set[str], removed: set[str]) -> None:
        node_ids = self._controller.nodes.nodes.keys()
        drained = self._controller.scheduler.policy.drained_nodes
        removed |= {name for name in drained if re.fullmatch("[0-9a-f]{56}", name) and name not in node_ids}  # has left
        await self._edit_policy(
            lambda policy: replace(policy, drained_nodes=tuple(sorted({*policy.drained_nodes, *added} - removed)))
        )

"""Makes replicas report at once. A replica's report also confirms that it has applied its newest keys."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import replace

from cortexgrid_nb.runtime.access import create_model_access
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.state import DeploymentState, Replica

KEY_UPDATE_TIMEOUT_S = 30
MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S = 0.002, 0.1


async def request_reports(controller: Controller, states: Iterable[DeploymentState], timeout_s: float) -> list[str]:
    """Send each replica the present keys. Return the models that have a replica which did not confirm in time."""
    clock, started_at = controller.clock, controller.clock.now()
    awaited: dict[Replica, str] = {}
    for state in states:
        access = create_model_access(state.record, controller.scheduler.named_keys.values())
        for replica in state.replicas:
            awaited[replica] = state.name
            if replica.target:  # otherwise its first target, which is due, has the present keys
                replica.target = replace(replica.target, access=access, report_id=uuid.uuid4().hex)
                replica.target_changed.set()

    def has_confirmed(replica: Replica) -> bool:
        is_current = replica.target and replica.status.report_id == replica.target.report_id
        return is_current or controller.replicas.has_exited(replica.id)

    while True:
        awaited = {replica: name for replica, name in awaited.items() if not has_confirmed(replica)}
        elapsed_s = clock.now() - started_at
        if not awaited or elapsed_s >= timeout_s:
            return sorted(set(awaited.values()))
        await clock.sleep(min(max(MIN_POLL_INTERVAL_S, elapsed_s / 10), MAX_POLL_INTERVAL_S))

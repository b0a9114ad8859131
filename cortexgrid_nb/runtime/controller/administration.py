"""The part of the controller's API for keys, history and disk space."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Iterable
from dataclasses import replace

from cortexgrid_nb.errors import Conflict, NotFound, WaitTimeout
from cortexgrid_nb.placement.snapshot import Node
from cortexgrid_nb.protocol.schemas import NodeDisk
from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime.controller.api import BaseAPI
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.reports import KEY_UPDATE_TIMEOUT_S, request_reports
from cortexgrid_nb.runtime.controller.state import DeploymentState, Goal
from cortexgrid_nb.store.history import USAGE
from cortexgrid_nb.store.keys import NamedKey, get_named_key_path

REPORT_TIMEOUT_S = 1
DISK_TIMEOUT_S = 80


class AdministrationAPI(BaseAPI):
    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._key_lock = asyncio.Lock()

    async def create_key(self, key: NamedKey) -> None:
        """The client generates the key, and sends only its hash."""
        async with self._key_lock:
            named_keys = self._controller.scheduler.named_keys
            if named_keys.get(key.name, key) != key:
                raise Conflict(f"there is already a key named {key.name!r}; revoke it first, or choose another name")
            await self._controller.store.write(path := get_named_key_path(key.name), key)
            named_keys[key.name] = key
        self._controller.unreadable_documents.pop(path, None)
        self._events.record_event("", "key", f"{key.owner} created the key {key.name} for {', '.join(key.models)}")
        # A replica that does not respond applies the key later. Failing here would lose the only copy of the key.
        await request_reports(self._controller, self._list_matching_states(key), KEY_UPDATE_TIMEOUT_S)

    async def list_keys(self) -> list[NamedKey]:
        return sorted(self._controller.scheduler.named_keys.values(), key=lambda key: key.name)

    async def revoke_key(self, name: str) -> None:
        async with self._key_lock:
            named_keys, path = self._controller.scheduler.named_keys, get_named_key_path(name)
            if name not in named_keys and path not in self._controller.unreadable_documents:
                raise NotFound(f"there is no key named {name!r}; list_keys() shows those that exist")
            await self._controller.store.delete(path)
            key = named_keys.pop(name, None)
        self._controller.unreadable_documents.pop(path, None)
        self._events.record_event("", "key", f"the key {name} was revoked")
        if key:
            await self._controller.jobs.cancel_queued_jobs(key.digest)
        await self._confirm_revocation(self._list_matching_states(key) if key else ())

    async def rotate_key(self, ref: ModelRef, key: str) -> None:
        await self._edit_record(state := self._get_state(ref), lambda record: replace(record, key=key))
        self._events.record_event(state.name, "key", "its key was rotated")
        await self._confirm_revocation([state])

    async def get_unsaved_history(self, stream: str, ref: ModelRef | None = None) -> dict[str, str]:
        """Return segments in Base64, with what the replicas of `ref` have recorded until now."""
        if state := self._states.get(str(ref)):
            await request_reports(self._controller, [state], REPORT_TIMEOUT_S)
        if stream == USAGE:
            await request_reports(self._controller, self._states.values(), REPORT_TIMEOUT_S)
            self._events.history.write_usage_rows(self._clock.now())
        segments = self._events.history.writer.get_unsaved_segments(stream)
        return {key: base64.b64encode(segment).decode() for key, segment in segments.items()}

    async def save_history(self) -> None:
        await request_reports(self._controller, self._states.values(), REPORT_TIMEOUT_S)
        self._events.history.write_usage_rows(self._clock.now())
        await asyncio.to_thread(self._events.history.flush)

    async def forget_versions(self, version_ids: list[tuple[ModelRef, int]]) -> None:
        """Remove deleted versions from every deployment's rollback history."""
        deleted = set(version_ids)
        for state in list(self._states.values()):
            if state.goal is not Goal.DELETE and state.record.forget_versions(deleted) != state.record:
                await self._edit_record(state, lambda record: record.forget_versions(deleted))

    async def inspect_disks(self, trim: bool = False) -> dict[str, NodeDisk]:
        """By node name. Nodes on one machine share a cache, so only the first of them is listed."""
        nodes = {node.ip: node for node in reversed(self._controller.nodes.nodes.values())}.values()

        disks: dict[str, NodeDisk] = {}

        async def inspect_disk(node: Node) -> None:
            try:
                async with self._clock.timeout(DISK_TIMEOUT_S):
                    disks[node.name] = await self._controller.backend.inspect_disk(node.id, trim)
            except Exception as error:  # one unreachable node must not keep `gc` from the others
                self._events.record_event(node.name, "error", f"its disk could not be inspected: {error!r}")

        await asyncio.gather(*map(inspect_disk, nodes))
        return dict(sorted(disks.items()))

    def _list_matching_states(self, key: NamedKey) -> list[DeploymentState]:
        return [state for state in self._states.values() if key.matches_model(state.record.ref, state.record.owner)]

    async def _confirm_revocation(self, states: Iterable[DeploymentState]) -> None:
        if names := await request_reports(self._controller, states, KEY_UPDATE_TIMEOUT_S):
            raise WaitTimeout(
                f"the change is stored, but after {KEY_UPDATE_TIMEOUT_S} s a replica of {', '.join(names)} has not "
                "confirmed it, and may accept the old key until it responds; restart() ends that replica"
            )

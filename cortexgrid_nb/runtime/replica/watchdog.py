"""Watches a replica's calls and its health, and declares a fault where only a new process can serve."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from pathlib import Path

from cortexgrid_nb.runtime.http_error import CallNotStarted
from cortexgrid_nb.runtime.messages import LONG_CALL_S, ErrorKind, ReplicaError, ReplicaMode, ReplicaState
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.model import threads
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner
from cortexgrid_nb.runtime.replica.state_machine import Machine

CHECK_INTERVAL_S = 0.05
BLOCKED_AFTER_S = 1.0
MIN_ABANDONED_WAIT_S = 10.0
"""A call waits this long, or as long as the model took to load, for one whose caller has left."""
HEALTH_CHECK_INTERVAL_S, HEALTH_CHECK_TIMEOUT_S = 5.0, 30.0
ABANDONED_MESSAGE = "a call whose caller had left kept other calls waiting"
TCP_ESTABLISHED, TCP_LISTEN = "01", "0A"


class Watchdog:
    def __init__(
        self,
        server: ReplicaServer,
        port: int,
        get_machine: Callable[[], Machine],
        report_fault: Callable[[ReplicaError], None],
    ) -> None:
        self._server, self._port, self._get_machine, self._report_fault = server, port, get_machine, report_fault
        self._checked_at = time.monotonic()
        self._blocked_since: float | None = None
        """Since when calls have waited for nothing but abandoned ones."""

    async def run(self) -> None:
        await asyncio.gather(self._watch_calls(), self._watch_health())

    def explain_blocked_loop(self) -> str:
        """From another thread: whether a request waits for an event loop that only abandoned calls block."""
        runner, requests = self._server.runner, tuple(self._server.requests)
        if not (runner and requests):
            return ""
        if time.monotonic() < max(self._checked_at, requests[0].started_at) + self._get_wait_limit(runner):
            return ""
        open_ports, has_waiting_request = set(), False
        for path in Path("/proc/net").glob("tcp*"):
            for row in map(str.split, path.read_text().splitlines()[1:]):
                if int(row[1].rpartition(":")[2], 16) == self._port and row[3] in (TCP_ESTABLISHED, TCP_LISTEN):
                    open_ports.add(int(row[2].rpartition(":")[2], 16))
                    has_waiting_request |= int(row[4].rpartition(":")[2], 16) > 0  # unread bytes, or a backlog
        is_abandoned = all(request.caller_port and request.caller_port not in open_ports for request in requests)
        return ABANDONED_MESSAGE if is_abandoned and has_waiting_request else ""

    async def _watch_calls(self) -> None:
        while True:
            if not (self._server.requests or threads.running_calls):
                self._blocked_since = None
                await self._server.wait_for_request()
            await asyncio.sleep(CHECK_INTERVAL_S)
            self._checked_at, machine = time.monotonic(), self._get_machine()
            self._server.watch_disconnects()
            if runner := self._server.runner:
                self._release_queued_calls(runner, machine)
                if machine.state is ReplicaState.READY and (reason := self._explain_stuck_threads(runner)):
                    self._report_fault(ReplicaError(ErrorKind.NEEDS_RESTART, reason))

    def _release_queued_calls(self, runner: ModelRunner, machine: Machine) -> None:
        """Once the router has other routes, give it back the calls that would wait here behind a long one."""
        if not machine.target or machine.target.mode is ReplicaMode.SERVE:
            return
        now, requests = time.monotonic(), self._server.requests
        is_blocked = any(now > call.started_at + BLOCKED_AFTER_S for call in threads.list_running_calls())
        is_killed_soon = machine.target.is_forced and (
            is_blocked or any(now > request.started_at + LONG_CALL_S for request in requests)
        )
        is_replayable = is_blocked and all(request.is_replayable for request in requests)
        if machine.state is ReplicaState.FAILED or is_killed_soon or is_replayable:
            runner.threads.reject_queued_calls()

    def _explain_stuck_threads(self, runner: ModelRunner) -> str:
        """A plain `def` cannot be cancelled."""
        now, calls, timeout_s = time.monotonic(), threads.list_running_calls(), runner.release.request_timeout
        if any("job" in request.scope for request in self._server.requests):  # it would end with the process
            return ""
        if timeout_s and any(now > call.started_at + timeout_s for call in calls):
            return f"a call ran beyond request_timeout={timeout_s:g}"
        first_arrival = next((request.started_at for request in self._server.requests), None)
        # The caller of a batch is not known, but it arrived before the batch started.
        is_blocked = (
            first_arrival is not None
            and len(calls) == runner.threads.thread_count
            and any(not request.status_code for request in self._server.requests)
            and all(call.is_abandoned or call.started_at < first_arrival for call in calls)
        )
        self._blocked_since = (self._blocked_since or now) if is_blocked else None
        is_overdue = self._blocked_since and now > self._blocked_since + self._get_wait_limit(runner)
        return ABANDONED_MESSAGE if is_overdue else ""

    @staticmethod
    def _get_wait_limit(runner: ModelRunner) -> float:
        return max(MIN_ABANDONED_WAIT_S, runner.load_duration_s)

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_CHECK_INTERVAL_S)
            runner = self._server.runner
            is_due = self._get_machine().state is ReplicaState.READY and not threads.running_calls
            if runner and is_due and (reason := await _check_health(runner)):
                self._report_fault(ReplicaError(ErrorKind.CRASH, reason))


async def _check_health(runner: ModelRunner) -> str:
    try:
        async with asyncio.timeout(HEALTH_CHECK_TIMEOUT_S) as timeout:
            return "its health_check returned False" if False in await runner.run_hooks("health_check") else ""
    except CallNotStarted:
        return ""
    except Exception as error:
        if timeout.expired():
            return f"its health_check did not return within {HEALTH_CHECK_TIMEOUT_S:g} s"
        print(output.format_error(error), file=sys.stderr)
        return f"its health_check raised {type(error).__name__}: {output.format_message(error)}"

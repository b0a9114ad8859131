"""GPU memory of this machine that the grid keeps free for this process."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import uuid
from dataclasses import replace
from datetime import datetime
from typing import Self

import psutil

from cortexgrid_nb.client.controller_client import ControllerClient
from cortexgrid_nb.client.deployment import Deadline
from cortexgrid_nb.errors import Conflict, CortexGridError, InvalidRequest
from cortexgrid_nb.local.layout import list_visible_gpus
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol.schemas import ReservationView
from cortexgrid_nb.records import Duration, ModelRequirements, get_current_user, parse_duration, to_datetime
from cortexgrid_nb.store.reservations import ReservationRecord, identify_machine

HEARTBEAT_INTERVAL_S = 10
REPORT_AFTER_S = 2

_own_ids: set[str] = set()


class Reservation:
    """Get one from `grid.reserve(...)`. It ends on `release()`, when it expires, or when this process exits."""

    def __init__(self, controller: ControllerClient, view: ReservationView) -> None:
        self.id, self.node, self.gpu_uuids = view.id, view.node_name, view.gpu_uuids
        self.expires_at: datetime = to_datetime(view.expires_at or 0)
        visible_uuids = [gpu.uuid for gpu in list_visible_gpus()]
        is_visible = set(view.gpu_uuids) <= set(visible_uuids)
        self.gpu_ids = tuple(map(visible_uuids.index, view.gpu_uuids)) if is_visible else view.gpu_ids
        """The GPUs' indexes in this process, as in `torch.device("cuda", index)`."""
        self._controller, self._requirements, self._has_ended = controller, view.requirements, threading.Event()
        self._is_releasing = False
        _own_ids.add(self.id)
        threading.Thread(target=self._send_heartbeats, name="reservation", daemon=True).start()

    def release(self) -> None:
        """Let models use the memory again. What this process still holds stays its own."""
        self._is_releasing = True
        self._controller.release_reservation(self.id)
        self._has_ended.set()

    def _send_heartbeats(self) -> None:
        while not self._has_ended.wait(min(HEARTBEAT_INTERVAL_S, max(self.expires_at.timestamp() - time.time(), 1))):
            with contextlib.suppress(CortexGridError):
                if self._controller.renew_reservation(self.id) is None and not self._is_releasing:
                    self._has_ended.set()
                    print(f"{self!r} has expired or was lost, so models may use its memory again.", file=sys.stderr)
        _own_ids.discard(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        until = "ended" if self._has_ended.is_set() else f"until {self.expires_at.astimezone():%Y-%m-%d %H:%M}"
        return f"<Reservation of {self._requirements} on {self.node}, GPU {'+'.join(map(str, self.gpu_ids))}, {until}>"


def reserve_gpus(
    controller: ControllerClient,
    vram_gb: float,
    num_gpus: float,
    duration: Duration,
    node: str | None,
    deadline: Deadline,
) -> Reservation:
    requirements = ModelRequirements(vram_gb=vram_gb, num_gpus=num_gpus)
    if not (vram_gb or num_gpus):
        raise InvalidRequest("a reservation needs vram_gb or num_gpus")
    record = ReservationRecord(
        id=uuid.uuid4().hex,
        owner=get_current_user(),
        requirements=requirements,
        duration_s=parse_duration("duration", duration),
        machine=identify_machine(),
        holder=(os.getpid(), psutil.Process().create_time()),
        node_name=node,
    )
    try:
        controller.create_reservation(record)
        return Reservation(controller, _wait_until_ready(controller, record.id, deadline))
    except BaseException:
        with contextlib.suppress(CortexGridError):
            controller.release_reservation(record.id)
        raise


def _wait_until_ready(controller: ControllerClient, reservation_id: str, deadline: Deadline) -> ReservationView:
    started_at, reported_reason = time.monotonic(), ""
    while view := controller.renew_reservation(reservation_id, min(deadline.remaining_s, 1)):
        if view.is_ready:
            return view
        if own_id := next((own_id for own_id in tuple(_own_ids) if own_id[:6] in view.reason), None):
            view = replace(view, reason=f"{view.reason} (this process holds {own_id[:6]}; release() it first)")
        if not deadline.remaining_s:
            deadline.raise_if_expired(f"the reservation still waited for {view.reason}, and was withdrawn")
        if view.reason != reported_reason and time.monotonic() > started_at + REPORT_AFTER_S:
            get_presenter().report_progress(f"Waiting for {(reported_reason := view.reason)} ...")
    raise Conflict("the reservation ended before its memory was free")

"""The lease through which a garbage collection delays the uploads that need the blobs it may delete."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from cortexgrid_nb.errors import CortexGridError, NotFound, ServiceError, StoreError
from cortexgrid_nb.store.store import Store

LEASES = "collecting/"
LEASE_TTL_S = 120.0
RENEW_INTERVAL_S = 10.0
DIGEST_PREFIX_LENGTH = 12
"""Prefixes keep the lease small. A false match only delays an upload."""


@dataclass(frozen=True)
class _LeaseDocument:
    pid_namespace: str
    pid: int
    digest_prefixes: frozenset[str]


class CollectionLease:
    """A context manager that publishes the lease and renews it in a thread."""

    def __init__(self, store: Store, digests: Iterable[str]) -> None:
        self._store = store
        self._key = f"{LEASES}{uuid.uuid4().hex}.json"
        self._document = _LeaseDocument(_get_pid_namespace(), os.getpid(), _get_prefixes(digests))
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew_periodically, daemon=True)
        self._renewed_at = time.time()

    def __enter__(self) -> Self:
        self._store.write(self._key, self._document)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        self._store.backend.delete(self._key)

    def check_valid(self) -> None:
        """Half of LEASE_TTL_S is reserved for deletions that are in flight."""
        if (age_s := time.time() - self._renewed_at) > LEASE_TTL_S / 2:
            raise ServiceError(
                f"Garbage collection of store={self._store.uri!r} aborted: its lease was last renewed "
                f"{age_s:.0f} s ago, and the limit is {LEASE_TTL_S / 2:.0f} s."
            )

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEW_INTERVAL_S):
            with contextlib.suppress(CortexGridError):
                started_at = time.time()
                self._store.write(self._key, self._document)
                self.check_valid()  # a lease that has lapsed stays invalid: an upload may have ignored it
                self._renewed_at = started_at


def wait_for_collections(store: Store, digests: Iterable[str], on_wait: Callable[[], None]) -> None:
    """Return once no running collection may delete one of `digests`. `on_wait` may raise to stop waiting."""
    prefixes = _get_prefixes(digests)
    clock_offset_s: float | None = None
    while leases := [info for info in store.backend.list_objects(LEASES) if _may_delete(store, info.key, prefixes)]:
        if clock_offset_s is None:
            clock_offset_s = get_store_time(store) - time.time()
        if all(time.time() + clock_offset_s > info.modified_at + LEASE_TTL_S for info in leases):
            return
        on_wait()
        time.sleep(0.25)


def delete_expired_leases(store: Store, now: float) -> None:
    for info in list(store.backend.list_objects(LEASES)):
        if now > info.modified_at + LEASE_TTL_S:
            store.backend.delete(info.key)


def get_store_time(store: Store) -> float:
    """Return the time on the clock that sets the store's timestamps, which can differ from this machine's."""
    store.write(key := f"clock/{uuid.uuid4().hex}.json", "")
    info = store.backend.get_info(key)
    store.backend.delete(key)
    return info.modified_at if info else time.time()


def _may_delete(store: Store, lease_key: str, prefixes: frozenset[str]) -> bool:
    try:
        lease = store.read(lease_key, _LeaseDocument)
    except NotFound:
        return False
    except StoreError:  # a lease that does not name its blobs covers them all
        return True
    if lease.pid_namespace and lease.pid_namespace == _get_pid_namespace() and not psutil.pid_exists(lease.pid):
        return False
    return not prefixes.isdisjoint(lease.digest_prefixes)


def _get_prefixes(digests: Iterable[str]) -> frozenset[str]:
    return frozenset(digest[:DIGEST_PREFIX_LENGTH] for digest in digests)


def _get_pid_namespace() -> str:
    """Return a value that is equal for processes that see each other's ids, or "" if unknown."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""

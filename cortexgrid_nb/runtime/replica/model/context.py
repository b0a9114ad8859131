"""What `cg.load_model`, `cg.model_config`, `cg.get_secret` and the hooks act on in a replica."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from cortexgrid_nb.records import ModelRef, format_size, redact_credentials
from cortexgrid_nb.runtime.messages import ErrorKind, ReplicaError, ReplicaSpec, Settings
from cortexgrid_nb.runtime.node.environments import acquire_environment
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.store.cache import Cache
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.store import Store
from cortexgrid_nb.store.versions import fetch_weights, read_newest_contents


class ModelContext:
    """Implements `ReplicaContext`."""

    def __init__(
        self,
        spec: ReplicaSpec,
        release: Release,
        settings: Settings,
        report_step: Callable[[str], None],
        report_fault: Callable[[ReplicaError], None],
    ) -> None:
        self.ref, self.release, self.settings = release.source or spec.ref, release, settings
        self.reserved_vram_mib, self.report_step = spec.assignment.vram_mib, report_step
        self.added_hooks: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)
        self.report_progress: Callable[[float, float | None], None] = lambda completed, total: None
        self._served_ref, self._report_fault = spec.ref, report_fault

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.settings.store)

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(Path(self.settings.cache), self.store)

    def add_hook(self, kind: str, callback: Callable[[], object]) -> None:
        self.added_hooks[kind].append(callback)

    def report_fault(self, message: str) -> None:
        self._report_fault(ReplicaError(ErrorKind.CRASH, message))

    def create_environment(self, requirements: Sequence[str]) -> Path:
        self.report_step(f"installing {redact_credentials(', '.join(requirements))}")
        return acquire_environment(self.settings.cache, requirements)

    def load_model(self, family: str, suffix: str, run_name: str) -> Path:
        def report_download(done: int, total: int) -> None:
            self.report_step(f"fetching the weights: {format_size(done)} of {format_size(total)}")

        ref = ModelRef(family, suffix, run_name)
        source = self.release if ref == self.ref else read_newest_contents(self.store, ref)
        return fetch_weights(self.cache, ref, source.weights, report_download)

    def model_config(self, family: str, suffix: str, run_name: str) -> dict[str, str]:
        ref = ModelRef(family, suffix, run_name)
        return dict((self.release if ref == self.ref else read_newest_contents(self.store, ref)).config)

    def get_secret(self, name: str) -> str:
        output.secrets.add(value := self.store.get_secret(name))
        return value

    def locate_model(self, name: str) -> tuple[str, str]:
        from cortexgrid_nb.runtime.replica.model.callees import locate_callee  # imports Ray

        return locate_callee(ModelRef.parse(name), self._served_ref, self.settings)

"""One model in this process: downloaded, initialized, and updated in place."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import inspect
import logging
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from cortexgrid_nb.bundle.interface import get_constructor_parameters, list_hook_names
from cortexgrid_nb.bundle.library_settings import apply_settings, select_thread_settings
from cortexgrid_nb.bundle.load import LoadedBundle
from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.records import MIB, redact_credentials
from cortexgrid_nb.runtime.messages import SWITCH_DRAIN_TIMEOUT_S
from cortexgrid_nb.runtime.node import packages
from cortexgrid_nb.runtime.replica.http.endpoints import Endpoints
from cortexgrid_nb.runtime.replica.http.own_routes import bind_routes
from cortexgrid_nb.runtime.replica.model.context import ModelContext
from cortexgrid_nb.runtime.replica.model.instance_state import InstanceState
from cortexgrid_nb.runtime.replica.model.threads import ModelThreads, allow_signal_registration
from cortexgrid_nb.serve import APP_MARK, THREADS_MARK
from cortexgrid_nb.store.documents import Release

INSPECTION_TIMEOUT_S = 30.0


class NeedsNewProcess(Exception):
    """Packages were installed in place of some that Ray had already imported."""


class NeedsNewInstance(Exception):
    """The live instance cannot take the new code in place. Nothing was changed."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class PreparedUpdate(NamedTuple):
    bundle: LoadedBundle
    application: ASGIApp
    large_value_digests: dict[str, bytes | str]


class ModelRunner:
    def __init__(self, context: ModelContext) -> None:
        self.release, self.load_duration_s = context.release, 0.0
        self.state: dict[str, Any] = {}
        """The state that the FastAPI application's lifespan yielded."""
        self._context, self._ref, self._report_step = context, context.ref, context.report_step
        self.threads = ModelThreads()
        self._lifespan = contextlib.AsyncExitStack()
        self._switch_lock = asyncio.Lock()
        self._load_lock = threading.Lock()
        """Held while a bundle loads, which continues after the `switch` that started it is cancelled."""
        self.admission = asyncio.Event()
        """Cleared while no request may start."""
        self.admission.set()
        self._active_request_count = 0
        self._has_unchecked_requests = False

    async def start(
        self,
        initialize_thread: Callable[[], None] = lambda: None,
        prepare_imports: Callable[[list[str]], None] = lambda _: None,
    ) -> None:
        """`initialize_thread` runs on each model thread before any of the model's code, and `prepare_imports` once."""
        started_at = time.monotonic()
        allow_signal_registration()
        await self.threads.submit(initialize_thread)
        await self.threads.submit(lambda: self._create_instance(prepare_imports))

        def initialize_extra_thread() -> None:
            initialize_thread()
            self._apply_thread_settings()

        self._apply_thread_settings()
        self.threads.start_threads(getattr(self._instance, THREADS_MARK, 1) - 1, initialize_extra_thread)
        self._application = self._create_application(self._bundle)
        if self._bundle.manifest.own_routes:
            app = getattr(self._bundle.cls, APP_MARK)
            self.state = await self._lifespan.enter_async_context(app.router.lifespan_context(app)) or {}
        self.load_duration_s = time.monotonic() - started_at

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The ASGI application of the current version. Call it only while `admission` is set."""
        if numpy_settings := self._bundle.manifest.library_settings.get("numpy"):
            apply_settings({"numpy": numpy_settings})  # a context variable, which each request's task needs
        scope["request_timeout"] = self.release.request_timeout
        self._active_request_count += 1
        self._has_unchecked_requests = True
        try:
            await self._application(scope, receive, send)
        finally:
            self._active_request_count -= 1

    async def switch(self, release: Release) -> None:
        """Give the live instance the code of `release`, or raise NeedsNewInstance.

        New requests wait while those in flight finish and the instance is compared with its state after `__init__`.
        Nothing changes before the last `await`, so a cancelled call has no effect.
        """
        async with self._switch_lock:
            if any(getattr(release, name) != getattr(self.release, name) for name in ("setup", "weights", "config")):
                raise NeedsNewInstance("the setup, weights or config changed")
            if release.content != self.release.content:
                update = await asyncio.to_thread(self._prepare_update, release)
                self.admission.clear()
                try:
                    await self._wait_until_idle()
                    await self._check_instance(update.bundle)
                    self._commit_update(update)
                finally:
                    self.admission.set()
            self.release = self._context.release = release

    async def stop(self) -> None:
        try:
            await self.run_hooks("on_stop")
        finally:
            await self._lifespan.aclose()

    async def run_hooks(self, kind: str) -> list[object]:
        """Return their results. What the class has created, such as an engine, resumes before it and stops after it."""
        own = [getattr(self._instance, name) for name in list_hook_names(self._bundle.cls, kind)]
        added = self._context.added_hooks[kind]
        results = []
        for hook in [*added, *own] if kind == "on_resume" else [*own, *added]:
            result = hook() if inspect.iscoroutinefunction(hook) else await self.threads.submit(hook)
            results.append(await result if inspect.isawaitable(result) else result)
        return results

    def _create_instance(self, prepare_imports: Callable[[list[str]], None]) -> None:
        ref, release, cache = self._ref, self.release, self._context.cache
        manifest = cache.read_document(release.bundle, Manifest)
        if packages.find_unsatisfied(manifest.requirements):
            self._report_step(
                "installing "
                + ", ".join(redact_credentials(r.spec) for r in packages.find_unsatisfied(manifest.requirements))
            )
            if packages.install_requirements(self._context.settings.cache, manifest.requirements, cache.fetch_blob):
                raise NeedsNewProcess("packages were installed in place of some that it had imported")
        if manifest.modules.files:
            sys.dont_write_bytecode = True
            sys.path.insert(0, str(cache.fetch_tree(manifest.modules.digest, manifest.modules)))
        arguments: dict[str, Any] = vars(ref) | {"config": dict(release.config)}
        if release.weights:
            self._report_step("fetching the weights")
            arguments["weights"] = self._context.load_model(ref.family, ref.suffix, ref.run_name)
        self._report_step("loading the bundle")
        prepare_imports(manifest.imports)
        apply_settings(manifest.library_settings)
        if logging.lastResort:  # the loggers' own levels decide what is printed, as under the notebook's handler
            logging.lastResort.setLevel(logging.NOTSET)
        self._bundle = LoadedBundle(manifest, cache.read_blob)
        self._bundle.install()
        self._report_step(f"running {manifest.class_name}.__init__")
        cls = self._bundle.cls
        self._instance = cls(
            **{p.name: arguments[p.name] for p in get_constructor_parameters(cls) if p.name in arguments}
        )
        if not manifest.restart_reason:
            self._bundle.record_setup_names()
            self._instance_state = InstanceState(self._instance, self._bundle)
        cache.trim()

    def _apply_thread_settings(self) -> None:
        apply_settings(select_thread_settings(self._bundle.manifest.library_settings))

    def _create_application(self, bundle: LoadedBundle) -> ASGIApp:
        if not bundle.manifest.own_routes:
            return Endpoints(self._instance, bundle.cls, self.threads, str(self._ref))
        has_settings = select_thread_settings(bundle.manifest.library_settings)
        app = bind_routes(self._instance, bundle.cls, self._apply_thread_settings if has_settings else None)
        return ProxyHeadersMiddleware(app)  # type: ignore[return-value]

    def _prepare_update(self, release: Release) -> PreparedUpdate:
        with self._load_lock:
            if reason := self._instance_state.find_version_dependency(self._bundle):
                raise NeedsNewInstance(reason)
            manifest = self._context.cache.read_document(release.bundle, Manifest)
            bundle = LoadedBundle(manifest, self._context.cache.read_blob, self._bundle)
            with bundle.install_temporarily():
                application = self._create_application(bundle)
            return PreparedUpdate(bundle, application, self._instance_state.hash_large_values(bundle))

    async def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + SWITCH_DRAIN_TIMEOUT_S
        while self._active_request_count or self.threads.unfinished_count:
            if time.monotonic() > deadline:
                raise NeedsNewInstance(
                    f"a call on the previous code was still running after {SWITCH_DRAIN_TIMEOUT_S:g} s"
                )
            await asyncio.sleep(0.001)

    async def _check_instance(self, next_bundle: LoadedBundle) -> None:
        if not self._has_unchecked_requests:
            return
        state, bundle = self._instance_state, self._bundle
        try:
            async with asyncio.timeout(INSPECTION_TIMEOUT_S):
                reason = state.find_background_work() or state.find_version_dependency(bundle)
                reason = reason or await self.threads.submit(lambda: state.find_mutation(bundle, next_bundle))
        except TimeoutError:
            reason = f"inspecting the instance took more than {INSPECTION_TIMEOUT_S:g} s"
        if reason:
            raise NeedsNewInstance(reason)

    def _commit_update(self, update: PreparedUpdate) -> None:
        try:
            object.__setattr__(self._instance, "__class__", update.bundle.cls)
        except TypeError as error:
            raise NeedsNewInstance(f"the new class has another memory layout: {error}") from None
        previous_bundle, self._bundle, self._application = self._bundle, update.bundle, update.application
        self._instance_state.large_value_digests = update.large_value_digests
        self._has_unchecked_requests = False
        update.bundle.install()
        previous_bundle.release_values()
        previous_units = previous_bundle.manifest.units
        if sum(previous_units[key].size for key in previous_units.keys() - update.bundle.reused_keys) >= MIB:
            # Classes and validators are reference cycles, and a full collection may otherwise be hours away.
            asyncio.get_running_loop().call_soon(gc.collect)

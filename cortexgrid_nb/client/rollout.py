"""One deploy, from the class to a ready replica, as steps that a listener can show."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cortexgrid_nb.bundle.build import Bundle, build_bundle
from cortexgrid_nb.bundle.interface import check_python, check_weights
from cortexgrid_nb.bundle.manifest import Manifest
from cortexgrid_nb.client.deployment import Deadline, Deployment
from cortexgrid_nb.client.releases import load_release
from cortexgrid_nb.client.serving_options import ServingOptions
from cortexgrid_nb.client.vram_estimate import estimate_vram_gb, estimate_weight_bytes
from cortexgrid_nb.errors import Conflict, CortexGridError, DoesNotFit, InvalidRequest, WaitTimeout
from cortexgrid_nb.placement.fit import count_gpus, explain_refusal
from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.placement.preview import PlacementPreview, preview_placement
from cortexgrid_nb.placement.snapshot import CallNode
from cortexgrid_nb.protocol.schemas import GridView, ModelView
from cortexgrid_nb.records import ModelRef, ModelRequirements, ServingPhase, format_size, get_current_user
from cortexgrid_nb.registry.runs import get_active_run_id
from cortexgrid_nb.registry.sources import Location, Source, download_source
from cortexgrid_nb.registry.versions import Origin
from cortexgrid_nb.runtime.environment import hash_variables, select_user_variables
from cortexgrid_nb.store.documents import Release, Update, check_owner

CANCEL_TIMEOUT_S = 10

_environments: dict[str, dict[str, str]] = {}
"""Those that this process has deployed, by digest. The grid reports only the digest."""


@dataclass
class Step:
    name: str
    detail: str = ""
    fraction: float | None = None
    started_at: float = field(default_factory=time.monotonic)
    seconds: float | None = None
    failed: bool = False
    is_warning: bool = False


def _build_bundle(cls: type | Bundle | None, source: Source | None, pip: Sequence[str]) -> Bundle:
    if isinstance(cls, Bundle):
        return cls.override_requirements(pip)
    if cls is None:
        from cortexgrid_nb.client.pyfunc_bundle import build_pyfunc_bundle

        assert source is not None
        return build_pyfunc_bundle(source.path, str(source.uri), pip)
    check_weights(cls, source is not None)
    return build_bundle(cls, pip)


class Rollout:
    """`listener` is called after each change, from whichever thread made it."""

    def __init__(self, deployment: Deployment, options: ServingOptions, dry_run: bool = False) -> None:
        self.deployment, self.options, self.dry_run = deployment, options, dry_run
        self.listener: Callable[[Rollout], None] = lambda _: None
        self.steps: list[Step] = []
        self.manifest: Manifest | None = None
        self.preview: PlacementPreview | None = None
        self.view: ModelView | None = None
        self.viewed_at = 0.0
        """The grid's time of `view`."""
        self.release: Release | None = None
        """Set once the grid has accepted it."""
        self.estimated_vram_gb = 0.0
        """If set, `auto_vram` reserves this in place of an estimate from the sizes of the weights."""
        self.error = ""
        self.is_finished = self.was_cancelled = self.has_timed_out = self._is_too_late = False
        self.cancelled = threading.Event()
        self._environment: dict[str, str] | None = None
        self._deadline = Deadline(options.timeout)

    def deploy_class(
        self,
        cls: type | Bundle | None,
        location: Location | None,
        requirements: ModelRequirements,
        config: dict[str, str],
        pip: Sequence[str],
    ) -> None:
        """`location` is that of the weights. Without `cls`, they are an MLflow model, which is served as it is."""
        registry, ref = self.deployment.grid.registry, self.deployment.ref
        with self._record_outcome(), contextlib.ExitStack() as stack:
            source = stack.enter_context(self._open_source(location)) if location else None
            path, uri = (source.path, source.uri) if source else (None, None)
            with self._run_step("Bundle") as step:
                bundle = _build_bundle(cls, source, pip)
                self.manifest = manifest = bundle.manifest
                step.detail = f"{manifest.class_name}, {format_size(sum(map(len, bundle.blobs.values())))}"
                requirements = self._resolve_requirements(requirements, manifest, path)
                view = self._check_grid(manifest, requirements)
                weights = None
                if path:
                    summary, step.detail = step.detail, "reading the weights"
                    weights = registry.scan_weights(
                        path, lambda _: self._check_progress("the weights were being read"), uri
                    )
                    step.detail = f"{summary}, and {format_size(weights.tree.size)} of weights"
            self.steps += [Step("Warning", text, seconds=0, is_warning=True) for text in bundle.warnings]
            release = self._create_release(manifest, weights.tree.digest if weights else None, config, requirements)
            release = self._add_environment(release)
            self._plan_update(view, release, manifest)
            if self.dry_run:
                return
            with self._run_step("Store") as step:
                sent_bytes = 0

                def report_transfer(transferred_bytes: int, total_bytes: int) -> None:
                    nonlocal sent_bytes
                    sent_bytes, step.fraction = total_bytes, transferred_bytes / max(total_bytes, 1)
                    step.detail = f"{format_size(transferred_bytes)} of {format_size(total_bytes)}"
                    self._check_progress("the upload was still in progress")

                origin = Origin(run_id=get_active_run_id() or (source.run_id if source else None), source=uri)
                saved, contents = registry.ensure_version(
                    ref, bundle, weights, requirements, config, report_transfer, origin
                )
                step.detail = f"version {saved.version}, " + (
                    f"{format_size(sent_bytes)} new" if sent_bytes else "already stored"
                )
            self._serve_release(replace(release, version=saved.version, bundle=contents.bundle))

    def deploy_saved_model(
        self, source: ModelRef, version: int | None, settings: tuple[ModelRequirements, dict[str, str]] | None = None
    ) -> None:
        """`settings` replace the version's requirements and config."""
        grid, options = self.deployment.grid, self.options
        with self._record_outcome():
            grid.registry.sync_deletions()
            release, self.manifest = load_release(grid.registry, self.deployment.ref, source, version)
            if settings:
                release = replace(release, requirements=settings[0], config=settings[1])
            view = self._check_grid(self.manifest, release.requirements)
            if self.view and self.view.newest and self.view.phase is not ServingPhase.DELETING:
                served_source = self.view.newest.source or self.view.ref
                if served_source != source and not options.force:
                    raise Conflict(
                        f"{self.view.ref} serves version {self.view.newest.version} of {served_source}; to serve "
                        f"{source}, choose another name, undeploy {self.view.ref} first, or pass force=True"
                    )
            release = release.copy_serving_options(options)
            if self.view and (served := self.view.release) and served.requirements == release.requirements:
                release = replace(release, auto_vram=served.auto_vram)
            release = self._add_environment(release)
            self._plan_update(view, release, self.manifest)
            self._serve_release(release)

    @contextlib.contextmanager
    def _open_source(self, location: Location) -> Iterator[Source]:
        if isinstance(location, Path):
            yield Source(location)
            return
        with contextlib.ExitStack() as stack:
            with self._run_step("Fetch") as step:
                step.detail = str(location)

                def report_download(done_bytes: int, total_bytes: int) -> None:
                    step.fraction = done_bytes / max(total_bytes, 1)
                    step.detail = f"{location}: {format_size(done_bytes)} of {format_size(total_bytes)}"
                    self._check_progress()

                download_directory = self.deployment.grid.registry.cache.root / "downloads"
                source = stack.enter_context(download_source(location, download_directory, report_download))
                step.detail = str(source.uri or location)
            yield source

    def _resolve_requirements(
        self, stated: ModelRequirements, manifest: Manifest, path: Path | None
    ) -> ModelRequirements:
        """A bundle that holds CUDA tensors needs a GPU, whether or not the user has said so."""
        if manifest.cuda_bytes and not count_gpus(stated):
            self.options = replace(self.options, auto_vram=True)
        if self.options.auto_vram and self.estimated_vram_gb:
            return replace(stated, vram_gb=self.estimated_vram_gb)
        if self.options.auto_vram:
            paths = [] if path is None else path.rglob("*") if path.is_dir() else [path]
            file_sizes = {file.as_posix(): file.stat().st_size for file in paths if file.is_file()}
            return replace(stated, vram_gb=estimate_vram_gb(estimate_weight_bytes(file_sizes) + manifest.tensor_bytes))
        if 0 < stated.vram_gb * 2**30 < manifest.cuda_bytes:
            raise InvalidRequest(
                f"{manifest.class_name} holds {format_size(manifest.cuda_bytes)} of CUDA tensors, more than vram_gb="
                f"{stated.vram_gb:g}; use --vram-gb {estimate_vram_gb(manifest.cuda_bytes):g}, or --vram-gb auto"
            )
        return stated

    def _create_release(
        self, manifest: Manifest, weights: str | None, config: dict[str, str], requirements: ModelRequirements
    ) -> Release:
        """It gets its version and bundle once it is stored."""
        return Release(
            id=uuid.uuid4().hex,
            version=0,
            bundle="",
            content=manifest.content_digest,
            setup=manifest.setup_digest,
            weights=weights,
            config=config,
            requirements=requirements,
            public=False,
            auto_vram=self.options.auto_vram,
            mlflow_uri=self.deployment.grid.mlflow_uri,
            callees=manifest.callees,
            openai_paths=manifest.openai_paths,
            app_cors=manifest.app_cors,
        ).copy_serving_options(self.options)

    def _check_grid(self, manifest: Manifest, requirements: ModelRequirements) -> GridView:
        """Refuse what the grid would, before anything large is read or stored."""
        ref = self.deployment.ref
        view = self.deployment.grid.controller.get_view([ref])
        check_python(manifest, view.python)
        if reason := explain_refusal(view.snapshot.nodes, requirements):
            raise DoesNotFit(f"{ref} {reason}")
        self.view, self.viewed_at = view.models.get(str(ref)), view.now
        if self.view and self.view.phase is not ServingPhase.DELETING:
            check_owner(ref, self.view.owner, get_current_user(), self.options.force)
        if manifest.callees or str(ref) in view.snapshot.call_graph:
            graph = self.deployment.grid.controller.check_call_chains(ref, CallNode(requirements, manifest.callees))
            return replace(view, snapshot=replace(view.snapshot, call_graph=graph))
        return view

    def _add_environment(self, release: Release) -> Release:
        if not self.deployment.grid.is_local:
            return release
        importlib.import_module("mlflow")  # a variable that this sets must not make the next deploy differ
        self._environment = select_user_variables(os.environ)
        _environments[digest := hash_variables(self._environment)] = self._environment
        return replace(release, environment=digest)

    def _plan_update(self, view: GridView, release: Release, manifest: Manifest) -> None:
        served = self.view
        if served and served.release and served.phase is not ServingPhase.FAILED:
            is_loaded = bool(served.replicas) or served.suspended_mib is not None
            with self._run_step("Update") as step:
                update = replace(release, version=served.release.version).classify_update(served.release)
                step.detail = self._explain_update(update, release, manifest, served.release, is_loaded)
            if update is Update.NONE or (update is Update.IN_PLACE and is_loaded):
                return
        with self._run_step("Place") as step:
            name, count = str(self.deployment.ref), self.options.num_replicas or (served.num_replicas if served else 1)
            self.preview = preview_placement(view.snapshot, view.now, release.requirements, count, name)
            step.detail = self.preview.summary

    def _explain_update(self, update: Update, new: Release, manifest: Manifest, old: Release, is_loaded: bool) -> str:
        if update is Update.NONE:
            return update.value
        previous = self.deployment.grid.registry.get_manifest(old.bundle)
        if update is Update.IN_PLACE:
            changed = list_names(manifest.list_changes(previous, setup_only=False)) or "its serving options"
            if is_loaded:
                return f"{update}: only {changed} changed, so loaded state is kept"
            return f"{changed} changed; it is unloaded, so it starts anew"
        causes, explanation = [name for name in new.list_instance_changes(old) if name != "setup"], ""
        if "environment" in causes and (before := _environments.get(old.environment or "")):
            names = {name for name, _ in before.items() ^ (self._environment or {}).items()}
            causes[causes.index("environment")] = f"the environment ({list_names(sorted(names))})"
        if new.setup != old.setup:
            restart_reason = manifest.restart_reason or previous.restart_reason
            causes.insert(0, list_names(manifest.list_changes(previous, setup_only=not restart_reason)) or "the class")
            if restart_reason or len(causes) == 1:
                explanation = f" ({restart_reason or 'part of its setup'})"
        return f"{update}: {', '.join(causes)} changed{explanation}"

    def _serve_release(self, release: Release) -> None:
        deployment, options = self.deployment, self.options
        grid = deployment.grid
        with self._run_step("Serve") as step:

            def show_view(view: ModelView, now: float) -> None:
                self.view, self.viewed_at, step.detail = view, now, view.message.splitlines()[-1]
                if view.restart_reason:
                    self._correct_update_step(f"{Update.NEW_INSTANCE}: {view.restart_reason}")
                self._check_progress()

            self._check_progress("the version was stored but not yet deployed")
            try:
                release_id = grid.controller.deploy_release(
                    deployment.ref,
                    get_current_user(),
                    release,
                    options.num_replicas,
                    options.pin,
                    options.force,
                    self._environment,
                )
                self.release, step.detail = replace(release, id=release_id), "submitted to the grid"
                if options.wait:
                    deployment.wait_for_release(release_id, self._deadline, show_view)
                    step.detail = deployment.url
                else:
                    view = grid.controller.get_view([deployment.ref])
                    self.view, self.viewed_at = view.models.get(str(deployment.ref)), view.now
            except KeyboardInterrupt:
                self._cancel_release(release)
                if self._is_too_late:
                    step.detail = deployment.url
                raise

    def _correct_update_step(self, detail: str) -> None:
        """Only the replica can tell whether its live state allows an in-place update."""
        if not any(step.detail == detail for step in self.steps):
            self.steps.insert(len(self.steps) - 1, Step("Restart", detail, seconds=0))

    def _cancel_release(self, release: Release) -> None:
        def is_restored(view: ModelView | None) -> bool:
            self.view = view
            return view is None or view.settled or view.phase is not ServingPhase.RUNNING

        try:
            self.deployment.grid.controller.cancel_release(self.deployment.ref, release.id)
            self.deployment.wait_until(is_restored, Deadline(CANCEL_TIMEOUT_S))
        except CortexGridError as error:
            self.error = f"Stopped waiting, but the deploy may not be cancelled: {error}"
        if self.view and self.view.release and self.view.release.id == release.id:
            self._is_too_late = True
            self.error = "Too late to cancel: this version already serves. `rollback()` returns to the previous one."

    def _check_progress(self, activity: str = "") -> None:
        self.listener(self)
        if self.cancelled.is_set():
            raise KeyboardInterrupt
        if activity:
            self._deadline.raise_if_expired(activity)

    @contextlib.contextmanager
    def _run_step(self, name: str) -> Iterator[Step]:
        self.steps.append(step := Step(name))
        self._check_progress()
        try:
            yield step
        except (DoesNotFit, Conflict):
            if name == "Bundle":  # the grid is asked as soon as the requirements are known
                self.steps.append(Step("Place", seconds=0, failed=True))
            else:
                step.failed = True
            raise
        except WaitTimeout:
            self.has_timed_out = True
            step.failed, step.detail = name != "Serve", "stopped waiting; the grid continues with it"
            raise
        except BaseException:
            step.failed = not self._is_too_late
            raise
        finally:
            step.seconds, step.fraction = time.monotonic() - step.started_at, None

    @contextlib.contextmanager
    def _record_outcome(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            # IPython prints this in place of the frames of the HTTP libraries.
            vars(interrupt)["_render_traceback_"] = lambda: [f"KeyboardInterrupt: {self.error}"]
            self.was_cancelled = True
            self.error = self.error or "Cancelled. Whatever was deployed before is as it was."
            interrupt.args = (self.error,)
            raise
        except Exception as error:
            self.error = str(error)
            raise
        finally:
            self.is_finished = True
            self.listener(self)

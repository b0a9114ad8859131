"""A connected grid: the registry's calls, and those that serve."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Literal

from cortexgrid_nb.calling.jobs import Job
from cortexgrid_nb.client.controller_client import ControllerClient
from cortexgrid_nb.client.deployment import DEFAULT_TIMEOUT_S, Deadline, Deployment, validate_replica_count
from cortexgrid_nb.client.history import History, Since
from cortexgrid_nb.client.keys import create_named_key
from cortexgrid_nb.client.maintenance import drain_node
from cortexgrid_nb.client.reservation import Reservation, reserve_gpus
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.server_selection import select_server
from cortexgrid_nb.client.serving_options import ServingOptions
from cortexgrid_nb.errors import InvalidRequest, NotFound
from cortexgrid_nb.placement.plan import list_names
from cortexgrid_nb.placement.preview import PlacementPreview, preview_placement
from cortexgrid_nb.placement.snapshot import Policy
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.origins import normalize_origins
from cortexgrid_nb.protocol.schemas import METRICS_ROUTE, NodeDisk
from cortexgrid_nb.records import (
    DiskUsage,
    Duration,
    EventRecord,
    ModelRef,
    ModelRequirements,
    Records,
    ReplicaPlacement,
    ServingStatus,
    UsageRecord,
    parse_duration,
)
from cortexgrid_nb.registry.models import Config, PathLike, Registry, validate_config, validate_requirements
from cortexgrid_nb.registry.usage import measure_store_usage
from cortexgrid_nb.runtime.node.disk import inspect_disk
from cortexgrid_nb.store.keys import NamedKey
from cortexgrid_nb.store.store import Store

JOB_ID_LENGTH = 32


def _delegate_to_registry[**P, R](method: Callable[Concatenate[Registry, P], R]) -> Callable[Concatenate["Grid", P], R]:
    @wraps(method, assigned=("__name__", "__doc__"))
    def call(self: "Grid", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return method(self.registry, *args, **kwargs)

    return call


class Grid:
    """Get one from `cg.connect()`."""

    save_model = _delegate_to_registry(Registry.save_model)
    import_model = _delegate_to_registry(Registry.import_model)
    load_model = _delegate_to_registry(Registry.load_model)
    model_registry_status = _delegate_to_registry(Registry.model_registry_status)
    model_versions = _delegate_to_registry(Registry.model_versions)
    list_models = _delegate_to_registry(Registry.list_models)
    model_config = _delegate_to_registry(Registry.model_config)
    set_model_config = _delegate_to_registry(Registry.set_model_config)
    set_model_requirements = _delegate_to_registry(Registry.set_model_requirements)
    delete_model = _delegate_to_registry(Registry.delete_model)
    delete_models_for_run = _delegate_to_registry(Registry.delete_models_for_run)
    set_secret = _delegate_to_registry(Registry.set_secret)
    get_secret = _delegate_to_registry(Registry.get_secret)
    diff_versions = _delegate_to_registry(Registry.diff_versions)
    get_run_metrics = _delegate_to_registry(Registry.get_run_metrics)

    def __init__(
        self,
        serve_url: str,
        mlflow_uri: str,
        store: Store,
        cache: Path,
        *,
        ray_url: str = "",
        is_up: Callable[[], bool] = lambda: True,
        find_serve_url: Callable[[], str | None] = lambda: None,
    ) -> None:
        """A local grid has no dashboard, so no `ray_url`. It has `is_up`, since its processes can be seen from here."""
        self.store = store
        self.serve_url, self.mlflow_uri, self.ray_url = serve_url, mlflow_uri, ray_url
        self._find_serve_url = find_serve_url
        self.is_local, self.may_be_up = not ray_url, is_up
        hint = "start it with cg.connect()" if self.is_local else "connect again, or run `cortexgrid-nb doctor`"
        self.controller = ControllerClient(serve_url, store, hint, is_local=self.is_local)
        self.registry = Registry(mlflow_uri, store, cache, serve_url, self.controller.forget_versions)
        self.history = History(store, self.controller)

    @property
    def router_url(self) -> str:
        """Where the models are. On an existing Ray that is the router's own port, if this machine reaches it."""
        return self.controller.url

    @property
    def openai_url(self) -> str:
        return f"{self.router_url}{openai.GRID_ROUTE}/v1"

    @property
    def metrics_url(self) -> str:
        return self.router_url + METRICS_ROUTE

    def deploy(
        self,
        cls: Any,
        name: str,
        *,
        weights: PathLike | None = None,
        task: str | None = None,
        command: str | Sequence[str] | None = None,
        health_path: str | None = None,
        vram_gb: float | Literal["auto"] | None = None,
        num_gpus: float = 0,
        ram_gb: float = 0,
        num_cpus: float = 0,
        num_replicas: int = 1,
        config: Config | None = None,
        pip: Sequence[str] = (),
        pin: bool | None = None,
        public: bool = False,
        force: bool = False,
        dry_run: bool = False,
        wait: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        request_timeout: float | None = None,
        idle_timeout: Duration | None = None,
        min_replicas: int | None = None,
        cors: Sequence[str] = (),
        watch: Callable[[Rollout], None] | None = None,
    ) -> Deployment:
        """Bundle, store, register and serve a class. This is what `%%cortexgrid_serve` calls.

        In place of a class, `cls` may be a Hugging Face model, as `hf://ORG/NAME`, a directory or an object, or the
        `models:/` or `runs:/` URI of an MLflow model. `weights` is a path or such a URI.
        With `command`, that program is served, and `cls` is its weights or None.
        `vram_gb` defaults to "auto" for a Hugging Face model on a grid with a GPU, and otherwise to 0.
        `watch` is given the `Rollout` before it starts, in place of the default display.
        """
        deployment = Deployment(self, ModelRef.parse(name))
        requirements = ModelRequirements(num_gpus, ram_gb, 0 if vram_gb == "auto" else vram_gb or 0, num_cpus)
        options = ServingOptions(
            num_replicas=validate_replica_count(num_replicas),
            public=public,
            pin=pin,
            force=force,
            wait=wait,
            timeout=timeout,
            request_timeout=request_timeout,
            idle_timeout=idle_timeout,
            min_replicas=min_replicas,
            auto_vram=vram_gb == "auto",
            cors=normalize_origins(cors),
        )
        with select_server(cls, weights, task, validate_config(config), pip, command, health_path) as server:
            rollout = Rollout(deployment, options, dry_run)
            if server.memory:
                nodes = self.controller.get_view(only=()).snapshot.nodes
                is_auto = vram_gb == "auto" or (vram_gb is None and not num_gpus)
                rollout.estimated_vram_gb = server.memory.choose_vram_gb(nodes, requirements, is_auto=is_auto)
                rollout.options = replace(options, auto_vram=bool(rollout.estimated_vram_gb))
            (watch or get_presenter().watch_rollout)(rollout)
            rollout.deploy_class(server.cls, server.location, requirements, server.config, server.pip)
        return deployment

    def deploy_model(
        self,
        family: str,
        suffix: str,
        run_name: str,
        num_replicas: int = 1,
        wait: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        *,
        version: int | None = None,
        name: str | None = None,
        public: bool = False,
        force: bool = False,
        request_timeout: float | None = None,
        idle_timeout: Duration | None = None,
        min_replicas: int | None = None,
        cors: Sequence[str] = (),
        watch: Callable[[Rollout], None] | None = None,
    ) -> Deployment:
        """Serve `version`, by default the newest ready one. With `name`, serve it there, beside the current one.

        An unchanged model is left alone, and a failed one tried again.
        Raises Conflict if the name serves another model's version, unless `force` is true.
        """
        source = ModelRef(family, suffix, run_name)
        deployment = Deployment(self, source if name is None else ModelRef.parse(name))
        options = ServingOptions(
            num_replicas=validate_replica_count(num_replicas),
            public=public,
            force=force,
            wait=wait,
            timeout=timeout,
            request_timeout=request_timeout,
            idle_timeout=idle_timeout,
            min_replicas=min_replicas,
            cors=normalize_origins(cors),
        )
        rollout = Rollout(deployment, options)
        if watch or wait:
            (watch or get_presenter().watch_rollout)(rollout)
        rollout.deploy_saved_model(source, version)
        return deployment

    def deployment(self, name: str) -> Deployment:
        """The handle on a model that any kernel has deployed."""
        deployment = Deployment(self, ModelRef.parse(name))
        if deployment.get_view() is None:
            deployed = self.controller.list_phases()
            near = [other for other in deployed if other.startswith(f"{deployment.family}/")] or list(deployed)
            raise NotFound(
                f"{deployment.ref} is not deployed; " + (f"there is {list_names(near)}" if near else "nothing is")
            )
        return deployment

    def preview(self, requirements: ModelRequirements | None = None, num_replicas: int = 1) -> PlacementPreview:
        """Where a new model would go right now, and what it would preempt."""
        requirements, count = validate_requirements(requirements), validate_replica_count(num_replicas)
        view = self.controller.get_view(only=())
        return preview_placement(view.snapshot, view.now, requirements, count, "")

    def deploy_panel(self) -> None:
        """Show a form that previews and deploys a notebook class or a saved model."""
        get_presenter().show_deploy_panel(self)

    def wait_for_model_serving(
        self, family: str, suffix: str, run_name: str, timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> ServingStatus:
        """Return once the model is ready. Raises ModelDeployFailed or TimeoutError."""
        deployment = self._create_handle(family, suffix, run_name)
        deployment.wait(timeout)
        return deployment.status()

    def undeploy_model(self, family: str, suffix: str, run_name: str) -> None:
        """Stop serving a model. Its versions stay in the registry."""
        self._create_handle(family, suffix, run_name).undeploy()

    def list_deployed_models(self) -> Records[ServingStatus]:
        """The status of every deployed model."""
        views = sorted(self.controller.get_view().models.values(), key=lambda view: view.ref)
        return Records(Deployment(self, view.ref).create_status(view) for view in views)

    def model_serving_status(self, family: str, suffix: str, run_name: str) -> ServingStatus:
        """The model's phase, with the reason for it."""
        return self._create_handle(family, suffix, run_name).status()

    def model_replica_placements(self, family: str, suffix: str, run_name: str) -> Records[ReplicaPlacement]:
        """The node and GPUs of each of the model's replicas."""
        return self._create_handle(family, suffix, run_name).placements()

    def vram_tiers(self) -> list[int]:
        """The GPU sizes in MiB, smallest first."""
        return sorted(
            {node.gpu_memory_mib for node in self.controller.get_view(only=()).snapshot.nodes if node.gpu_count}
        )

    def configure(
        self,
        *,
        idle_after_s: float | None = None,
        turn_after_s: float | None = None,
        drain_timeout_s: float | None = None,
        suspend_ram_gb: float | None = None,
        idle_timeout_s: Duration | None = None,
    ) -> None:
        """Change the scheduler's settings, for everyone on the grid. None keeps a setting as it is."""
        arguments = {"idle_after_s": idle_after_s, "turn_after_s": turn_after_s}
        arguments |= {"drain_timeout_s": drain_timeout_s, "suspend_ram_gb": suspend_ram_gb}
        if idle_timeout_s is not None:
            arguments["idle_timeout_s"] = 0 if idle_timeout_s == 0 else parse_duration("idle_timeout_s", idle_timeout_s)
        changes = {name: value for name, value in arguments.items() if value is not None}
        for name, value in changes.items():
            if not (isinstance(value, int | float) and 0 <= value < 1e9):
                raise InvalidRequest(f"{name} must be a number, 0 or more, not {value!r}")
        self.controller.update_policy(dict(changes))

    def get_settings(self) -> Policy:
        """The scheduler's settings, and the drained nodes."""
        return self.controller.get_view(only=()).snapshot.policy

    def reserve(
        self,
        *,
        vram_gb: float = 0,
        num_gpus: float = 0,
        duration: Duration = "4h",
        node: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> Reservation:
        """Pause models until this much of this machine's GPUs, or of `node`'s, is free, and keep them off it."""
        return reserve_gpus(self.controller, vram_gb, num_gpus, duration, node, Deadline(timeout))

    def drain_node(self, name: str, *, force: bool = False, timeout: float | None = DEFAULT_TIMEOUT_S) -> None:
        """Move the models off a node or a machine, and place nothing there. `force` ends its running jobs."""
        drain_node(self.controller, name, Deadline(timeout), force=force)

    def undrain_node(self, name: str) -> None:
        """Let models be placed on it again."""
        self.controller.undrain_node(name)

    def get_job(self, id: str) -> Job:
        """The job whose id is, or uniquely starts with, `id`, whichever kernel or key has submitted it."""
        if 0 < len(id := str(id).strip()) < JOB_ID_LENGTH:
            matches = [status.id for status in self.controller.list_jobs(None) if status.id.startswith(id)]
            id = matches[0] if len(matches) == 1 else id
        (job := self.controller.get_job(id)).status()
        return job

    def get_usage(self, since: Since = None) -> Records[UsageRecord]:
        """GPU memory over time, requests and tokens, by model and owner."""
        return self.history.get_usage(since)

    def create_key(
        self,
        name: str,
        models: str | Iterable[str] | None = None,
        *,
        expires_in: Duration | None = None,
        max_concurrency: int | None = None,
    ) -> str:
        """Return a new key for your own models, or for these names or patterns, such as `chat/*`."""
        key, record = create_named_key(name, models, expires_in, max_concurrency)
        self.controller.create_key(record)
        return key

    def list_keys(self) -> Records[NamedKey]:
        """The named keys, without the keys themselves."""
        return Records(self.controller.list_keys())

    def revoke_key(self, name: str) -> None:
        """On return, no replica accepts the key."""
        self.controller.revoke_key(name)

    def list_events(self, since: Since = None) -> Records[EventRecord]:
        """What has happened to models and keys, oldest first."""
        return self.history.list_events(since)

    def gc(self, keep_last: int | None = None) -> tuple[int, int]:
        """Free what no version and no deployment uses, in the store and on the nodes. Returns files and bytes.

        With `keep_last`, first delete all but each model's newest `keep_last` versions and those being served.
        """
        file_count, size_bytes = self.registry.gc(keep_last)
        disks = self._inspect_disks(trim=True).values()
        return file_count + sum(d.freed_file_count for d in disks), size_bytes + sum(d.freed_bytes for d in disks)

    def get_disk_usage(self) -> Records[DiskUsage]:
        """What uses the space in the store and on the nodes."""
        usages = Records(measure_store_usage(self.store))
        for location, disk in self._inspect_disks(trim=False).items():
            usages += [DiskUsage(location, name, size) for name, size in disk.used_bytes.items() if size]
        return usages

    def follow_restart(self) -> None:
        """Use the local grid's present address, if it has started again on another port."""
        if serve_url := self._find_serve_url():
            self.serve_url = self.controller.url = serve_url

    def _inspect_disks(self, *, trim: bool) -> dict[str, NodeDisk]:
        if self.is_local:
            return {"this machine": inspect_disk(str(self.registry.cache.root), self.store, trim)}
        return self.controller.inspect_disks(trim)

    def _create_handle(self, family: str, suffix: str, run_name: str) -> Deployment:
        return Deployment(self, ModelRef(family, suffix, run_name))

    def __repr__(self) -> str:
        return f"<{'local ' * self.is_local}Grid at {self.serve_url}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Grid belongs to this kernel; call cg.load_model, cg.model_config or cg.get_secret")

    def _ipython_display_(self) -> None:
        get_presenter().show_object(self)

"""From a notebook class to a served model. See the README for the one cell that it takes."""

import importlib
from typing import TYPE_CHECKING, Any

from cortexgrid_nb import serve
from cortexgrid_nb.errors import (
    BundleError,
    Conflict,
    CortexGridError,
    DoesNotFit,
    InvalidRequest,
    ModelDeployFailed,
    ModelError,
    NotFound,
    ServiceError,
    StoreError,
    WaitTimeout,
)
from cortexgrid_nb.records import (
    IMPORTED,
    JobPhase,
    JobStatus,
    ModelRequirements,
    RegistryPhase,
    ReplicaPlacement,
    SavedModel,
    ServingPhase,
    ServingStatus,
)
from cortexgrid_nb.replica_context import report_progress

if TYPE_CHECKING:
    from cortexgrid_nb.api import (
        AsyncClient,
        Client,
        Deployment,
        Grid,
        Job,
        PlacementPreview,
        Reservation,
        connect,
        delete_model,
        delete_models_for_run,
        deploy_model,
        get_secret,
        import_model,
        list_deployed_models,
        list_models,
        load_model,
        model_config,
        model_registry_status,
        model_replica_placements,
        model_serving_status,
        save_model,
        set_model_config,
        set_model_requirements,
        set_secret,
        undeploy_model,
        vram_tiers,
        wait_for_model_serving,
    )
    from cortexgrid_nb.engine.chat_engine import ChatEngine

__all__ = [
    "IMPORTED",
    "AsyncClient",
    "BundleError",
    "ChatEngine",
    "Client",
    "Conflict",
    "CortexGridError",
    "Deployment",
    "DoesNotFit",
    "Grid",
    "InvalidRequest",
    "Job",
    "JobPhase",
    "JobStatus",
    "ModelDeployFailed",
    "ModelError",
    "ModelRequirements",
    "NotFound",
    "PlacementPreview",
    "RegistryPhase",
    "ReplicaPlacement",
    "Reservation",
    "SavedModel",
    "ServiceError",
    "ServingPhase",
    "ServingStatus",
    "StoreError",
    "WaitTimeout",
    "connect",
    "delete_model",
    "delete_models_for_run",
    "deploy_model",
    "get_secret",
    "import_model",
    "list_deployed_models",
    "list_models",
    "load_model",
    "model_config",
    "model_registry_status",
    "model_replica_placements",
    "model_serving_status",
    "report_progress",
    "save_model",
    "serve",
    "set_model_config",
    "set_model_requirements",
    "set_secret",
    "undeploy_model",
    "vram_tiers",
    "wait_for_model_serving",
]


def __getattr__(name: str) -> Any:
    """The API loads on first use, so that importing the package for a decorator costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "engine.chat_engine" if name == "ChatEngine" else "api"
    return getattr(importlib.import_module(f"cortexgrid_nb.{module}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from cortexgrid_nb.notebook.magics import register_magics

    register_magics(shell)

"""`cg.connect`, and `cg.NAME(...)` for the calls of the grid last connected."""

import functools
import inspect
from collections.abc import Callable
from typing import Concatenate

from cortexgrid_nb.calling.clients import AsyncClient as AsyncClient
from cortexgrid_nb.calling.clients import Client as Client
from cortexgrid_nb.calling.jobs import Job as Job
from cortexgrid_nb.client.connection import connect as connect
from cortexgrid_nb.client.connection import get_last_grid
from cortexgrid_nb.client.deployment import Deployment as Deployment
from cortexgrid_nb.client.grid import Grid as Grid
from cortexgrid_nb.client.reservation import Reservation as Reservation
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook.presenter import NotebookPresenter
from cortexgrid_nb.placement.preview import PlacementPreview as PlacementPreview
from cortexgrid_nb.presentation import set_presenter
from cortexgrid_nb.replica_context import ReplicaContext, get_replica_context

set_presenter(NotebookPresenter())


def _on_last_grid[**P, R](method: Callable[Concatenate[Grid, P], R]) -> Callable[P, R]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        context = get_replica_context()
        if context and not hasattr(ReplicaContext, method.__name__):
            raise InvalidRequest(
                f"cg.{method.__name__} is not available in a replica; load_model, model_config and get_secret are"
            )
        result: R = getattr(context or get_last_grid(), method.__name__)(*args, **kwargs)
        return result

    call.__qualname__ = method.__name__
    signature = inspect.signature(method)
    vars(call)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return call


delete_model = _on_last_grid(Grid.delete_model)
delete_models_for_run = _on_last_grid(Grid.delete_models_for_run)
deploy_model = _on_last_grid(Grid.deploy_model)
get_secret = _on_last_grid(Grid.get_secret)
import_model = _on_last_grid(Grid.import_model)
list_deployed_models = _on_last_grid(Grid.list_deployed_models)
list_models = _on_last_grid(Grid.list_models)
load_model = _on_last_grid(Grid.load_model)
model_config = _on_last_grid(Grid.model_config)
model_registry_status = _on_last_grid(Grid.model_registry_status)
model_replica_placements = _on_last_grid(Grid.model_replica_placements)
model_serving_status = _on_last_grid(Grid.model_serving_status)
save_model = _on_last_grid(Grid.save_model)
set_model_config = _on_last_grid(Grid.set_model_config)
set_model_requirements = _on_last_grid(Grid.set_model_requirements)
set_secret = _on_last_grid(Grid.set_secret)
undeploy_model = _on_last_grid(Grid.undeploy_model)
vram_tiers = _on_last_grid(Grid.vram_tiers)
wait_for_model_serving = _on_last_grid(Grid.wait_for_model_serving)

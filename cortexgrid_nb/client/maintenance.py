"""Empties a node of its models."""

from cortexgrid_nb.client.controller_client import ControllerClient
from cortexgrid_nb.client.deployment import Deadline
from cortexgrid_nb.placement.plan import list_names


def drain_node(
    controller: ControllerClient, name: str, deadline: Deadline, *, force: bool, until_exit: bool = False
) -> None:
    """Return once no replica on the node holds resources, or serves a request."""
    node_ids, revision = controller.drain_node(name, force, until_exit), ""
    while True:
        view = controller.get_view(None, revision, min(deadline.remaining_s, 1))
        names = [name for name, model in view.models.items() if any(r.node_id in node_ids for r in model.replicas)]
        if not names:
            return
        deadline.raise_if_expired(f"{name} still runs {list_names(names)}. The grid continues to drain it")
        revision = view.revision

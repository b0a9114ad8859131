"""Saves and deploys a registry version from a panel, changing nothing but what the user has edited."""

from collections.abc import Callable

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import ServingOptions, merge_deploy_options
from cortexgrid_nb.notebook.widgets.fields import ModelFields
from cortexgrid_nb.records import ModelRef, ModelRequirements


def read_settings(grid: Grid, ref: ModelRef) -> tuple[ModelRequirements, dict[str, str]]:
    """Return the requirements and the config of the newest ready version."""
    saved = grid.registry.get_ready_version(ref)
    return saved.requirements, grid.registry.read_contents(saved).config


def load_fields(grid: Grid, ref: ModelRef, fields: ModelFields) -> None:
    requirements, config = read_settings(grid, ref)
    fields.set_values(vars(requirements), config)


def save_edits(grid: Grid, ref: ModelRef, fields: ModelFields) -> None:
    stored_requirements, stored_config = read_settings(grid, ref)
    requirements, config = fields.apply_edits(stored_requirements, stored_config)
    if requirements != stored_requirements:
        grid.set_model_requirements(ref.family, ref.suffix, ref.run_name, requirements)
    if config != stored_config:
        grid.set_model_config(ref.family, ref.suffix, ref.run_name, config)
    fields.set_values(vars(requirements), config)


def deploy_with_edits(
    grid: Grid, ref: ModelRef, fields: ModelFields, watch: Callable[[Rollout], None], num_replicas: int | None = None
) -> None:
    """The edits are saved only once the deploy has succeeded. A deployed model keeps its serving options."""
    deployment, settings = Deployment(grid, ref), fields.apply_edits(*read_settings(grid, ref))
    options = ServingOptions.from_keywords(merge_deploy_options(deployment.get_view(), {"num_replicas": num_replicas}))
    watch(rollout := Rollout(deployment, options))
    rollout.deploy_saved_model(ref, None, settings)
    save_edits(grid, ref, fields)

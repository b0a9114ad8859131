"""Saves and deploys a registry version from a panel, changing nothing but what the user has edited."""

from collections.abc import Callable

from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import ServingOptions, merge_deploy_options
from cortexgrid_nb.notebook.widgets.fields import Edits
from cortexgrid_nb.records import ModelRef, ModelRequirements


def read_settings(grid: Grid, ref: ModelRef, version: int | None = None) -> tuple[ModelRequirements, dict[str, str]]:
    """Return the requirements and the config of `version`, by default the newest ready one."""
    saved = grid.registry.get_ready_version(ref, version)
    return saved.requirements, grid.registry.read_contents(saved).config


def save_edits(grid: Grid, ref: ModelRef, edits: Edits) -> None:
    stored_requirements, stored_config = read_settings(grid, ref)
    requirements, config = edits.apply(stored_requirements, stored_config)
    if requirements != stored_requirements:
        grid.set_model_requirements(ref.family, ref.suffix, ref.run_name, requirements)
    if config != stored_config:
        grid.set_model_config(ref.family, ref.suffix, ref.run_name, config)


def deploy_with_edits(
    grid: Grid,
    ref: ModelRef,
    edits: Edits,
    watch: Callable[[Rollout], None],
    *,
    version: int | None = None,
    num_replicas: int | None = None,
) -> None:
    """A deployed model keeps its serving options. Without `version`, a deploy that succeeds saves the edits."""
    deployment, settings = Deployment(grid, ref), edits.apply(*read_settings(grid, ref, version))
    options = ServingOptions.from_keywords(merge_deploy_options(deployment.get_view(), {"num_replicas": num_replicas}))
    watch(rollout := Rollout(deployment, options))
    rollout.deploy_saved_model(ref, version, settings)
    if version is None:
        save_edits(grid, ref, edits)

"""A form that previews and deploys a notebook class or a saved model."""

import contextlib
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.bundle.interface import check_class
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import merge_deploy_options
from cortexgrid_nb.errors import CortexGridError, InvalidRequest
from cortexgrid_nb.notebook.options import format_line
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.fields import WIDE, ModelFields
from cortexgrid_nb.notebook.widgets.launcher import Launcher
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible
from cortexgrid_nb.notebook.widgets.saved_model import deploy_with_edits, load_fields
from cortexgrid_nb.placement.preview import preview_placement
from cortexgrid_nb.protocol.schemas import GridView
from cortexgrid_nb.records import ModelRef, ModelRequirements, RegistryPhase, SavedModel, sanitize_name
from cortexgrid_nb.store.documents import SERVING_OPTIONS


def list_servable_classes(scope: dict[str, Any]) -> list[str]:
    """Return names, newest first, so that a class that is redefined later is deployed in its current form."""
    names = []
    for name, value in scope.items():
        if isinstance(value, type) and value.__module__ == "__main__" and not name.startswith("_"):
            with contextlib.suppress(InvalidRequest, ValueError):
                check_class(value)
                names.append(name)
    return names[::-1]


class DeployForm(Launcher):
    def __init__(self, grid: Grid, scope: dict[str, Any], cls: type | None, arguments: dict[str, Any]) -> None:
        """`cls` and `arguments` come from the magic's line."""
        super().__init__(grid)
        self._scope, self._magic_arguments, self._is_updating_fields = scope, arguments, True
        self._magic_class = next(
            (name for name, value in scope.items() if cls and value is cls and name[0] != "_"), None
        )
        class_names = dict.fromkeys(filter(None, [self._magic_class, *list_servable_classes(scope)]))
        sources: list[tuple[str, Any]] = [(f"class {name}", name) for name in class_names]
        sources += [(f"saved {saved.ref}", saved) for saved in grid.list_models() if saved.phase is RegistryPhase.READY]
        self._source = widgets.Dropdown(description="Serve", options=sources, layout=WIDE)
        self._name = widgets.Text(description="Name", layout=WIDE)
        self._weights = widgets.Text(
            description="Weights", placeholder="a path, or a models:/ or hf:// URI", layout=WIDE
        )
        self._replica_count = widgets.BoundedIntText(1, description="Replicas", min=1, max=999)
        self._initial_replica_count = 1
        self._fields = ModelFields(self._on_edit)
        self._fields.numbers.children += (self._replica_count,)
        self._preview, self._code = widgets.HTML(), widgets.HTML()
        title = widgets.HTML(render("parts.title", "Deploy a model"))
        inputs = [self._source, self._name, self._weights, self._fields.box]
        buttons = create_row(self.deploy_button, self.cancel_button)
        self.box = widgets.VBox([title, *inputs, self._preview, self._code, buttons, self.message_box, self.progress])
        self._source.observe(lambda _: self._on_source_change(), "value")
        self._name.observe(lambda _: self._on_name_change(), "value")
        for field in (self._weights, self._replica_count):
            field.observe(lambda _: self._on_edit(), "value")
        self._on_source_change()

    def start_rollout(self, watch: Callable[[Rollout], None]) -> None:
        source, options = self._source.value, self._get_options()
        variable_name = options.pop("bind", None)

        def bind_and_watch(rollout: Rollout) -> None:
            if variable_name:
                self._scope[variable_name] = rollout.deployment
            set_visible(self._preview, False)  # the rollout shows the placement from here on
            watch(rollout)

        if isinstance(source, SavedModel):
            count = None if options["num_replicas"] == self._initial_replica_count else options["num_replicas"]
            deploy_with_edits(self.grid, source.ref, self._fields, bind_and_watch, count)
            self._initial_replica_count = options["num_replicas"]
            set_visible(self._preview, False)
        else:
            self.grid.deploy(self._scope.get(source), **options, watch=bind_and_watch)  # type: ignore[arg-type]

    def render_view(self, view: GridView) -> None:
        super().render_view(view)
        self._render_preview()

    def render_snapshot(self) -> tuple[str, str]:
        if self.deployment_panel:
            html, text = self.deployment_panel.render_snapshot()
            return html + self._code.value, text
        html = render("parts.title", "Deploy a model") + self._preview.value + self._code.value
        return html, "The deploy panel needs a running kernel."

    def _get_source_arguments(self) -> dict[str, Any]:
        return self._magic_arguments if self._source.value == self._magic_class else {}

    def _on_source_change(self) -> None:
        """Every field is set anew, so that nothing carries over from the previous source."""
        source, arguments, self._is_updating_fields = self._source.value, self._get_source_arguments(), True
        is_saved = isinstance(source, SavedModel)
        self._name.disabled = is_saved
        set_visible(self._weights, not is_saved)
        self._weights.value = str(arguments.get("weights", ""))
        if is_saved:
            self._name.value, deployed = str(source.ref), self.view.models.get(str(source.ref))
            self._replica_count.value = self._initial_replica_count = deployed.num_replicas if deployed else 1
            load_fields(self.grid, source.ref, self._fields)
        else:
            self._name.value = arguments.get("name") or sanitize_name(source or "model").lower()
            self._show_initial_options()
        self._is_updating_fields = False
        self._on_edit()

    def _on_name_change(self) -> None:
        """The fields follow the named model for as long as the user has not edited them."""
        if not self._is_updating_fields:
            if not self._fields.is_edited and self._replica_count.value == self._initial_replica_count:
                self._show_initial_options()
            self._on_edit()

    def _show_initial_options(self) -> None:
        options = self._merge_options()
        self._replica_count.value = self._initial_replica_count = options.get("num_replicas", 1)
        self._fields.set_values(options, options.get("config", {}))

    def _merge_options(self) -> dict[str, Any]:
        """Return the options of the model that is deployed under the name, with those of the magic's line."""
        deployed = None
        with contextlib.suppress(InvalidRequest):
            deployed = self.view.models.get(str(ModelRef.parse(self._name.value.strip())))
        return merge_deploy_options(deployed, self._get_source_arguments())

    def _get_options(self) -> dict[str, Any]:
        return (
            self._merge_options()
            | self._fields.parse_numbers()
            | {
                "config": self._fields.parse_config(),
                "name": self._name.value.strip(),
                "weights": self._weights.value.strip() or None,
                "num_replicas": self._replica_count.value,
            }
        )

    def _on_edit(self) -> None:
        if not self._is_updating_fields:
            set_visible(self._preview, True)
            self._render_preview()

    def _render_preview(self) -> None:
        with self.lock:
            try:
                if self._source.value is None:
                    raise InvalidRequest("Define a class in the notebook, or save a model, and open this panel again.")
                options, numbers = self._get_options(), self._fields.parse_numbers()
                ref = ModelRef.parse(options["name"])
                if numbers["vram_gb"] == "auto":
                    placement_html, requirements = (
                        render("parts.note", "It follows from the weights' size, on Deploy."),
                        None,
                    )
                else:
                    requirements = ModelRequirements(**numbers)
                    placement = preview_placement(
                        self.view.snapshot, self.view.now, requirements, options["num_replicas"], str(ref)
                    )
                    placement_html = render("placement.preview", placement)
            except CortexGridError as error:
                self._preview.value, self._code.value = render("parts.text", str(error), True), ""
                return
            self._preview.value = render("parts.label", "Placement") + placement_html
            code = self._format_code(ref, options, requirements)
            self._code.value = render("parts.label", "The same in code") + render("parts.text", code)

    def _format_code(self, ref: ModelRef, options: dict[str, Any], requirements: ModelRequirements | None) -> str:
        if not isinstance(self._source.value, SavedModel):
            return format_line(options | {"class_name": self._source.value})
        parts = f"{ref.family!r}, {ref.suffix!r}, {ref.run_name!r}"
        arguments = f"num_replicas={options['num_replicas']}, wait=True"
        arguments += "".join(f", {name}={options[name]!r}" for name in SERVING_OPTIONS if options.get(name))
        return (
            f"cg.set_model_requirements({parts}, cg.{requirements!r})\n"
            f"cg.set_model_config({parts}, {options['config']!r})\n"
            f"cg.deploy_model({parts}, {arguments})"
        )

"""A form that previews and deploys a notebook class or a saved model."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from cortexgrid_nb.bundle.interface import check_class
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.client.rollout import Rollout
from cortexgrid_nb.client.serving_options import merge_deploy_options
from cortexgrid_nb.errors import CortexGridError, InvalidRequest
from cortexgrid_nb.notebook.options import format_line
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.notebook.widgets.elements import TextField
from cortexgrid_nb.notebook.widgets.fields import WIDE, ModelFields, parse_number_field
from cortexgrid_nb.notebook.widgets.launcher import Launcher, StartRollout
from cortexgrid_nb.notebook.widgets.panel import create_row, set_visible
from cortexgrid_nb.notebook.widgets.saved_model import deploy_with_edits, read_settings
from cortexgrid_nb.placement.preview import preview_placement
from cortexgrid_nb.protocol.schemas import GridView, ModelView
from cortexgrid_nb.records import ModelRef, ModelRequirements, RegistryPhase, SavedModel, sanitize_name
from cortexgrid_nb.store.documents import SERVING_OPTIONS

NO_CLASS = ""
"""The source whose model is the weights themselves."""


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
        magic_class = next((name for name, value in scope.items() if cls and value is cls and name[0] != "_"), None)
        self._magic_source = magic_class or NO_CLASS
        class_names = dict.fromkeys(filter(None, [magic_class, *list_servable_classes(scope)]))
        sources: list[tuple[str, Any]] = [(f"class {name}", name) for name in class_names]
        sources += [(f"saved {saved.ref}", saved) for saved in grid.list_models() if saved.phase is RegistryPhase.READY]
        sources.append(("a model's files, with no class", NO_CLASS))
        source = self._magic_source if arguments else sources[0][1]
        self._source = widgets.Dropdown(description="Serve", options=sources, value=source, layout=WIDE)
        self._name = TextField(description="Name", layout=WIDE)
        self._weights = TextField(description="Weights", placeholder="a path, or a models:/ or hf:// URI", layout=WIDE)
        self._replica_count, self._initial_replica_count = TextField("1", description="Replicas"), 1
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

    def prepare_rollout(self) -> StartRollout:
        source, options, edits = self._source.value, self._get_options(), self._fields.read_edits()
        variable_name, count = options.pop("bind", None), options["num_replicas"]
        model: Any = options.pop("weights") if source == NO_CLASS else source

        def start_rollout(watch: Callable[[Rollout], None]) -> None:
            def bind_and_watch(rollout: Rollout) -> None:
                if variable_name:
                    self._scope[variable_name] = rollout.deployment
                set_visible(self._preview, False)  # the rollout shows the placement from here on
                watch(rollout)

            if isinstance(model, SavedModel):
                changed_count = None if count == self._initial_replica_count else count
                deploy_with_edits(self.grid, model.ref, edits, bind_and_watch, num_replicas=changed_count)
                self._fields.mark_saved(edits)
                self._initial_replica_count = count
            else:
                target: Any = model if source == NO_CLASS else self._scope.get(model)
                self.grid.deploy(target, **options, watch=bind_and_watch)

        return start_rollout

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
        return self._magic_arguments if self._source.value == self._magic_source else {}

    def _on_source_change(self) -> None:
        """Every field is set anew, so that nothing carries over from the previous source."""
        source, arguments, self._is_updating_fields = self._source.value, self._get_source_arguments(), True
        self._name.disabled = is_saved = isinstance(source, SavedModel)
        set_visible(self._weights, not is_saved)
        self._weights.value = str(arguments.get("weights", ""))
        self._name.value = (
            str(source.ref) if is_saved else arguments.get("name") or sanitize_name(source or "model").lower()
        )
        self._show_initial_options()
        if is_saved:
            requirements, config = read_settings(self.grid, source.ref)
            self._fields.set_values(vars(requirements), config)
        self._is_updating_fields = False
        self._on_edit()

    def _on_name_change(self) -> None:
        """A field follows the named model for as long as the user has not edited it."""
        if not self._is_updating_fields:
            options = self._merge_options()
            self._fields.follow_values(options, options.get("config", {}))
            if self._replica_count.value == str(self._initial_replica_count):
                self._show_replica_count(options)
            self._on_edit()

    def _show_initial_options(self) -> None:
        self._show_replica_count(options := self._merge_options())
        self._fields.set_values(options, options.get("config", {}))

    def _show_replica_count(self, options: dict[str, Any]) -> None:
        self._initial_replica_count = options.get("num_replicas", 1)
        self._replica_count.value = str(self._initial_replica_count)

    def _find_deployed(self) -> ModelView | None:
        with contextlib.suppress(InvalidRequest):
            return self.view.models.get(str(ModelRef.parse(self._name.value.strip())))
        return None

    def _merge_options(self) -> dict[str, Any]:
        """Return the options of the model that is deployed under the name, with those of the magic's line."""
        return merge_deploy_options(self._find_deployed(), self._get_source_arguments())

    def _get_options(self) -> dict[str, Any]:
        options = self._merge_options() | self._fields.parse_numbers()
        options |= {"name": self._name.value.strip(), "weights": self._weights.value.strip() or None}
        options["config"] = self._fields.parse_config()
        options["num_replicas"] = parse_number_field("Replicas", "num_replicas", self._replica_count.value.strip())
        if self._source.value == NO_CLASS and not (options["weights"] or options.get("command")):
            raise InvalidRequest(
                "Enter the model under Weights. To serve a class, define it and open this panel again."
            )
        if self._source.value == NO_CLASS and not options["vram_gb"]:
            options["vram_gb"] = None  # as on the magic's line, the model's files then decide
        return options

    def _on_edit(self) -> None:
        if not self._is_updating_fields:
            self.show_message("")
            set_visible(self._preview, True)
            self._render_preview()

    def _render_preview(self) -> None:
        with self.lock:
            try:
                options = self._get_options()
                ref = ModelRef.parse(options["name"])
                code, placement_html = self._format_code(ref, options), self._render_placement(ref, options)
            except CortexGridError as error:
                self._preview.value, self._code.value = render("parts.text", str(error), True), ""
                return
            self._preview.value = render("parts.label", "Placement") + placement_html
            self._code.value = render("parts.label", "The same in code") + render("parts.text", code)

    def _render_placement(self, ref: ModelRef, options: dict[str, Any]) -> str:
        """Whether an update is in place also depends on the class's setup and weights, which Deploy reads."""
        deployed, numbers = self._find_deployed(), self._fields.parse_numbers()
        present = merge_deploy_options(deployed, {})
        is_unchanged = all((present.get(name) or None) == (options[name] or None) for name in (*numbers, "config"))
        stays = bool(deployed and is_unchanged and (deployed.replicas or deployed.suspended_mib is not None))
        html = render("placement.deployed", deployed, stays)
        if stays:
            return html
        if numbers["vram_gb"] == "auto" or (options["vram_gb"] is None and not numbers["num_gpus"]):
            return html + render("parts.note", "It follows from the model's files, on Deploy.")
        requirements, view = ModelRequirements(**numbers), self.view
        placement = preview_placement(view.snapshot, view.now, requirements, options["num_replicas"], str(ref))
        return html + render("placement.preview", placement)

    def _format_code(self, ref: ModelRef, options: dict[str, Any]) -> str:
        if not isinstance(source := self._source.value, SavedModel):
            return format_line(options | {"class_name": source}).removeprefix("" if source else "%")
        requirements, config = self._fields.read_edits().apply(source.requirements, options["config"])
        requirements = replace(requirements, **self._fields.parse_numbers())
        parts = f"{ref.family!r}, {ref.suffix!r}, {ref.run_name!r}"
        arguments = f"num_replicas={options['num_replicas']}, wait=True"
        arguments += "".join(f", {name}={options[name]!r}" for name in SERVING_OPTIONS if options.get(name))
        return (
            f"import cortexgrid_nb as cg\n\ncg.set_model_requirements({parts}, cg.{requirements!r})\n"
            f"cg.set_model_config({parts}, {config!r})\n"
            f"cg.deploy_model({parts}, {arguments})"
        )

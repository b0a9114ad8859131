"""What the gateway must know about models in order to respond without resuming them."""

from __future__ import annotations

from cortexgrid_nb.runtime.access import authorize_caller, create_model_access
from cortexgrid_nb.runtime.controller.controller import Controller
from cortexgrid_nb.runtime.controller.state import Goal
from cortexgrid_nb.runtime.messages import CatalogEntry


def list_catalog(controller: Controller, key: bytes, name: str | None) -> list[CatalogEntry]:
    """Describe the model `name`, or with None every model that has an OpenAI route."""
    models = []
    for state in controller.states.values():
        record = state.record
        release = record.release or record.candidate
        if release and state.goal is not Goal.DELETE and (state.name == name if name else release.openai_paths):
            access = create_model_access(record, controller.scheduler.named_keys.values())
            caller = authorize_caller(key, access, is_public=release.public)
            models.append(CatalogEntry(record.ref, release, caller is not None))
    return models

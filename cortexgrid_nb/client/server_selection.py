"""Chooses what a deploy serves: the user's class or, for a source with no class, one of `servers/`."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cortexgrid_nb.bundle.distributions import merge_requirements, parse_requirements
from cortexgrid_nb.bundle.interface import check_class
from cortexgrid_nb.client.vram_estimate import MemoryEstimate
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.registry.sources import Location, is_mlflow_uri, parse_source

LIBRARY_TASKS = {"SentenceTransformer": "feature-extraction", "CrossEncoder": "text-ranking", "Pipeline": None}
"""The classes of the objects that can be deployed. A pipeline states its own task."""


@dataclass(frozen=True, kw_only=True)
class Server:
    """What a rollout needs besides the user's options."""

    cls: type | None
    """None for an MLflow model, whose bundle depends on its files."""
    location: Location | None = None
    config: dict[str, str] = field(default_factory=dict)
    pip: tuple[str, ...] = ()
    """The user's requirements replace those of the same name."""
    memory: MemoryEstimate | None = None
    """If it is known, the model gets a GPU by default, and is refused before a download if it cannot fit."""


@contextlib.contextmanager
def select_server(
    source: Any,
    weights: Any,
    task: str | None,
    config: dict[str, str],
    pip: Sequence[str] = (),
    command: str | Sequence[str] | None = None,
    health_path: str | None = None,
) -> Iterator[Server]:
    """`source` is a class, a URI, a directory or a model object. The server's weights exist until the block ends."""
    if command is not None:
        if task or config or None not in (source, weights):
            raise InvalidRequest("`command` takes no class, task or config, and only one of a source and `weights`")
        yield _select_command_server(command, health_path, weights if source is None else source, pip)
        return
    if health_path:
        raise InvalidRequest(f"health_path={health_path!r} applies only with `command`")
    with _select_class(source, weights, task, config) as server:
        requirements = merge_requirements(parse_requirements(server.pip), parse_requirements(pip))
        yield replace(server, config=config | server.config, pip=tuple(r.spec for r in requirements))


@contextlib.contextmanager
def _select_class(source: Any, weights: Any, task: str | None, config: dict[str, str]) -> Iterator[Server]:
    if not isinstance(source, str | os.PathLike) and not _is_model_object(source):
        check_class(source)
        if task:
            raise InvalidRequest(f"task={task!r} applies only to a model that is served without a class")
        yield Server(cls=source, location=None if weights is None else parse_source(weights))
        return
    if weights is not None:
        raise InvalidRequest("a model with no class is its own weights; omit `weights`")
    from cortexgrid_nb.client.hugging_face import select_hugging_face_server

    if not isinstance(source, str | os.PathLike):
        with tempfile.TemporaryDirectory() as directory:
            task, saved_config = _save_model_object(source, Path(directory), task)
            server = select_hugging_face_server(Path(directory), task, config)
            yield replace(server, config=server.config | saved_config)
        return
    location = parse_source(source)
    if is_mlflow_uri(location) or (isinstance(location, Path) and (location / "MLmodel").is_file()):
        if task or config:
            raise InvalidRequest(f"{location} is an MLflow model, which takes no task and no config")
        yield Server(cls=None, location=location)
    else:
        yield select_hugging_face_server(location, task, config)


def _select_command_server(
    command: str | Sequence[str], health_path: str | None, weights: Any, pip: Sequence[str]
) -> Server:
    """`pip` is for the program's own environment, so it is not among the server's packages."""
    from cortexgrid_nb.child_server import split_command
    from cortexgrid_nb.servers.command import Command

    words = split_command(command)
    if weights is not None and not isinstance(weights, str | os.PathLike):
        raise InvalidRequest("`command` serves a program with no class; in a class, call cg.serve.start_server")
    if any("{weights}" in word for word in words) != (weights is not None):
        raise InvalidRequest(
            f"command={command!r} must contain {{weights}} if, and only if, the model has weights (--weights PATH)"
        )
    config = {"command": shlex.join(words)} | ({"health_path": health_path} if health_path else {})
    if requirements := parse_requirements(pip):
        config["pip"] = json.dumps([requirement.spec for requirement in requirements])
    return Server(cls=Command, location=None if weights is None else parse_source(weights), config=config)


def _is_model_object(value: object) -> bool:
    return any(
        base.__name__ in LIBRARY_TASKS and base.__module__.startswith(("transformers.", "sentence_transformers."))
        for base in type(value).__mro__
    )


def _save_model_object(model: Any, directory: Path, task: str | None) -> tuple[str, dict[str, str]]:
    """Return the model's task, and the config that restores what its files omit."""
    from cortexgrid_nb.servers.pipelines import STORED_PARAMETERS

    if not type(model).__module__.startswith(("transformers.", "sentence_transformers.")):
        raise InvalidRequest(f"{type(model).__name__} has code of its own; serve it from a class that calls it")
    if library_task := LIBRARY_TASKS.get(type(model).__name__):
        model.save_pretrained(str(directory), create_model_card=False)
        return task or library_task, {}
    model.save_pretrained(directory)
    task = task or model.task
    if task == "text-generation":
        return task, {}
    try:
        return task, {"pipeline_parameters": json.dumps({name: getattr(model, name) for name in STORED_PARAMETERS})}
    except TypeError as error:
        raise InvalidRequest(f"cannot store the pipeline's keywords: {error}; serve it from a class") from None

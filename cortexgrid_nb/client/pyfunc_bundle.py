"""The bundle that serves an MLflow pyfunc model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from cortexgrid_nb.bundle.build import Bundle, build_bundle
from cortexgrid_nb.bundle.conflicts import check_overrides, find_runtime_conflict
from cortexgrid_nb.bundle.distributions import merge_requirements, parse_requirements
from cortexgrid_nb.bundle.manifest import Requirement
from cortexgrid_nb.bundle.origins import BLOB_SCHEME
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.servers.pyfunc import PyfuncModel
from cortexgrid_nb.store.tree import File, Tree


def build_pyfunc_bundle(model_directory: Path, uri: str, pip: Sequence[str]) -> Bundle:
    """The bundle has the model's own requirements. `pip` overrides them."""
    from mlflow.models import Model

    if not (model_directory / "MLmodel").is_file():
        raise InvalidRequest(f"{uri} has no MLmodel file; to serve its files, pass it as the weights of a class")
    if "python_function" not in (flavors := Model.load(model_directory).flavors):
        raise InvalidRequest(f"{uri} has no python_function flavor, only {', '.join(flavors)}")
    lines = _read_requirements(model_directory)
    wheels = [_find_wheel(model_directory, line) for line in lines if line.endswith(".whl") and "://" not in line]
    specs = _remove_conflicts([line for line in lines if not line.endswith(".whl") or "://" in line])
    bundle = build_bundle(PyfuncModel, ["mlflow", *specs])
    for wheel in wheels:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        if _remove_conflicts([f"{name}=={version}"]):
            bundle = _add_wheel(bundle, name, wheel)
    check_overrides((), overrides := parse_requirements(pip))
    requirements = merge_requirements(bundle.manifest.requirements, overrides)
    return replace(bundle, manifest=replace(bundle.manifest, requirements=requirements))


def _find_wheel(model_directory: Path, line: str) -> Path:
    path = model_directory / line
    if not path.is_file() or not path.resolve().is_relative_to(model_directory.resolve()):
        raise InvalidRequest(f"the model's requirements.txt names {line}, which is not among the model's files")
    try:
        parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise InvalidRequest(f"the model's requirements.txt names {line}: {error}") from None
    return path


def _add_wheel(bundle: Bundle, name: str, wheel: Path) -> Bundle:
    """It is listed among the bundle's files, in a directory that is no module, so that `gc` keeps it."""
    data, manifest = wheel.read_bytes(), bundle.manifest
    digest = hashlib.sha256(data).hexdigest()
    modules = Tree((*manifest.modules.files, File(f".wheels/{wheel.name}", digest, len(data))))
    requirement = Requirement(name, f"{name} @ {BLOB_SCHEME}://{digest}/{quote(wheel.name)}", strict=True)
    requirements = merge_requirements(manifest.requirements, [requirement])
    return Bundle(replace(manifest, modules=modules, requirements=requirements), bundle.blobs | {digest: data})


def _remove_conflicts(specs: list[str]) -> list[str]:
    """MLflow pins whatever was imported when it logged the model, also the libraries that serve it here."""
    kept = []
    for requirement in parse_requirements(specs):
        if conflict := find_runtime_conflict(requirement):
            get_presenter().report_progress(f"Ignored {requirement.spec}, which conflicts with {conflict}.")
        else:
            kept.append(requirement.spec)
    return kept


def _read_requirements(model_directory: Path) -> list[str]:
    if not (path := model_directory / "requirements.txt").is_file():
        return []
    lines = [line for text in path.read_text().splitlines() if (line := f" {text}".partition(" #")[0].strip())]
    if ignored := [line for line in lines if line.startswith("-")]:
        options = redact_credentials(", ".join(ignored))
        get_presenter().report_progress(f"Ignored in requirements.txt, since nodes use their own index: {options}")
    return [line for line in lines if not line.startswith("-")]

"""The bundle that serves an MLflow pyfunc model."""

from collections.abc import Sequence
from pathlib import Path

from cortexgrid_nb.bundle.build import Bundle, build_bundle
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.presentation import get_presenter
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.servers.pyfunc import PyfuncModel


def build_pyfunc_bundle(model_directory: Path, uri: str, pip: Sequence[str]) -> Bundle:
    """The bundle has the model's own requirements. `pip` overrides them."""
    from mlflow.models import Model

    if not (model_directory / "MLmodel").is_file():
        raise InvalidRequest(f"{uri} has no MLmodel file; to serve its files, pass it as the weights of a class")
    if "python_function" not in (flavors := Model.load(model_directory).flavors):
        raise InvalidRequest(f"{uri} has no python_function flavor, only {', '.join(flavors)}")
    requirements = ["mlflow", *_read_requirements(model_directory), *([pip] if isinstance(pip, str) else pip)]
    return build_bundle(PyfuncModel, requirements)


def _read_requirements(model_directory: Path) -> list[str]:
    if not (path := model_directory / "requirements.txt").is_file():
        return []
    lines = [line for text in path.read_text().splitlines() if (line := f" {text}".partition(" #")[0].strip())]
    if ignored := [line for line in lines if line.startswith("-")]:
        options = redact_credentials(", ".join(ignored))
        get_presenter().report_progress(f"Ignored in requirements.txt, since nodes use their own index: {options}")
    return [line for line in lines if not line.startswith("-")]

"""Weights from a path, from MLflow (`models:/`, `runs:/`) or from the Hugging Face hub (`hf://`), as local files."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cortexgrid_nb.errors import InvalidRequest, NotFound, ServiceError
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.registry.versions import NOT_FOUND, Versions
from cortexgrid_nb.store.store import map_in_parallel
from cortexgrid_nb.store.tree import join_stored_path, resolve_weights_path

MLFLOW_SCHEMES = ("models:/", "runs:/")
HUB_SCHEME = "hf://"
OTHER_FORMATS = re.compile(
    r"pytorch_model.*\.bin(\.index\.json)?|(tf|flax)_model.*|rust_model\.ot|.*\.tflite|(onnx|openvino|coreml|original)/.*"
)
"""Relative to a directory that has `MODEL_SAFETENSORS`, the other copies of the same weights."""
MODEL_SAFETENSORS = re.compile(
    r"(.*/)?(?:model|pytorch_model|diffusion_pytorch_model|consolidated)\b[^/]*\.safetensors"
)
"""Other safetensors, such as an adapter's, are not a copy of the model's weights."""


@dataclass(frozen=True)
class Source:
    path: Path
    uri: str | None = None
    """The remote URI, with its alias or revision resolved."""
    run_id: str | None = None
    """The MLflow run that logged the files."""


@dataclass(frozen=True)
class NestedLocation:
    """The files of `outer`, with those of `inner` in `directory_name`."""

    outer: Path | str
    directory_name: str
    inner: Path | str

    def __str__(self) -> str:
        return f"{self.inner} on {self.outer}"


type Location = Path | str | NestedLocation
type ReportBytes = Callable[[int, int], None]
"""Receives the bytes that are done, and the total."""


def is_mlflow_uri(value: object) -> bool:
    return isinstance(value, str) and value.startswith(MLFLOW_SCHEMES)


def parse_source(weights: str | os.PathLike[str]) -> Path | str:
    """Return an existing path, or a well-formed URI."""
    if isinstance(weights, str) and weights.startswith(HUB_SCHEME):
        _parse_hub_uri(weights)
        return weights
    return str(weights) if is_mlflow_uri(weights) else resolve_weights_path(weights)


def _parse_hub_uri(uri: str) -> Any:
    from huggingface_hub import errors, parse_hf_uri

    with contextlib.suppress(errors.HfUriError):
        parsed = parse_hf_uri(uri.rstrip("/"))
        if parsed.type != "model":
            raise InvalidRequest(f"weights={uri!r} names a {parsed.type}, but must name a model repository")
        if ".." not in parsed.path_in_repo.split("/"):
            return parsed
    raise InvalidRequest(f"weights={uri!r} is malformed; write hf://ORG/NAME[@REVISION][/PATH]")


@contextlib.contextmanager
def download_source(
    location: Location, download_directory: Path, report_bytes: ReportBytes = lambda done, total: None
) -> Iterator[Source]:
    """A URI must be one that `parse_source` has accepted. The files exist until the block ends."""
    if isinstance(location, Path):
        yield Source(location)
        return
    download_directory.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=download_directory) as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        if isinstance(location, NestedLocation):
            for part, target in ((location.outer, directory), (location.inner, directory / location.directory_name)):
                source = stack.enter_context(download_source(part, download_directory, report_bytes))
                shutil.copytree(source.path, target, copy_function=os.symlink, dirs_exist_ok=True)
            yield Source(directory, source.uri)
        elif location.startswith(HUB_SCHEME):
            yield _download_from_hub(location, directory, report_bytes)
        else:
            yield _download_from_mlflow(location, directory)


def _download_from_mlflow(uri: str, temporary_directory: Path) -> Source:
    """Like `mlflow.pyfunc.load_model`, use this process's MLflow, which is the grid's unless the user chose another."""
    import mlflow
    from mlflow.exceptions import MlflowException

    with Versions(mlflow.get_registry_uri(), "", "").open_client() as client:
        try:
            resolved_uri, run_id, identity = _resolve_mlflow_uri(client, uri)
            cached_directory = temporary_directory.with_name(hashlib.sha256(identity.encode()).hexdigest())
            if identity and cached_directory.exists():
                os.utime(cached_directory)
                return Source(cached_directory, resolved_uri, run_id)
            path = Path(mlflow.artifacts.download_artifacts(resolved_uri, dst_path=str(temporary_directory / "files")))
        except MlflowException as error:
            if error.error_code == NOT_FOUND or re.search("not found|No such (file|artifact)", error.message):
                raise NotFound(redact_credentials(f"MLflow has no {uri}: {error.message}")) from None
            if error.error_code == "INVALID_PARAMETER_VALUE" or "Not a proper" in error.message:
                raise InvalidRequest(redact_credentials(f"{uri} is malformed: {error.message}")) from None
            raise
        except OSError as error:
            raise ServiceError(redact_credentials(f"Downloading {uri} failed: {error}")) from None
    if path.is_dir() and not any(path.iterdir()):
        raise NotFound(f"MLflow has no files at {uri}")
    if identity and path.is_dir():
        with contextlib.suppress(OSError):  # a concurrent download came first
            path = path.rename(cached_directory)
    return Source(path, resolved_uri, run_id)


def _resolve_mlflow_uri(client: Any, uri: str) -> tuple[str, str | None, str]:
    """Return the URI without alias or stage, its run's id, and a cache key if its files are immutable."""
    from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    if uri.startswith("runs:/"):
        return uri, uri.removeprefix("runs:/").partition("/")[0], ""
    model_uri, inner_path = ModelsArtifactRepository.split_models_uri(uri)
    name_and_version = get_model_name_and_version(client, model_uri)
    if len(name_and_version) == 1:  # the id of a logged model
        return uri, None, ""
    version = client.get_model_version(*name_and_version)
    resolved_uri = f"models:/{version.name}/{version.version}/{inner_path}".rstrip("/")
    return resolved_uri, version.run_id or None, f"{resolved_uri} {version.creation_timestamp} {version.source}"


def inspect_hub_model(uri: str) -> tuple[dict[str, int], str | None, Callable[[str], Path]]:
    """Return the sizes of the files at `uri`, the model's task on the hub, and a function that downloads one file."""
    import huggingface_hub

    parsed, info, sizes = _list_hub_files(uri)
    prefix = f"{parsed.path_in_repo}/" if parsed.path_in_repo else ""

    def download_file(name: str) -> Path:
        with _translate_hub_errors(uri):
            return Path(huggingface_hub.hf_hub_download(parsed.id, prefix + name, revision=info.sha))

    return {name.removeprefix(prefix): size for name, size in sizes.items()}, info.pipeline_tag, download_file


def _list_hub_files(uri: str) -> tuple[Any, Any, dict[str, int]]:
    import huggingface_hub

    parsed = _parse_hub_uri(uri)
    with _translate_hub_errors(uri):
        info = huggingface_hub.model_info(parsed.id, revision=parsed.revision, files_metadata=True)
    sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
    if not (names := select_hub_files(list(sizes), parsed.path_in_repo)):
        raise NotFound(f"the Hugging Face hub has no files at {uri}")
    return parsed, info, {name: sizes[name] for name in names}


def _download_from_hub(uri: str, temporary_directory: Path, report_bytes: ReportBytes) -> Source:
    """Link to the files in the hub client's cache. Its snapshot directory may hold others, from other downloads."""
    import huggingface_hub
    from tqdm import tqdm

    parsed, info, sizes = _list_hub_files(uri)
    done_bytes = dict.fromkeys(sizes, 0)

    def link_file(name: str) -> None:
        class Progress(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, initial: int = 0, **kwargs: Any) -> None:
                super().__init__(disable=True)
                done_bytes[name] = initial

            def update(self, n: float | None = 1) -> None:
                done_bytes[name] = min(done_bytes[name] + int(n or 0), sizes[name])
                report_bytes(sum(done_bytes.values()), sum(sizes.values()))

        (link := join_stored_path(temporary_directory, name)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(huggingface_hub.hf_hub_download(parsed.id, name, revision=info.sha, tqdm_class=Progress))
        done_bytes[name] = sizes[name]

    with _translate_hub_errors(uri):
        map_in_parallel(link_file, list(sizes))
    resolved_uri = f"{HUB_SCHEME}{parsed.id}@{info.sha}/{parsed.path_in_repo}".rstrip("/")
    return Source(temporary_directory / parsed.path_in_repo, resolved_uri)


@contextlib.contextmanager
def _translate_hub_errors(uri: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ServiceError(f"{uri} is gated; request access on the hub, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise NotFound(f"the Hugging Face hub has no {uri}; for a private model, set HF_TOKEN") from None
    except Exception as error:  # the hub's client also lets its HTTP library's exceptions through
        raise ServiceError(redact_credentials(f"Downloading {uri} failed: {error}")[:700]) from None


def select_hub_files(names: list[str], inner_path: str) -> list[str]:
    if inner_path:
        return [name for name in names if f"{name}/".startswith(f"{inner_path}/")]
    prefixes = {match[1] or "" for name in names if (match := MODEL_SAFETENSORS.fullmatch(name))}
    return [
        name
        for name in names
        if not any(name.startswith(prefix) and OTHER_FORMATS.fullmatch(name, len(prefix)) for prefix in prefixes)
    ]

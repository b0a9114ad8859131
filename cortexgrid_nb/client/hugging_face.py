"""Chooses the class, the packages and the memory for a Hugging Face model, from its metadata."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from cortexgrid_nb.client.model_metadata import ModelMetadata, read_metadata
from cortexgrid_nb.client.server_selection import Server
from cortexgrid_nb.client.vram_estimate import estimate_model_memory
from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.registry.sources import HUB_SCHEME, Location, NestedLocation, parse_source
from cortexgrid_nb.servers import pipelines
from cortexgrid_nb.servers.language_model import LanguageModel
from cortexgrid_nb.servers.loading import ADAPTER_DIRECTORY
from cortexgrid_nb.servers.sentence_models import Embedder, Reranker

TASKS_BY_CLASS: dict[type, tuple[str, ...]] = {
    LanguageModel: ("text-generation", "text2text-generation", "summarization", "translation"),
    Embedder: ("feature-extraction", "sentence-similarity"),
    Reranker: ("text-ranking",),
    pipelines.Transcriber: ("automatic-speech-recognition",),
    pipelines.TextPipeline: (
        *("text-classification", "sentiment-analysis", "token-classification", "ner", "zero-shot-classification"),
        *("fill-mask", "text-to-audio", "text-to-speech"),
    ),
    pipelines.ImagePipeline: (
        *("image-classification", "zero-shot-image-classification", "image-feature-extraction", "image-segmentation"),
        *("object-detection", "zero-shot-object-detection", "depth-estimation", "mask-generation"),
        *("image-text-to-text", "document-question-answering"),
    ),
    pipelines.AudioPipeline: ("audio-classification", "zero-shot-audio-classification"),
    pipelines.VideoPipeline: ("video-classification",),
    pipelines.TablePipeline: ("table-question-answering",),
}
COMMON_PACKAGES = ("torch>=2.16", "transformers>=5.27.1,<5.28", "accelerate")
PACKAGES_BY_CLASS: dict[type, tuple[str, ...]] = {
    LanguageModel: (),
    Embedder: ("sentence-transformers>=6.4",),
    Reranker: ("sentence-transformers>=6.4",),
    pipelines.Transcriber: ("pillow", "soundfile", "soxr"),
    pipelines.TextPipeline: ("pillow",),
    pipelines.ImagePipeline: ("pillow",),
    pipelines.AudioPipeline: ("pillow", "soundfile", "soxr"),
    pipelines.VideoPipeline: ("pillow", "av"),
    pipelines.TablePipeline: ("pillow", "pandas"),
}
CONFIG_PATTERNS = {
    "dtype": "auto|float32|float16|bfloat16",
    "max_cache_tokens": r"[1-9]\d*",
    "trust_remote_code": "[Tt]rue|[Ff]alse",
}
ADAPTER_TASKS = {"CAUSAL_LM": "text-generation", "SEQ_2_SEQ_LM": "text-generation"}
CLASS_HINT = "pass it as the --weights of a class"


def select_hugging_face_server(location: Path | str, task: str | None, config: dict[str, str]) -> Server:
    _check_config(config)
    metadata, packages = read_metadata(location), list(COMMON_PACKAGES)
    weights: Location = location
    if (adapter := metadata.documents.get("adapter_config.json")) and not metadata.config:
        if adapter.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
            raise InvalidRequest(f"{location} adds a head to its base model; save `merge_and_unload()`, and serve that")
        base_location = _locate_base_model(location, adapter.get("base_model_name_or_path"), adapter.get("revision"))
        metadata, weights = read_metadata(base_location), NestedLocation(base_location, ADAPTER_DIRECTORY, location)
        task = task or ADAPTER_TASKS.get(adapter.get("task_type", ""))
        packages.append("peft")
    _check_files(location, metadata, config)
    task = task or metadata.infer_task()
    cls = next((cls for cls, tasks in TASKS_BY_CLASS.items() if task in tasks), None)
    if task is None or cls is None:
        cause = f"the task {task!r} is not supported" if task else f"the files of {location} do not state its task"
        tasks = ", ".join(task for tasks in TASKS_BY_CLASS.values() for task in tasks)
        raise InvalidRequest(f"{cause}; {CLASS_HINT}, or choose a --task: {tasks}")
    memory = estimate_model_memory(metadata.file_sizes, metadata.config, config, has_cache=cls is LanguageModel)
    server = Server(cls=cls, location=weights, pip=(*packages, *PACKAGES_BY_CLASS[cls]), memory=memory)
    return replace(server, config={"task": task}) if cls.__module__ == pipelines.__name__ else server


def _check_config(config: dict[str, str]) -> None:
    for key, value in config.items():
        if key not in CONFIG_PATTERNS:
            raise InvalidRequest(f"a model with no class takes the config {', '.join(CONFIG_PATTERNS)}; not {key!r}")
        if not re.fullmatch(CONFIG_PATTERNS[key], value):
            raise InvalidRequest(f"the config {key}={value!r} must match {CONFIG_PATTERNS[key]}")


def _check_files(location: Path | str, metadata: ModelMetadata, config: dict[str, str]) -> None:
    if not metadata.config and "modules.json" not in metadata.file_sizes:
        raise InvalidRequest(f"{location} has no config.json, so it is not a model of transformers; {CLASS_HINT}")
    if not any(name.endswith((".safetensors", ".bin")) for name in metadata.file_sizes):
        raise InvalidRequest(f"{location} has no .safetensors or .bin weights; {CLASS_HINT}")
    if metadata.config.get("auto_map") and "trust_remote_code" not in config:
        raise InvalidRequest(
            f"{location} has code of its own. Read it, and allow it with --config trust_remote_code=true; "
            "with =false, transformers uses its own implementation if it has one"
        )


def _locate_base_model(adapter_location: Path | str, name: str | None, revision: str | None) -> Path | str:
    """Only a local adapter may name a directory: one from the hub must not make this machine upload its files."""
    if name and isinstance(adapter_location, Path) and Path(name).is_dir():
        return Path(name).absolute()
    if not name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InvalidRequest(
            f"the base model {name!r} of {adapter_location} was not found; "
            "set base_model_name_or_path in adapter_config.json to ORG/NAME or to a directory"
        )
    return parse_source(f"{HUB_SCHEME}{name}@{revision}" if revision else f"{HUB_SCHEME}{name}")

"""What the small files of a Hugging Face model say about it. No weights are downloaded, and torch is not imported."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.registry.sources import inspect_hub_model

DOCUMENT_NAMES = ("config.json", "adapter_config.json", "config_sentence_transformers.json")
TASKS_BY_SUFFIX = {
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForCTC": "automatic-speech-recognition",
    "ForTDT": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "Segmentation": "image-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "ForAudioClassification": "audio-classification",
    "ForVideoClassification": "video-classification",
    "CLIPModel": "zero-shot-image-classification",
    "SiglipModel": "zero-shot-image-classification",
}


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    file_sizes: dict[str, int]
    documents: dict[str, dict[str, Any]]
    """Those of `DOCUMENT_NAMES` that the model has."""
    hub_task: str | None = None

    @property
    def config(self) -> dict[str, Any]:
        return self.documents.get("config.json", {})

    def infer_task(self) -> str | None:
        model_type = self.documents.get("config_sentence_transformers.json", {}).get("model_type")
        if model_type == "CrossEncoder":
            return "text-ranking"
        if "modules.json" in self.file_sizes:
            return "feature-extraction" if model_type in (None, "SentenceTransformer") else None
        config, is_for_text = self.config, "preprocessor_config.json" not in self.file_sizes
        architecture = next(iter(config.get("architectures") or ()), "")
        if self.hub_task == "text-ranking":
            return self.hub_task
        if architecture.endswith("ForSequenceClassification"):
            labels = [str(label).lower() for label in (config.get("id2label") or {}).values()]
            if len(labels) == 1 and config.get("problem_type") != "regression":
                return "text-ranking"
            if "entailment" in labels:
                return "zero-shot-classification"
            return "text-classification" if is_for_text else "audio-classification"
        if task := next((task for suffix, task in TASKS_BY_SUFFIX.items() if architecture.endswith(suffix)), None):
            return task
        if is_for_text and config.get("is_encoder_decoder") and not architecture.endswith("QuestionAnswering"):
            return "text-generation"
        if architecture.endswith("ForConditionalGeneration") and "vision_config" in config:
            return "image-text-to-text"
        return self.hub_task or ("feature-extraction" if is_for_text and architecture.endswith("Model") else None)


def read_metadata(location: Path | str) -> ModelMetadata:
    """`location` is a directory or an `hf://` URI."""
    get_file: Callable[[str], Path]
    if isinstance(location, Path):
        paths = [path for path in location.rglob("*") if path.is_file()]
        sizes, hub_task = {path.relative_to(location).as_posix(): path.stat().st_size for path in paths}, None
        sizes, get_file = {n: size for n, size in sizes.items() if not n.startswith("checkpoint-")}, location.joinpath
    else:
        sizes, hub_task, get_file = inspect_hub_model(location)
    documents = {}
    for name in sizes.keys() & DOCUMENT_NAMES:
        try:
            documents[name] = dict(json.loads(get_file(name).read_bytes()))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} of {location} is not a JSON object: {error}") from None
    return ModelMetadata(file_sizes=sizes, documents=documents, hub_task=hub_task)

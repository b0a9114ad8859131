"""The classes that serve a transformers pipeline.

A pipeline reads a string as a path or a URL where it expects a file, so each kind of input has a class that types it.
In a batched method, a default is that of one caller's item.
"""

from __future__ import annotations

import io
import json
import shutil
from pathlib import Path
from typing import Any

from PIL import Image
from starlette.exceptions import HTTPException

from cortexgrid_nb import serve
from cortexgrid_nb.servers.loading import apply_adapter, get_loading_options

STORED_PARAMETERS = ("_preprocess_params", "_forward_params", "_postprocess_params")
"""Where a pipeline keeps the keywords that it was created with, which `save_pretrained` omits."""
BATCHED_TASKS = (
    "text-classification",
    "token-classification",
    "zero-shot-classification",
    "image-classification",
    "automatic-speech-recognition",
)
"""Those whose results padding does not change."""
WHISPER_WINDOW_S = 30


class _Pipeline:
    def __init__(self, weights: Path, config: dict[str, str]) -> None:
        from transformers import pipeline

        self._pipeline = pipeline(config["task"], str(weights), **get_loading_options(config))
        self._pipeline.model = apply_adapter(self._pipeline.model, weights)
        for name, parameters in json.loads(config.get("pipeline_parameters", "{}")).items():
            getattr(self._pipeline, name).update(parameters)
        tokenizer = self._pipeline.tokenizer
        can_pad = tokenizer is None or tokenizer.pad_token_id is not None
        is_ctc = "CTC" in type(self._pipeline.model).__name__
        self._is_batched = config["task"] in BATCHED_TASKS and can_pad and not is_ctc

    def _run_pipeline(self, inputs: list[Any], parameters: list[dict[str, Any] | None]) -> list[Any]:
        """Inputs that have equal parameters run together."""
        groups: dict[str, list[int]] = {}
        for index, keywords in enumerate(parameters):
            groups.setdefault(repr(keywords or {}), []).append(index)
        results: dict[int, Any] = {}
        for indexes in groups.values():
            items, keywords = [inputs[index] for index in indexes], parameters[indexes[0]] or {}
            if self._is_batched:
                outputs = self._pipeline(items, **keywords | {"batch_size": len(items)})
            else:
                outputs = [self._pipeline(item, **keywords) for item in items]
            results.update(zip(indexes, outputs, strict=True))
        return [results[index] for index in range(len(inputs))]

    def _decode_audio(self, data: bytes) -> Any:
        """Return mono samples at the model's rate."""
        import soundfile
        import soxr
        from transformers.pipelines.audio_utils import ffmpeg_read

        model_rate = self._pipeline.feature_extractor.sampling_rate
        try:
            samples, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
        except soundfile.SoundFileError:
            if not shutil.which("ffmpeg"):
                raise HTTPException(400, "`file` is not WAV, FLAC, MP3 or Ogg, and the node has no ffmpeg") from None
            try:
                return ffmpeg_read(data, model_rate)
            except ValueError:
                raise HTTPException(400, "`file` is not audio that ffmpeg can decode") from None
        if not len(samples):
            raise HTTPException(400, "`file` holds no samples")
        return samples.mean(axis=1) if rate == model_rate else soxr.resample(samples.mean(axis=1), rate, model_rate)


class TextPipeline(_Pipeline):
    """A transformers pipeline for text."""

    @serve.batch
    def predict(self, text: list[str], parameters: list[dict[str, Any] | None] = None) -> list[Any]:  # type: ignore[assignment]  # noqa: RUF013
        """Return the pipeline's result for a text. `parameters` are its keywords."""
        return self._run_pipeline(text, parameters)


class TablePipeline(_Pipeline):
    """A transformers pipeline for questions about a table."""

    def predict(self, table: dict[str, list[str]], query: str, parameters: dict[str, Any] | None = None) -> Any:
        """Return the pipeline's answer. `table` holds the cells by column."""
        return self._pipeline(table=table, query=query, **parameters or {})


class ImagePipeline(_Pipeline):
    """A transformers pipeline for images."""

    @serve.batch(max_batch_size=8)
    def predict(self, image: list[Image.Image], parameters: list[dict[str, Any] | None] = None) -> list[Any]:  # type: ignore[assignment]  # noqa: RUF013
        """Return the pipeline's result for an image. `parameters` are its keywords."""
        for keywords in filter(None, parameters):
            if {"image", "images"} & keywords.keys() or not isinstance(keywords.get("text", ""), str):
                raise HTTPException(422, "`parameters` cannot hold another image, and its `text` must be a string")
        return self._run_pipeline(image, parameters)


class VideoPipeline(_Pipeline):
    """A transformers pipeline for video."""

    def predict(self, file: Path, parameters: dict[str, Any] | None = None) -> Any:
        """Return the pipeline's result for a video. `parameters` are its keywords."""
        return self._pipeline(str(file), **parameters or {})


class AudioPipeline(_Pipeline):
    """A transformers pipeline for audio."""

    def predict(self, file: bytes, parameters: dict[str, Any] | None = None) -> Any:
        """Return the pipeline's result for an audio file. `parameters` are its keywords."""
        return self._pipeline(self._decode_audio(file), **parameters or {})


class Transcriber(_Pipeline):
    """A speech recognition model."""

    @serve.transcription
    @serve.batch(max_batch_size=8)
    def transcribe(self, file: list[bytes], language: list[str | None] = None) -> list[str]:  # type: ignore[assignment]  # noqa: RUF013
        """Return the text of an audio file. `language` is a code such as `en`; by default it is detected."""
        clips = list(map(self._decode_audio, file))
        parameters = [self._choose_parameters(*request) for request in zip(clips, language, strict=True)]
        return [result["text"] for result in self._run_pipeline(clips, list(parameters))]

    def _choose_parameters(self, clip: Any, language: str | None) -> dict[str, Any]:
        model, parameters = self._pipeline.model, dict[str, Any]()
        if model.config.model_type != "whisper":
            return parameters
        if len(clip) > WHISPER_WINDOW_S * self._pipeline.feature_extractor.sampling_rate:
            parameters["return_timestamps"] = True  # whisper needs them to continue past its window
        if language and getattr(model.generation_config, "is_multilingual", False):
            if f"<|{language.lower()}|>" not in model.generation_config.lang_to_id:
                raise HTTPException(400, f"`language` must be a code such as 'en', not {language[:20]!r}")
            parameters["generate_kwargs"] = {"language": language.lower()}
        return parameters

"""The classes that serve Hugging Face models for embeddings and for reranking."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from cortexgrid_nb import serve
from cortexgrid_nb.servers.loading import ADAPTER_DIRECTORY, get_loading_options


def _load_model(model_type: Any, weights: Path, config: dict[str, str]) -> Any:
    options = get_loading_options(config)
    model = model_type(
        str(weights), trust_remote_code=options["trust_remote_code"], model_kwargs={"dtype": options["dtype"]}
    )
    if (weights / ADAPTER_DIRECTORY).is_dir():
        model.load_adapter(str(weights / ADAPTER_DIRECTORY))
    return model


class Embedder:
    """An embedding model."""

    def __init__(self, weights: Path, config: dict[str, str]) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = _load_model(SentenceTransformer, weights, config)

    @serve.embeddings
    @serve.batch(max_batch_size=128)
    def embed(self, texts: list[str]) -> Any:
        """Return the vector of a text."""
        return self._model.encode(texts, show_progress_bar=False)


class Reranker:
    """A cross-encoder."""

    def __init__(self, weights: Path, config: dict[str, str]) -> None:
        from sentence_transformers import CrossEncoder

        self._model = _load_model(CrossEncoder, weights, config)

    @serve.rerank
    @serve.batch
    def rerank(self, query: list[str], documents: list[list[str]]) -> list[list[float]]:
        """Return the relevance of each document to the query."""
        pairs = [(text, document) for text, group in zip(query, documents, strict=True) for document in group]
        scores = iter(self._model.predict(pairs, show_progress_bar=False).tolist() if pairs else ())
        return [list(itertools.islice(scores, len(group))) for group in documents]

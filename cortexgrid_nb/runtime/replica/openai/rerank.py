"""`/v1/rerank`, in the form that the clients of Cohere, Jina and vLLM share."""

from __future__ import annotations

import sys
import uuid
from typing import Any

from cortexgrid_nb.protocol.openai_fields import InvalidField, check_number
from cortexgrid_nb.runtime.replica.openai.call import Call
from cortexgrid_nb.runtime.replica.openai.embeddings import to_array


async def serve_rerank(call: Call) -> None:
    request = call.parse_body()
    if not isinstance(request.get("query"), str):
        raise InvalidField("query", "`query` must be a string")
    documents = _parse_documents(request.get("documents"))
    check_number("top_n", top_count := request.get("top_n", len(documents)), 1, sys.maxsize, is_integer=True)

    def parse_scores(result: Any) -> list[float]:
        array = to_array(result)
        if array.shape not in ((len(documents),), (len(documents), 1)) or array.dtype.kind not in "biuf":
            raise ValueError(f"a rerank method must return one number for each of its {len(documents)} documents")
        return list(array.astype(float).ravel().tolist())

    fields = call.select_fields(request | {"documents": documents}, ("top_n", "return_documents"))
    scores = await call.endpoint.handle_call(call.validate_fields(fields), parse_scores)
    ranking = sorted(range(len(documents)), key=lambda index: -scores[index])[:top_count]
    results = [{"index": index, "relevance_score": scores[index]} for index in ranking]
    if request.get("return_documents", True):
        results = [result | {"document": {"text": documents[result["index"]]}} for result in results]
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": call.model}
    await call.send_json(head | {"results": results, "usage": {"total_tokens": 0}})


def _parse_documents(value: Any) -> list[str]:
    texts: list[Any] = [d.get("text") if isinstance(d, dict) else d for d in value] if isinstance(value, list) else []
    if set(map(type, texts)) != {str}:
        raise InvalidField("documents", "`documents` must be a non-empty list of strings, or of objects with a `text`")
    return texts

"""`/v1/embeddings`."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from cortexgrid_nb.protocol.openai_fields import InvalidField
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.replica.http.map_calls import group_by_length, run_in_batches
from cortexgrid_nb.runtime.replica.http.results import to_json
from cortexgrid_nb.runtime.replica.openai.call import Call

MAX_TEXTS_PER_CALL = 256
"""For a method that is not batched. The model's other calls run between those of a larger request."""


def to_array(value: Any) -> Any:
    import numpy

    return numpy.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value)


async def serve_embeddings(call: Call) -> None:
    request, endpoint = call.parse_body(), call.endpoint
    texts, encoder = _parse_texts(request.get("input")), VectorEncoder(request)
    route_fields = ("input", "encoding_format", *(() if call.accepts_field("dimensions") else ("dimensions",)))
    fields = call.select_fields(request, route_fields)

    async def embed_text(text: str) -> Any:
        return await endpoint.handle_call(call.validate_fields(fields | {"texts": text}), encoder.encode_vector)

    async def embed_group(group: list[str]) -> Any:
        arguments = call.validate_fields(fields | {"texts": group})
        return await endpoint.handle_call(arguments, lambda result: encoder.encode_vectors(result, len(group)))

    if endpoint.batch_size:
        vectors = await run_in_batches(texts, embed_text, endpoint.batch_size)
    else:
        vectors = [b""] * len(texts)
        for indexes in group_by_length(texts, MAX_TEXTS_PER_CALL):
            for index, vector in zip(indexes, await embed_group([texts[index] for index in indexes]), strict=True):
                vectors[index] = vector
    call.record_usage(encoder.token_count)
    usage = {"prompt_tokens": encoder.token_count, "total_tokens": encoder.token_count}
    head = to_json({"object": "list", "model": call.model, "usage": usage})
    data = b",".join(b'{"object":"embedding","index":%d,"embedding":%b}' % entry for entry in enumerate(vectors))
    await asgi.send_response(call.send, 200, b'%b,"data":[%b]}' % (head[:-1], data))


class VectorEncoder:
    def __init__(self, request: dict[str, Any]) -> None:
        self.token_count = 0
        self._format, self._dimensions = request.get("encoding_format") or "float", request.get("dimensions")
        if self._format not in ("float", "base64"):
            raise InvalidField("encoding_format", f"encoding_format must be 'float' or 'base64', not {self._format!r}")

    def encode_vectors(self, result: Any, text_count: int) -> list[bytes]:
        vectors = self._record_usage(result, "embeddings")
        if isinstance(vectors, str | Mapping) or not hasattr(vectors, "__len__") or len(vectors) != text_count:
            raise ValueError(f"an embeddings method must return one vector for each of its {text_count} texts")
        return list(map(self.encode_vector, vectors))

    def encode_vector(self, result: Any) -> bytes:
        array = to_array(self._record_usage(result, "embedding"))
        if array.ndim != 1 or array.dtype.kind not in "biuf":
            raise TypeError(f"an embedding must be a vector of numbers; got shape {array.shape}, dtype {array.dtype}")
        if self._dimensions not in (None, len(array)):
            message = (
                f"this model's vectors have {len(array)} values, not `dimensions`={self._dimensions!r:.20}; omit it"
            )
            raise InvalidField("dimensions", message, "unsupported_parameter")
        return to_json(array) if self._format == "float" else b'"%b"' % base64.b64encode(array.astype("<f4").tobytes())

    def _record_usage(self, result: Any, key: str) -> Any:
        """Return the value under `key`, if `result` is a dict of that and `usage`."""
        if not isinstance(result, Mapping) or key not in result:
            return result
        usage = result.get("usage") or {}
        self.token_count += int(usage.get("prompt_tokens", usage.get("total_tokens", 0)))
        return result[key]


def _parse_texts(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list) and texts:
        if all(isinstance(text, str) for text in texts):
            return texts
        if all(isinstance(text, int | list) for text in texts):
            raise InvalidField(
                "input",
                "`input` holds token ids, which depend on OpenAI's tokenizer; send text. "
                "In LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
            )
    raise InvalidField("input", "`input` must be a string or a non-empty list of strings")

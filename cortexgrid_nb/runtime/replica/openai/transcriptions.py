"""`/v1/audio/transcriptions`."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from cortexgrid_nb.protocol.codec import Upload
from cortexgrid_nb.protocol.openai_fields import InvalidField
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.http import uploads
from cortexgrid_nb.runtime.replica.openai.call import EVENT_STREAM_HEADERS, Call, encode_event, to_invalid_field

JSON_FORMATS = ("json", "verbose_json", "diarized_json")


async def serve_transcriptions(call: Call) -> None:
    request = await asyncio.to_thread(_parse_form, call)
    response_format = request.get("response_format", "json")
    route_fields = ("stream", "response_format") if response_format in ("json", "text") else ("stream",)
    fields, converter = call.select_fields(request, route_fields), uploads.UploadConverter()
    try:
        try:
            arguments = await asyncio.to_thread(call.endpoint.arguments.from_values, fields, converter)
        except HTTPError as error:
            raise to_invalid_field(error) from None
        result = await call.endpoint.handle_call(arguments, _parse_result)
    finally:
        converter.remove_files()
    if str(request.get("stream")).lower() == "true":
        events = encode_event({"type": "transcript.text.delta", "delta": result["text"]})
        events += encode_event({"type": "transcript.text.done", "text": result["text"]})
        await call.send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS})
        await call.send({"type": "http.response.body", "body": events})
    elif response_format in JSON_FORMATS:
        await call.send_json(result)
    else:
        await asgi.send_response(call.send, 200, result["text"].encode(), "text/plain; charset=utf-8")


def _parse_form(call: Call) -> dict[str, Any]:
    content_type = asgi.get_header(call.scope, b"content-type")
    fields: dict[str, Any] = {}
    if content_type.lower().startswith(b"multipart/form-data"):
        for name, value in uploads.parse_form(call.body, content_type):
            if name.endswith("[]"):
                fields.setdefault(name.removesuffix("[]"), []).append(value)
            else:
                fields[name] = value
    if not isinstance(fields.get("file"), Upload):
        raise InvalidField("file", "send a multipart form with the audio as `file`, as with curl -F file=@clip.wav")
    if "temperature" in fields:
        try:
            fields["temperature"] = float(fields["temperature"])
        except (TypeError, ValueError):
            raise InvalidField("temperature", "`temperature` must be a number") from None
    return fields


def _parse_result(result: Any) -> dict[str, Any]:
    fields = {"text": result} if isinstance(result, str) else result
    if not isinstance(fields, Mapping) or not isinstance(fields.get("text"), str):
        raise TypeError(f"a transcription method must return a str, or a dict with `text`; got {result!r:.100}")
    return dict(fields)

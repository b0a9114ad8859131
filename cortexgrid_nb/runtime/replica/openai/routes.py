"""Dispatches OpenAI's routes to the methods that `cg.serve` has marked."""

from __future__ import annotations

from cortexgrid_nb.protocol import openai
from cortexgrid_nb.protocol.openai_fields import InvalidField
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica.openai.call import Call
from cortexgrid_nb.runtime.replica.openai.completions import serve_chat, serve_completions
from cortexgrid_nb.runtime.replica.openai.embeddings import serve_embeddings
from cortexgrid_nb.runtime.replica.openai.rerank import serve_rerank
from cortexgrid_nb.runtime.replica.openai.responses import serve_responses
from cortexgrid_nb.runtime.replica.openai.transcriptions import serve_transcriptions

HANDLERS = {
    openai.CHAT_PATH: serve_chat,
    openai.COMPLETIONS_PATH: serve_completions,
    openai.RESPONSES_PATH: serve_responses,
    openai.EMBEDDINGS_PATH: serve_embeddings,
    openai.RERANK_PATH: serve_rerank,
    openai.TRANSCRIPTIONS_PATH: serve_transcriptions,
}


async def serve_route(path: str, call: Call) -> None:
    try:
        await HANDLERS[path](call)
    except InvalidField as error:
        raise HTTPError(400, error.detail, param=error.param or None, code=error.code) from None


def format_missing_route_hint(path: str) -> str:
    decorators = [name for name, paths in openai.PATHS_BY_DECORATOR.items() if path in paths]
    return f"; mark a method with @cg.serve.{decorators[0]}" if decorators else ""

"""Decorators for a served class. They only mark it, so the class works unchanged in the notebook."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.replica_context import get_replica_context

if TYPE_CHECKING:
    from cortexgrid_nb.child_server import ChildServer

__all__ = [
    "batch",
    "chat",
    "concurrency",
    "embeddings",
    "health_check",
    "ingress",
    "on_resume",
    "on_stop",
    "on_suspend",
    "rerank",
    "start_server",
    "transcription",
]

APP_MARK = "__cortexgrid_app__"
BATCH_MARK = "__cortexgrid_batch__"
HOOK_MARK = "__cortexgrid_hook__"
OPENAI_MARK = "__cortexgrid_openai__"
THREADS_MARK = "__cortexgrid_threads__"


@overload
def batch[F: Callable[..., Any]](method: F, /) -> F: ...
@overload
def batch[F: Callable[..., Any]](
    *, max_batch_size: int = ..., batch_wait_timeout_s: float = ...
) -> Callable[[F], F]: ...
def batch(method: Any = None, /, *, max_batch_size: int = 32, batch_wait_timeout_s: float = 0.005) -> Any:
    """Combine concurrent calls into one. The method takes a list per parameter and returns one result each."""
    if method is not None and not callable(method):
        raise InvalidRequest(f"pass the size by keyword: @cg.serve.batch(max_batch_size={method!r})")
    if max_batch_size < 1:
        raise InvalidRequest(f"max_batch_size must be 1 or more, not {max_batch_size}")

    def mark[F: Callable[..., Any]](function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidRequest(f"{function.__qualname__} streams, so it cannot also be batched")
        setattr(function, BATCH_MARK, (max_batch_size, batch_wait_timeout_s))
        return function

    return mark if method is None else mark(method)


def chat[F: Callable[..., Any]](method: F, /) -> F:
    """Also serve `method(self, messages, ...)`, which returns or yields text, as `/v1/chat/completions`.

    It serves `/v1/responses` and `/v1/completions` too.
    """
    return _mark_openai_route(method, "chat", "messages")


def embeddings[F: Callable[..., Any]](method: F, /) -> F:
    """Also serve `method(self, texts, ...)`, which returns one vector for each text, as `/v1/embeddings`."""
    return _mark_openai_route(method, "embeddings", "texts")


def rerank[F: Callable[..., Any]](method: F, /) -> F:
    """Also serve `method(self, query, documents, ...)`, which returns one score for each document, as `/v1/rerank`."""
    return _mark_openai_route(method, "rerank", "query", "documents")


def transcription[F: Callable[..., Any]](method: F, /) -> F:
    """Also serve `method(self, file, ...)`, which returns text, as `/v1/audio/transcriptions`."""
    return _mark_openai_route(method, "transcription", "file")


def _mark_openai_route[F: Callable[..., Any]](method: F, kind: str, *parameters: str) -> F:
    code = getattr(inspect.unwrap(method), "__code__", None)
    for parameter in parameters:
        if code is None or parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            raise InvalidRequest(f"@cg.serve.{kind} takes a method that has a parameter named `{parameter}`")
    if kind != "chat" and (inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)):
        raise InvalidRequest(f"{method.__qualname__} must return its result, not yield it, under @cg.serve.{kind}")
    setattr(getattr(method, "__func__", method), OPENAI_MARK, kind)
    return method


def on_stop[F: Callable[..., Any]](method: F, /) -> F:
    """Call `method(self)` before the replica's process ends, after its last request."""
    return _mark_hook(method, "on_stop")


def on_suspend[F: Callable[..., Any]](method: F, /) -> F:
    """Call `method(self)` before a suspension, with no request in flight."""
    return _mark_hook(method, "on_suspend")


def on_resume[F: Callable[..., Any]](method: F, /) -> F:
    """Call `method(self)` after a resume, before the first request."""
    return _mark_hook(method, "on_resume")


def health_check[F: Callable[..., Any]](method: F, /) -> F:
    """Call `method(self)` every few seconds, and replace the replica if it raises or returns False."""
    return _mark_hook(method, "health_check")


def _mark_hook[F: Callable[..., Any]](method: F, kind: str) -> F:
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        raise InvalidRequest(f"@cg.serve.{kind} takes a method that needs no argument but `self`") from None
    setattr(method, HOOK_MARK, (*getattr(method, HOOK_MARK, ()), kind))
    return method


def start_server(
    command: str | Sequence[object], *, health_path: str | None = None, timeout: float = 600, pip: Sequence[str] = ()
) -> ChildServer:
    """Start a program that serves HTTP on `{port}` of 127.0.0.1, and return once it is healthy. The result has `url`.

    Without `health_path`, any response to `/health` below 500 will do. The replica is replaced if the program exits.
    In a replica, `pip` gives the program a virtual environment of its own with these packages.
    """
    from cortexgrid_nb.child_server import ChildServer

    variables = {}
    if pip and (context := get_replica_context()):
        root = context.create_environment([pip] if isinstance(pip, str) else pip)
        variables = {"VIRTUAL_ENV": str(root), "PATH": f"{root}/bin:{os.environ.get('PATH', '')}", "PYTHONPATH": ""}
    server = ChildServer(command, variables)
    server.wait_until_healthy(health_path, timeout)
    return server


def concurrency[C: type](threads: int) -> Callable[[C], C]:
    """Let this many plain `def` calls run at once in a replica. The class must then be thread-safe."""
    if not isinstance(threads, int) or threads < 1:
        raise InvalidRequest("concurrency takes a number of threads, as in @cg.serve.concurrency(4)")

    def mark(cls: C) -> C:
        setattr(cls, THREADS_MARK, threads)
        return cls

    return mark


def ingress[C: type](app: Any) -> Callable[[C], C]:
    """Serve the routes of this FastAPI application in place of one endpoint for each method."""
    if not hasattr(app, "router"):
        raise InvalidRequest("ingress takes a FastAPI application, as in @cg.serve.ingress(app)")

    def mark(cls: C) -> C:
        def is_superseded(route: Any) -> bool:
            owner, _, name = getattr(getattr(route, "endpoint", None), "__qualname__", "").rpartition(".")
            member = vars(cls).get(name, route)
            current = inspect.unwrap(getattr(member, "__func__", member))
            return owner == cls.__qualname__ and inspect.unwrap(route.endpoint) is not current

        # Running the class's cell again adds its routes a second time, and the first match would win.
        app.router.routes[:] = [route for route in app.router.routes if not is_superseded(route)]
        setattr(cls, APP_MARK, app)
        return cls

    return mark

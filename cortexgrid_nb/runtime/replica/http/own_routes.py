"""Binds the routes of a class's own FastAPI application to its instance."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from cortexgrid_nb.bundle.interface import is_stream
from cortexgrid_nb.bundle.values import get_route_arguments
from cortexgrid_nb.serve import APP_MARK


def bind_routes(instance: Any, cls: type, initialize_thread: Callable[[], None] | None) -> Any:
    """Return the FastAPI application of `cls`, with the routes that are its methods bound to `instance`.

    `initialize_thread` runs before each plain `def` method, which FastAPI calls on a thread of its own pool.
    """
    app = getattr(cls, APP_MARK)
    methods = [member for base in cls.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    unwrapped_methods = {inspect.unwrap(method) for method in methods}

    def bind_router(router: Any) -> None:
        for route in router.routes:
            if hasattr(route, "original_router"):
                bind_router(route.original_router)
            elif (
                inspect.isfunction(getattr(route, "endpoint", None))
                and inspect.unwrap(route.endpoint) in unwrapped_methods
            ):
                endpoint = _prepend_call(initialize_thread, route.endpoint) if initialize_thread else route.endpoint
                route.__init__(**get_route_arguments(route) | {"endpoint": endpoint.__get__(instance)})

    bind_router(app.router)
    return app


def _prepend_call(initialize: Callable[[], None], function: Any) -> Any:
    if inspect.iscoroutinefunction(function) or is_stream(function):
        return function

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        initialize()
        return function(*args, **kwargs)

    return call_function

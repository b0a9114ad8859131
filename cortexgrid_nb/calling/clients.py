"""A deployed model's endpoints as Python methods."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from cortexgrid_nb.calling.call_body import encode_streamed_call
from cortexgrid_nb.calling.examples import record_example
from cortexgrid_nb.calling.exchange import Exchange, Target
from cortexgrid_nb.calling.jobs import Job
from cortexgrid_nb.calling.mapping import DEFAULT_CONCURRENCY, MapPlan, run_async_map, run_map
from cortexgrid_nb.calling.transports import SyncTransport, send_async
from cortexgrid_nb.calling.url_target import create_url_target
from cortexgrid_nb.errors import CortexGridError, InvalidRequest

if TYPE_CHECKING:
    from cortexgrid_nb.bundle.manifest import Endpoint


class Reference(NamedTuple):
    """What a bundle stores in place of a Deployment, a client or a method. It holds no key and no address."""

    name: str
    kind: str = "deployment"
    """Or "client" or "async_client"."""
    timeout: float | None = None
    method: str = ""


class _UnquotedText(str):
    """A string that a signature displays without quotes."""

    __repr__ = str.__str__


class _Method:
    def __init__(self, client: _BaseClient, name: str) -> None:
        self._client, self.__name__ = client, name
        self.__doc__ = client._endpoints[name].doc if name in client._endpoints else None

    @property
    def __signature__(self) -> inspect.Signature:
        """As deployed now, which may be newer than when the method was looked up."""
        empty, endpoint = inspect.Parameter.empty, self._client._refresh_endpoints().get(self.__name__)
        if endpoint is None:
            raise AttributeError("__signature__")
        parameters = [
            inspect.Parameter(
                name,
                getattr(inspect.Parameter, kind),
                default=_UnquotedText("...") if optional else empty,
                annotation=_UnquotedText(annotation) if annotation else empty,
            )
            for name, kind, optional, annotation in endpoint.parameters
        ]
        return inspect.Signature(parameters)

    def _create_exchange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange:
        return Exchange(self._client._target, self.__name__, encode_streamed_call(self.__name__, args, kwargs))

    def _create_job_exchange(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange:
        exchange = self._create_exchange(args, kwargs)
        exchange.is_job = True
        return exchange

    def __cortexgrid_reference__(self) -> Reference | None:
        reference = self._client.__cortexgrid_reference__()
        return reference and reference._replace(method=self.__name__)

    def __repr__(self) -> str:
        return f"<endpoint {self._client._target.name}/{self.__name__}>"


class SyncMethod(_Method):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._client._transport.send(exchange := self._create_exchange(args, kwargs))
        if isinstance(exchange.body, bytes):
            record_example(exchange.target.name, self.__name__, exchange.body)
        return result

    def submit(self, /, *args: Any, **kwargs: Any) -> Job:
        """Store the call, and return its `Job`. It runs even if this process exits."""
        response = self._client._transport.send(exchange := self._create_job_exchange(args, kwargs))
        return Job.from_response(response, exchange.target.address)

    def map(
        self,
        /,
        *iterables: Iterable[Any],
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool = True,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> Generator[Any]:
        """Yield the result for each item, in order, with at most `concurrency` requests in flight.

        Each iterable fills one positional parameter, and `kwargs` go to every call.
        With `return_exceptions`, an item that fails yields its exception, and the others still run.
        """
        plan = MapPlan(self._client._target, self.__name__, iterables, kwargs, concurrency, return_exceptions)
        return run_map(plan, self._client._transport, progress)


class AsyncMethod(_Method):
    def __call__(self, /, *args: Any, **kwargs: Any) -> AsyncCall:
        return AsyncCall(send_async(self._create_exchange(args, kwargs)))

    async def submit(self, /, *args: Any, **kwargs: Any) -> Job:
        """The same as the synchronous client's `submit`. The methods of the `Job` block."""
        response = await send_async(exchange := self._create_job_exchange(args, kwargs))
        return Job.from_response(response, exchange.target.address)

    def map(
        self,
        /,
        *iterables: Iterable[Any],
        concurrency: int = DEFAULT_CONCURRENCY,
        progress: bool = True,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> AsyncGenerator[Any]:
        """The same as the synchronous client's `map`, for `async for`."""
        return run_async_map(
            MapPlan(self._client._target, self.__name__, iterables, kwargs, concurrency, return_exceptions), progress
        )


class AsyncCall(Coroutine[Any, Any, Any]):
    """A coroutine that `async for` can also iterate, if the method streams."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._coroutine.throw(*arguments)

    def close(self) -> None:
        self._coroutine.close()

    async def __aiter__(self) -> AsyncIterator[Any]:
        stream = await self._coroutine
        if not isinstance(stream, AsyncGenerator):
            raise InvalidRequest("the method returned one result and not a stream; use `await`, not `async for`")
        async with contextlib.aclosing(stream):
            async for item in stream:
                yield item


class _BaseClient:
    """Every attribute is an endpoint, so a client keeps its own names private."""

    _kind: ClassVar[str]
    _method_type: ClassVar[type[_Method]]

    def __init__(self, url: str, key: str | None = None, timeout: float | None = None) -> None:
        """Call the model at `url` with no access to the grid's store. `timeout` is in seconds; None waits."""
        self._bind_target(create_url_target(url, key, timeout))

    @classmethod
    def _from_target(cls, target: Target) -> Self:
        client = cls.__new__(cls)
        client._bind_target(target)
        return client

    def _bind_target(self, target: Target) -> None:
        self._target, self._transport = target, SyncTransport()
        self._endpoints: dict[str, Endpoint] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._target.list_endpoints and name not in self._endpoints and name not in self._refresh_endpoints():
            names = ", ".join(self._endpoints) or "none; call a class's own routes with `url` and `headers`"
            raise AttributeError(f"the model has no endpoint {name!r}; its endpoints: {names}")
        return self._method_type(self, name)

    def __dir__(self) -> list[str]:
        with contextlib.suppress(CortexGridError):
            self._refresh_endpoints()
        return list(self._endpoints)

    def __repr__(self) -> str:
        return f"<{self._kind} for {self._target.name}>"

    def __reduce__(self) -> Any:
        raise TypeError("a model's client holds a connection and a key")

    def __cortexgrid_reference__(self) -> Reference | None:
        target = self._target
        return Reference(target.name, self._kind, target.timeout) if target.is_on_grid else None

    def _refresh_endpoints(self) -> dict[str, Endpoint]:
        if self._target.list_endpoints:
            self._endpoints = {endpoint.name: endpoint for endpoint in self._target.list_endpoints()}
        return self._endpoints


class Client(_BaseClient):
    """A model's endpoints as methods."""

    _kind, _method_type = "client", SyncMethod


class AsyncClient(_BaseClient):
    """A model's endpoints as methods to `await`, or to iterate with `async for` if they stream."""

    _kind, _method_type = "async_client", AsyncMethod

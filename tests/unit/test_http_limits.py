"""The limits of the gateway and of a replica's server, with no cluster behind them."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.access import ModelAccess
from cortexgrid_nb.runtime.backend import SystemClock
from cortexgrid_nb.runtime.bodies import MAX_HELD_BYTES
from cortexgrid_nb.runtime.gateway.app import Gateway
from cortexgrid_nb.runtime.messages import MAX_QUEUED_REQUESTS, CatalogEntry, Outage
from cortexgrid_nb.runtime.replica.http.server import ReplicaServer
from cortexgrid_nb.runtime.replica.state_machine import Handling

REF = ModelRef("a", "b", "c")
RELEASE = SimpleNamespace(public=True, request_timeout=None, openai_paths=(), version=1, cors=(), app_cors=None)


async def send_request(app, path="/run", method="POST", incoming=None):
    scope = {"type": "http", "method": method, "path": REF.route + path, "headers": [], "query_string": b""}
    incoming, messages = incoming or asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": b""})

    async def send(message):
        messages.append(message)

    await app(scope, incoming.get, send)
    return messages[0]["status"], messages[1]["body"].decode()


@pytest.fixture
def gateway():
    """Its one model never starts."""
    gateway = Gateway(None, SystemClock(), None, None)
    gateway.queue.catalog[str(REF)] = CatalogEntry(
        ref=REF, owner="", release=RELEASE, access=ModelAccess(), is_routed=False, failure="", outage=Outage()
    )
    return gateway


def test_gateway_reads_only_the_start_of_a_waiting_body(gateway):
    async def run():
        incoming = asyncio.Queue()
        for _ in range(10):
            incoming.put_nowait({"type": "http.request", "body": bytes(MAX_HELD_BYTES), "more_body": True})
        request = asyncio.create_task(send_request(gateway, incoming=incoming))
        for _ in range(100):
            await asyncio.sleep(0)
        assert (request.done(), incoming.qsize()) == (False, 10)

    asyncio.run(run())


def test_gateway_refuses_requests_beyond_the_queue_limit(gateway):
    async def run():
        queued = [asyncio.create_task(send_request(gateway)) for _ in range(MAX_QUEUED_REQUESTS)]
        await asyncio.sleep(0)
        status, body = await send_request(gateway)
        assert (status, "2000 requests are already waiting" in body) == (503, True)
        assert not any(request.done() for request in queued)

    asyncio.run(run())


def test_replica_refuses_requests_beyond_the_queue_limit_and_serves_the_rest():
    async def run():
        may_respond, admission = asyncio.Event(), asyncio.Event()

        async def respond(scope, receive, send):
            await may_respond.wait()
            await asgi.send_response(send, 200, b"")

        admission.set()
        server = ReplicaServer(REF, lambda: False, lambda: None)
        server.runner = SimpleNamespace(app=respond, state={}, release=RELEASE, admission=admission)
        server.set_handling(Handling.SERVE)
        queued = [asyncio.create_task(send_request(server)) for _ in range(MAX_QUEUED_REQUESTS)]
        await asyncio.sleep(0)
        status, body = await send_request(server)
        assert (status, "2000 requests are already waiting" in body) == (503, True)
        may_respond.set()
        assert {status for status, _ in await asyncio.gather(*queued)} == {200}

    asyncio.run(run())


@pytest.mark.timeout(20)
def test_body_of_many_chunks_is_read_in_linear_time():
    """Summing all earlier chunks for each one would take hours."""
    messages = iter([{"type": "http.request", "body": b"x", "more_body": True}] * 500_000 + [{"type": "http.request"}])

    async def receive():
        return next(messages)

    assert len(asyncio.run(asgi.read_body({"headers": []}, receive))) == 500_000


def test_docs_page_pins_every_external_file(gateway):
    _, page = asyncio.run(send_request(gateway, "/docs", method="GET"))
    tags = re.findall(r"<[^>]*https://[^>]*>", page)
    assert len(tags) == 2
    assert all(re.search(r'@\d+\.\d+\.\d+/.* integrity="sha384-[\w+/]{64}"', tag) for tag in tags)

"""The limits of the gateway and of a replica's server, with no cluster behind them."""

import asyncio
import re
from types import SimpleNamespace

import pytest

from cortexgrid_nb.records import ModelRef
from cortexgrid_nb.runtime import asgi
from cortexgrid_nb.runtime.gateway import app as gateway_app
from cortexgrid_nb.runtime.messages import MAX_QUEUED_REQUESTS, Admission, AdmissionStatus
from cortexgrid_nb.runtime.replica.http.server import Handling, ReplicaServer

REF = ModelRef("a", "b", "c")


async def send_request(app, path="/run", body=b"", method="POST"):
    scope = {"type": "http", "method": method, "path": REF.route + path, "headers": [], "query_string": b""}
    incoming, messages = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        messages.append(message)

    await app(scope, incoming.get, send)
    return messages[0]["status"], messages[1]["body"].decode()


@pytest.fixture
def gateway():
    async def keep_waiting(method, *arguments):
        await asyncio.sleep(0)
        return Admission(AdmissionStatus.WAIT)

    gateway = gateway_app.Gateway()
    gateway._controller = SimpleNamespace(call=keep_waiting)
    return gateway


def test_gateway_bounds_queued_bytes_and_releases_them(gateway, monkeypatch):
    monkeypatch.setattr(gateway_app, "MAX_QUEUED_BYTES", 2500)

    async def run():
        for _ in range(2):
            requests = [asyncio.create_task(send_request(gateway, body=b"x" * 1000)) for _ in range(3)]
            (rejected,), waiting = await asyncio.wait(requests, timeout=10, return_when=asyncio.FIRST_COMPLETED)
            assert (rejected, rejected.result()[0]) == (requests[2], 503)
            for request in waiting:
                request.cancel()
            await asyncio.wait(waiting)

    asyncio.run(run())


def test_replica_rejects_requests_beyond_queue_limit_and_serves_the_rest():
    async def respond(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b""})

    async def run():
        server = ReplicaServer(REF, lambda: False, lambda: None)
        server.runner = SimpleNamespace(
            app=respond,
            state={},
            release=SimpleNamespace(public=True, request_timeout=None, openai_paths=(), version=1),
        )
        queued = [asyncio.create_task(send_request(server)) for _ in range(MAX_QUEUED_REQUESTS)]
        await asyncio.sleep(0)
        status, body = await send_request(server)
        assert (status, "2000 requests are already waiting" in body) == (503, True)
        server.set_handling(Handling.SERVE)
        assert {status for status, _ in await asyncio.gather(*queued)} == {200}

    asyncio.run(run())


@pytest.mark.timeout(20)
def test_body_of_many_chunks_is_read_in_linear_time():
    """Summing all earlier chunks for each one would take hours."""
    messages = iter([{"type": "http.request", "body": b"x", "more_body": True}] * 500_000 + [{"type": "http.request"}])

    async def receive():
        return next(messages)

    assert len(asyncio.run(asgi.read_body({"headers": []}, receive))) == 500_000


@pytest.mark.timeout(30)
def test_gateway_readmits_request_that_no_replica_accepts(gateway, monkeypatch):
    statuses = [AdmissionStatus.WAIT, AdmissionStatus.FORWARD, AdmissionStatus.WAIT, AdmissionStatus.NOT_FOUND]

    async def call_controller(method, *arguments):
        return Admission(statuses.pop(0), "undeployed") if method.__name__ == "admit_request" else None

    gateway._controller.call = call_controller
    monkeypatch.setattr(gateway_app, "READMISSION_INTERVAL_S", 0.01)
    monkeypatch.setattr(gateway_app, "forward_request", lambda *arguments: asyncio.Future())
    status_code, body = asyncio.run(send_request(gateway))
    assert (statuses, status_code) == ([], 404)
    assert "undeployed" in body


def test_docs_page_pins_every_external_file(gateway):
    _, page = asyncio.run(send_request(gateway, "/docs", method="GET"))
    tags = re.findall(r"<[^>]*https://[^>]*>", page)
    assert len(tags) == 2
    assert all(re.search(r'@\d+\.\d+\.\d+/.* integrity="sha384-[\w+/]{64}"', tag) for tag in tags)

"""Transfers through a proxy that truncates responses and stalls requests."""

import contextlib
import hashlib
import io
import os
import socket
import socketserver
import threading
import time
import uuid
from urllib.parse import urlsplit

import pytest

from cortexgrid_nb.store.store import Store


class FaultyProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    truncations_left = 0
    """This many connections are closed after 1.5 MiB of responses."""
    stall_s = 0
    """Every connection pauses once for this long, after 1 MiB of requests."""


class ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream, contextlib.suppress(OSError):
            threading.Thread(target=self.forward_requests, args=(upstream,), daemon=True).start()
            byte_count = 0
            while data := upstream.recv(2**16):
                byte_count += len(data)
                if byte_count > 1.5 * 2**20 and self.server.truncations_left > 0:
                    self.server.truncations_left -= 1
                    return
                self.request.sendall(data)

    def forward_requests(self, upstream):
        byte_count, stall_s = 0, self.server.stall_s
        with contextlib.suppress(OSError):
            while data := self.request.recv(2**16):
                byte_count += len(data)
                if byte_count > 2**20:
                    time.sleep(stall_s)
                    stall_s = 0
                upstream.sendall(data)


@pytest.fixture
def proxy(s3, monkeypatch):
    with FaultyProxy(("127.0.0.1", 0), ProxyHandler) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        server.upstream = ("127.0.0.1", urlsplit(s3.url).port)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = s3.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_address[1]}"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def put_random_blob(size):
    store, data = Store(f"s3://models/{uuid.uuid4().hex}"), os.urandom(size)
    digest = hashlib.sha256(data).hexdigest()
    store.put_blob(digest, io.BytesIO(data), size, lambda _: None)
    return store, digest, data


@pytest.mark.parametrize("size_is_known", [True, False])
def test_download_resumes_truncated_body(proxy, size_is_known):
    store, digest, data = put_random_blob(20 * 2**20)
    proxy.truncations_left = 3
    store.get_blob(digest, target := io.BytesIO(), len(data) if size_is_known else 0)
    assert target.getvalue() == data
    assert proxy.truncations_left <= 0


def test_upload_survives_stall(proxy):
    proxy.stall_s = 5.5
    store, digest, data = put_random_blob(9 * 2**20)
    store.get_blob(digest, target := io.BytesIO(), len(data))
    assert target.getvalue() == data

"""A caller's disconnect cancels its call, on every path that a request can take."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

from support import wait_until

WAITER = """
    import asyncio
    class Waiter:
        def __init__(self):
            self.active_count = 0
        @cg.serve.chat
        async def chat(self, messages):
            self.active_count += 1
            try:
                await asyncio.Future()
            finally:
                self.active_count -= 1
        async def get_active_count(self):
            return self.active_count
"""


@contextlib.contextmanager
def open_request(url, headers, body):
    """Send the body only once the server asks for it, so that the proxy reads it apart from the headers."""
    address = urlsplit(url)
    headers = headers | {"Host": address.netloc, "Content-Length": len(body), "Expect": "100-continue"}
    lines = [f"POST {address.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "\r\n"]
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall("\r\n".join(lines).encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        yield


def test_disconnect_cancels_call_whose_body_follows_its_headers(grid, nb):
    served = nb.serve("waiter", WAITER)

    def check_cancellation(base_url, content_size):
        body = json.dumps({"model": "waiter", "messages": [{"role": "user", "content": "a" * content_size}]})
        with open_request(f"{base_url}/chat/completions", served.headers, body.encode()):
            wait_until(served.client.get_active_count)
        wait_until(lambda: not served.client.get_active_count(), 30, lambda: f"{base_url}, {content_size} bytes")

    for base_url in (f"{served.url}/v1", grid.openai_url):
        for content_size in (1, 50_000, 2**22):
            check_cancellation(base_url, content_size)
    for unload in (False, True):
        served.pause(unload=unload)
        check_cancellation(f"{served.url}/v1", 1)

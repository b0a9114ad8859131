"""This process's last small call of each endpoint, which the panels show as a working example."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cortexgrid_nb.protocol import codec

if TYPE_CHECKING:
    from cortexgrid_nb.bundle.manifest import Endpoint

MAX_EXAMPLE_BYTES = 16 * 1024

_bodies: dict[tuple[str, str], bytes] = {}


def record_example(model_name: str, method_name: str, body: bytes) -> None:
    if len(body) <= MAX_EXAMPLE_BYTES:
        _bodies[model_name, method_name] = body


def find_example(model_name: str, endpoint: Endpoint) -> dict[str, Any]:
    """Return the arguments by parameter name; none if the endpoint has not been called successfully."""
    if (body := _bodies.get((model_name, endpoint.name))) is None:
        return {}
    args, kwargs = codec.unpack(body)
    return dict(zip((name for name, *_ in endpoint.parameters), args, strict=False)) | dict(kwargs)

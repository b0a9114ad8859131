"""The limit: an ASGI handler that checks nothing and parses nothing."""

import uvicorn
from model import PORT


async def app(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"1")]})
    await send({"type": "http.response.body", "body": b"1"})


uvicorn.run(app, port=PORT, access_log=False, lifespan="off")

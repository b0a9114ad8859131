"""The paths at which `grid.openai_url` reaches a class that has its own routes."""

import pytest

from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.protocol import openai


@pytest.mark.parametrize(
    ("decorator", "setup", "expected_paths"),
    [
        ('app.post("/v1/chat/completions")', "", (openai.CHAT_PATH,)),
        ('router.post("/embeddings")', 'app.include_router(router, prefix="/v1")', (openai.EMBEDDINGS_PATH,)),
        ('app.post("/v1/audio/speech")', "", ("/v1/audio/speech",)),
        ('app.post("/v1/{path:path}")', "", openai.POST_PATHS),
        ('app.get("/v1/embeddings")', "", ()),
        ('app.post("/{name}/{action}")', "", ()),
    ],
)
def test_own_v1_routes_are_openai_paths(nb, decorator, setup, expected_paths):
    cls = nb.define_class(f"""
        from fastapi import APIRouter, FastAPI
        app, router = FastAPI(), APIRouter()
        @cg.serve.ingress(app)
        class Model:
            @{decorator}
            def respond(self):
                return 1
        {setup}
    """)
    assert build_bundle(cls).manifest.openai_paths == expected_paths

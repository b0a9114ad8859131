"""Times `map` against one local batched call, and OpenAI's route against the method's own stream."""

import json
import os
import random
import statistics
import time
import timeit
from unittest import mock

from support import Notebook
from support.real_models import EMBEDDING_MODEL, download_model

import cortexgrid_nb as cg
from cortexgrid_nb.local import control
from cortexgrid_nb.local.home import Home
from cortexgrid_nb.protocol.sessions import create_session

TEXT_COUNT, MAP_RUN_COUNT = 2000, 3
TOKEN_COUNT, STREAM_RUN_COUNT = 20, 40
EMBEDDER_CELL = """
    from sentence_transformers import SentenceTransformer
    class Embedder:
        def __init__(self, weights):
            self.model = SentenceTransformer(str(weights), device="cpu")
        @cg.serve.batch
        def embed(self, texts: list[str]):
            return self.model.encode(texts)
"""
CLOCK_CELL = """
    import time
    class Clock:
        @cg.serve.chat
        def chat(self, messages, max_tokens: int):
            for _ in range(max_tokens):
                yield repr(time.monotonic())
                time.sleep(0.005)
"""


def measure_map(notebook):
    weights, rng = download_model(EMBEDDING_MODEL), random.Random(0)
    words = ["the", "model", "reads", "a", "long", "report", "about", "rivers", "prices", "and", "music", "today"]
    texts = [" ".join(rng.choices(words, k=rng.randint(5, 60))) for _ in range(TEXT_COUNT)]
    served = notebook.serve(f"embedder --weights {weights}", EMBEDDER_CELL)
    local = notebook["Embedder"](weights)
    calls = {
        "one local batched call": local.embed,
        "`map`": lambda items: list(served.client.embed.map(items, progress=False)),
    }
    rates = {side: [] for side in calls}
    for call in calls.values():
        call(texts[:64])
    for _ in range(MAP_RUN_COUNT):
        for side, call in calls.items():
            rates[side].append(TEXT_COUNT / timeit.timeit(lambda call=call: call(texts), number=1))
    served.undeploy()
    for side, values in rates.items():
        yield "map", side, f"MiniLM: texts a second, of {TEXT_COUNT:,}", values


def measure_streams(notebook):
    """Each token is the time at which the method yielded it, so its delay is measured directly."""
    served = notebook.serve("clock", CLOCK_CELL)
    session, headers = create_session(served.url), served.headers
    arguments = {"messages": [{"role": "user", "content": ""}], "max_tokens": TOKEN_COUNT}
    request = arguments | {"model": "clock", "stream": True}
    routes = {
        "the method's own stream": (f"{served.url}/chat", arguments),
        "the model's OpenAI route": (f"{served.url}/v1/chat/completions", request),
        "`grid.openai_url`": (f"{served.grid.openai_url}/chat/completions", request),
    }
    for side, (url, body) in routes.items():
        first_delays, token_delays = [], []
        for _ in range(STREAM_RUN_COUNT):
            started_at, arrivals = time.monotonic(), []
            for line in session.post(url, json=body, headers=headers, stream=True).iter_lines(None):
                if line.startswith(b'"'):
                    arrivals.append((time.monotonic(), float(json.loads(line))))
                elif b'"content"' in line:
                    arrivals.append((time.monotonic(), float(json.loads(line[6:])["choices"][0]["delta"]["content"])))
            assert len(arrivals) == TOKEN_COUNT
            first_delays.append(arrivals[0][0] - started_at)
            token_delays.append(statistics.median(received_at - sent_at for received_at, sent_at in arrivals[1:]))
        yield "chat", side, "from the request to the first token", first_delays[1:]
        yield "chat", side, "from a later `yield` to its token's arrival", token_delays[1:]


def measure_calls(directory):
    home = Home(directory / "home")
    with mock.patch.dict(os.environ, CORTEXGRID_HOME=str(home.path)), Notebook(directory / "notebook") as notebook:
        try:
            cg.connect(simulate=[12])
            for measure in (measure_streams, measure_map):
                yield from measure(notebook)
        finally:
            control.stop_grid(home)

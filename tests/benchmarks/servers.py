"""The peers that are a script and a process."""

import contextlib
import os
import sys
import time
from pathlib import Path

import requests
from load import SENTENCE, measure_batched_rate, measure_trivial_rate
from support import wait_until
from support.real_models import EMBEDDING_MODEL, download_model
from support.servers import Server

from cortexgrid_nb.runtime.ports import find_free_port

SCRIPTS = {"FastAPI": "fastapi_app", "LitServe": "litserve_app", "BentoML": "bentoml_app", "bare ASGI": "bare_app"}
HEADERS = {"Authorization": "Bearer key", "X-API-Key": "key"}


def is_predicting(url, argument):
    with contextlib.suppress(requests.ConnectionError):
        return requests.post(url, json={"x": argument}, headers=HEADERS).ok
    return False


def measure_peer(name, directory):
    script, is_limit = Path(__file__).parent / "peers" / f"{SCRIPTS[name]}.py", name == "bare ASGI"
    for model in ["trivial"] if is_limit else ["trivial", "MiniLM"]:
        port, argument = find_free_port(), 1
        variables = {"PORT": str(port), "BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(directory / "bentoml")}
        if model == "MiniLM":
            variables["MODEL_DIRECTORY"] = download_model(EMBEDDING_MODEL)
            argument = [SENTENCE] if name == "BentoML" else SENTENCE
        url, started_at = f"http://127.0.0.1:{port}/predict", time.perf_counter()
        with Server([sys.executable, script], directory, url, os.environ | variables):
            wait_until(lambda url=url, argument=argument: is_predicting(url, argument))
            if not is_limit:
                start_s = time.perf_counter() - started_at
                yield "peers", name, f"{model}: a new model, to its first response", [start_s]
            if model == "trivial":
                yield "peers", name, *measure_trivial_rate(url, HEADERS["Authorization"])
            else:
                yield "peers", name, *measure_batched_rate(url, HEADERS["Authorization"], argument)

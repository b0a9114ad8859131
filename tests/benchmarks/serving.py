"""What a notebook user waits for. Each cell runs in a real kernel, and is timed from outside it."""

import contextlib
import itertools
import os
import time
import timeit
from typing import NamedTuple
from unittest import mock

from load import measure_batched_rate, measure_trivial_rate
from support import Kernel, wait_until
from support.real_models import EMBEDDING_MODEL, download_model
from support.servers import S3, RayHead

from cortexgrid_nb.local import cluster, control
from cortexgrid_nb.local.home import Home


class Model(NamedTuple):
    earlier_cell: str
    init: str
    body: str
    argument: str
    run_count: int


MODELS = {
    "trivial": Model("pass", "pass", "x", "1", 4),
    "MiniLM": Model(
        "from sentence_transformers import SentenceTransformer",
        "self.model = SentenceTransformer(str(weights), device='cpu')",
        "self.model.encode(x).tolist()",
        "'A sentence to embed.'",
        2,
    ),
}
GRID_CELL = """%%cortexgrid_serve {name} --as {name} {options}
class Model:
    def __init__(self, weights=None):
        {init}
    def predict(self, x):
        return [{edit}, {body}]
    def total(self, x: np.ndarray):
        return float(x.sum())
    @cg.serve.batch
    def embed(self, x: list[str]):
        return self.model.encode(x)
"""
# `serve.run` would poll the application's status once a second.
SERVE_CELL = """app = FastAPI()
@serve.deployment(graceful_shutdown_wait_loop_s=0.01, logging_config={{"enable_access_log": False}},
                  max_ongoing_requests=100, ray_actor_options={{"num_cpus": os.cpu_count() / 4}}, {options})
@serve.ingress(app)
class Model:
    def __init__(self, weights):
        {init}
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(os.cpu_count())
    @app.post("/predict")
    async def predict(self, request: Request):
        assert request.headers["authorization"] == "Bearer key"
        x = (await request.json())["x"]
        return JSONResponse([{edit}, {body}])
    @app.post("/total")
    async def total(self, request: Request):
        return float(np.array((await request.json())["x"], "float32").sum())
    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.002)
    async def encode(self, texts):
        return (await asyncio.to_thread(self.model.encode, texts)).tolist()
    @app.post("/embed")
    async def embed(self, request: Request):
        assert request.headers["authorization"] == "Bearer key"
        return JSONResponse(await self.encode((await request.json())["x"]))
serve.run_many([serve.RunTarget(Model.bind(directory), "{name}", "/{name}")], wait_for_applications_running=False)
"""
SCALE_TO_ZERO = """autoscaling_config={"min_replicas": 0, "initial_replicas": 1, "upscale_delay_s": 0,
    "downscale_delay_s": 1, "metrics_interval_s": 0.1, "look_back_period_s": 0.2}"""
HAPROXY_VARIABLES = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
}
PAUSE_BETWEEN_CELLS_S = 1.5
"""A person takes longer, so background work of the previous cell has finished."""
_edits = itertools.count()


class Side:
    """One way to serve, driven through a kernel."""

    def __init__(self, kernel):
        self.kernel = kernel
        kernel.run(f"import numpy as np, timeit\ndirectory = {download_model(EMBEDDING_MODEL)!r}")
        kernel.run("array = np.random.rand(10 * 2**18).astype('f4')")

    def time_cell(self, cell):
        return timeit.timeit(lambda: self.kernel.run(cell, browser=True), number=1)

    def time_deploy(self, name, model_name, options=""):
        """The time from running the cell to having this version's response."""
        model, edit = MODELS[model_name], next(_edits)
        cell = self.format_cell(model_name, name=name, init=model.init, body=model.body, edit=edit, options=options)
        time.sleep(PAUSE_BETWEEN_CELLS_S)
        return self.time_cell(cell) + self.time_cell(self.format_check(name, model.argument, edit))

    def measure_waits(self):
        for name, model in MODELS.items():
            self.kernel.run(model.earlier_cell)
            times = []
            for index in range(model.run_count + 1):
                if index:
                    self.remove_model(f"m{index - 1}")
                times.append(self.time_deploy(f"m{index}", name))
            last = f"m{model.run_count}"
            yield f"{name}: a kernel's first deploy", times[:1]
            yield f"{name}: a new model, to its first response", times[1:]
            yield f"{name}: edit a method, to the new response", [self.time_deploy(last, name) for _ in times[1:]]
            if name == "trivial":
                yield from self.measure_calls(last)
            yield self.measure_rate(last, name)
            self.remove_model(last)
            yield from self.measure_resumes(name)

    def measure_calls(self, name):
        for description, call, count in [
            ("one small call", self.format_call(name, "predict", "1"), 200),
            ("one call with a 10 MiB array", self.format_call(name, "total", self.array_expression), 1),
        ]:
            times = self.kernel.value(f"timeit.repeat(lambda: {call}, number={count}, repeat=3)")
            yield description, [total_s / count for total_s in times[1:]]

    def measure_rate(self, name, model_name):
        url, authorization = self.get_address(name)
        if model_name == "trivial":
            return measure_trivial_rate(f"{url}/predict", authorization)
        return measure_batched_rate(f"{url}/embed", authorization)


class ServeSide(Side):
    array_expression = "array.tolist()"

    def format_cell(self, _model_name, **parts):
        return SERVE_CELL.format(**parts)

    def format_call(self, name, method, argument):
        return f"session.post(url + '/{name}/{method}', json={{'x': {argument}}}).json()"

    def format_check(self, name, argument, edit):
        request = f"session.post(url + '/{name}/predict', json={{'x': {argument}}})"
        return f"while not (response := {request}).ok or response.json()[0] != {edit}: time.sleep(0.02)"

    def get_address(self, name):
        return f"{self.kernel.value('url')}/{name}", "Bearer key"

    def remove_model(self, name):
        self.kernel.run(f"serve.delete({name!r})")

    def measure_resumes(self, model_name):
        """The start alone: plain Serve has nothing that preempts."""
        self.time_deploy("a", model_name, SCALE_TO_ZERO)
        times, model = [], MODELS[model_name]
        for _ in range(model.run_count):
            replicas = "serve.status().applications['a'].deployments['Model'].replica_states"
            wait_until(lambda replicas=replicas: self.kernel.value(f"not {replicas}"))
            time.sleep(1)
            times.append(self.time_cell(self.format_call("a", "predict", model.argument)))
        self.remove_model("a")
        yield f"{model_name}: a request to a paused model", times
        yield f"{model_name}: a request to an unloaded model", times


class GridSide(Side):
    array_expression = "array"

    def __init__(self, kernel):
        super().__init__(kernel)
        kernel.run("""
            def unload(model):  # in a baseline without suspension, `pause` always unloads
                model.pause(**{"unload": True} if "unload" in model.pause.__code__.co_varnames else {})
        """)

    def format_cell(self, model_name, options, **parts):
        weights = "--weights $directory" if model_name == "MiniLM" else ""
        return GRID_CELL.format(options=f"--vram-gb 20 {weights} {options}", **parts)

    def format_call(self, name, method, argument):
        return f"{name}.client.{method}({argument})"

    def format_check(self, name, argument, edit):
        return f"assert {name}.client.predict({argument})[0] == {edit}"

    def get_address(self, name):
        return self.kernel.value(f"{name}.url, {name}.headers['Authorization']")

    def remove_model(self, name):
        self.kernel.run(f"{name}.undeploy()")

    def measure_resumes(self, model_name):
        """Two models on a GPU that holds one."""
        model, names = MODELS[model_name], itertools.cycle("ab")
        self.time_deploy("a", model_name)
        self.time_deploy("b", model_name)
        for state in ("a paused", "an unloaded"):
            times = []
            for name in itertools.islice(names, model.run_count):
                if state == "an unloaded":
                    self.kernel.run(f"unload({name})")
                time.sleep(2.5)  # until the other counts as idle
                assert self.kernel.value(f"{name}.phase") == "paused"
                times.append(self.time_cell(self.format_call(name, "predict", model.argument)))
            yield f"{model_name}: a request to {state} model", times
        self.remove_model("a")
        self.remove_model("b")


@contextlib.contextmanager
def start_kernel(directory, **environment):
    kernel = Kernel(directory, environment)
    try:
        yield kernel
    finally:
        kernel.stop()


@contextlib.contextmanager
def start_serve(directory, variables=None):
    head = RayHead(directory / "ray", variables=variables)
    with head, start_kernel(directory, **head.wait().environment) as kernel:
        kernel.run(f"""
            import asyncio, os, ray, requests, sys, time
            from fastapi import FastAPI, Request
            from fastapi.responses import JSONResponse
            from ray import serve
            ray.init({head.address!r}, _node_ip_address="127.0.0.1", log_to_driver=False)
            url, session = {head.serve_url!r}, requests.Session()
            session.headers["Authorization"] = "Bearer key"
            serve.start(http_options={{"host": "127.0.0.1", "port": int(url.rpartition(":")[2])}})
        """)
        yield ServeSide(kernel)


def measure_plain_serve(directory):
    with start_serve(directory) as side:
        yield from (("serving", "plain Ray Serve", *row) for row in side.measure_waits())


def measure_haproxy_serve(directory):
    with start_serve(directory, HAPROXY_VARIABLES) as side:
        for name, model in MODELS.items():
            side.kernel.run(model.earlier_cell)
            yield (
                "peers",
                "Serve with HAProxy",
                f"{name}: a new model, to its first response",
                [side.time_deploy(name, name)],
            )
            yield "peers", "Serve with HAProxy", *side.measure_rate(name, name)
            side.remove_model(name)


def measure_grid(title, directory, connect_arguments="", **environment):
    with start_kernel(directory, CORTEXGRID_HOME=str(directory / "home"), **environment) as kernel:
        kernel.run(
            f"%load_ext cortexgrid_nb\nimport cortexgrid_nb as cg\ncg.connect({connect_arguments});", browser=True
        )
        assert kernel.value("cg.__file__").startswith(os.environ.get("PYTHONPATH", ""))
        yield from (("serving", title, *row) for row in GridSide(kernel).measure_waits())


def measure_local_grid(directory):
    """The rows that the peers have are reported in their table too."""
    try:
        for table, title, description, values in measure_grid("the local grid", directory, "simulate=[24]"):
            yield table, title, description, values
            if "a new model" in description or "a second" in description:
                yield "peers", title, description, values
    finally:
        control.stop_grid(Home(directory / "home"))


def measure_head(directory):
    home = Home(directory / "head")
    with S3(directory / "s3") as s3, mock.patch.dict(os.environ, s3.variables, CORTEXGRID_HOME=str(home.path)):
        try:
            run = cluster.start_head("s3://models/grid", "127.0.0.1", [24], print)
            variables = cluster.create_client_variables(home.get_head_home(), run, run.head)
            yield from measure_grid("`cortexgrid-nb head`", directory, **variables)
        finally:
            control.stop_grid(home.get_head_home())


def measure_existing_ray(directory):
    with RayHead(directory / "ray") as head:
        addresses = {"RAY_URL": head.ray_url, "SERVE_URL": head.serve_url, "STORE": str(directory / "store")}
        addresses["MLFLOW_URI"] = f"sqlite:///{directory}/mlflow.db"
        variables = {f"CORTEXGRID_{name}": value for name, value in addresses.items()}
        yield from measure_grid("an existing Ray", directory, RAY_AUTH_TOKEN=head.wait().token, **variables)

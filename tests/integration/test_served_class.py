"""What a served class can do, over plain HTTP and through the client, on a real grid."""

import base64
import inspect
import json
import math
import os

import numpy as np
import pandas as pd
import pytest
import requests
from support import map_in_threads, wait_until

import cortexgrid_nb as cg

TYPED = '''
import asyncio, dataclasses, enum, time
import numpy as np, pandas as pd, pydantic

class Colour(enum.Enum):
    RED = "red"

class Query(pydantic.BaseModel):
    text: str
    top: int = 2

@dataclasses.dataclass
class Hit:
    text: str
    score: float

class Base:
    def inherited(self):
        return "from the base"

class Typed(Base):
    """Everything at once."""
    def __init__(self, config, family, run_name):
        self.arguments = [config, family, run_name]
        self.running = self.max_running = 0
        self.closed = False

    def setup(self):
        return self.arguments

    def search(self, query: Query, colour: Colour = Colour.RED) -> list[Hit]:
        """Find things."""
        return [Hit(f"{query.text} {colour.name}", n / 2) for n in range(query.top)]

    def double(self, x: np.ndarray) -> np.ndarray:
        x *= 2
        return x

    def frame(self, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def flip(self, data: bytes) -> bytes:
        return data[::-1]

    async def later(self, n: int) -> int:
        await asyncio.sleep(0)
        return n + 1

    def count(self, to: int, fail_at: int = -1):
        try:
            for n in range(to):
                if n == fail_at:
                    raise KeyError(f"no item {n}")
                yield {"n": n}
        finally:
            self.closed = True

    async def ticks(self, to: int):
        for n in range(to):
            yield n

    def was_closed(self):
        closed, self.closed = self.closed, False
        return closed

    def overlap(self):
        self.running += 1
        self.max_running = max(self.max_running, self.running)
        time.sleep(0.01)
        self.running -= 1
        return self.max_running

    def divide(self, a: float, b: float):
        print("dividing", a)
        return a / b

    @cg.serve.batch(max_batch_size=16, batch_wait_timeout_s=30)
    def sizes(self, n: list[int]) -> list[tuple[int, int]]:
        return [(item, len(n)) for item in n]

    def opaque(self, thing: Base):
        pass

    def _hidden(self):
        return "no"
'''


@pytest.fixture
def typed(grid, nb):
    return nb.serve("typed --config 'a=b c'", TYPED)


def post_json(served, path, body=None, **options):
    return requests.post(f"{served.url}/{path}", json=body, **{"headers": served.headers, "timeout": 60} | options)


def test_annotations_validate_and_convert_json(typed):
    assert post_json(typed, "setup").json() == [{"a": "b c"}, "typed", "tester"]
    assert post_json(typed, "inherited", {}).json() == "from the base"
    hits = post_json(typed, "search", {"query": {"text": "é"}, "colour": "red"}).json()
    assert hits == [{"text": "é RED", "score": 0}, {"text": "é RED", "score": 0.5}]
    assert post_json(typed, "double", {"x": [[1, 2], [3, None]]}).json() == [[2, 4], [6, None]]
    assert post_json(typed, "frame", {"table": [{"a": 1, "b": None}]}).json() == [{"a": 1, "b": None}]
    assert base64.b64decode(post_json(typed, "flip", {"data": base64.b64encode(b"\xfb\xff\xfe").decode()}).json()) == (
        b"\xfe\xff\xfb"
    )
    assert post_json(typed, "later", {"n": "4"}).json() == 5

    for path, body, status, expected_text in [
        ("search", {"query": {"text": 3}}, 422, "query.text"),
        ("search", {"query": {"text": ""}, "colour": "green"}, 422, "colour"),
        ("later", {}, 422, "n: Field required"),
        ("later", {"n": 1, "m": 2}, 422, "m: Extra"),
        ("later", [1], 422, "the body"),
        ("double", {"x": [[1], [2, 3]]}, 422, "x: "),
        ("_hidden", {}, 404, "/later"),
        ("__init__", {}, 404, "no endpoint"),
    ]:
        response = post_json(typed, path, body)
        assert (response.status_code, expected_text in response.text) == (status, True), response.text

    schema = requests.get(f"{typed.url}/openapi.json", headers=typed.headers).json()
    assert schema["paths"]["/search"]["post"]["description"] == "Find things."
    assert schema["components"]["schemas"]["Query"]["required"] == ["text"]
    assert "/_hidden" not in schema["paths"]
    assert "openapi.json" in requests.get(f"{typed.url}/docs").text


def test_client_preserves_arrays_and_frames(typed):
    client = typed.client
    array = np.array([[1.5, np.nan]], dtype="float32")
    doubled = client.double(array)
    np.testing.assert_array_equal(doubled, array * 2, strict=True)
    assert doubled.flags.writeable
    table = pd.DataFrame(
        {"n": np.array([1, 2], "int8"), "x": [math.nan, 1], "c": pd.Categorical(["a", None]), "s": ["é", None]},
        index=pd.date_range("2024-01-01", periods=2, tz="Europe/Paris"),
    )
    pd.testing.assert_frame_equal(client.frame(table), table)
    assert client.flip(b"\x00\xff") == b"\xff\x00"
    assert client.search({"text": "a", "top": 1}) == [{"text": "a RED", "score": 0}]
    assert str(inspect.signature(client.count)) == "(to: int, fail_at: int = ...)"
    assert client.search.__doc__ == "Find things."
    assert "double" in dir(client)
    with pytest.raises(cg.InvalidRequest, match="n: Input should be a valid integer"):
        client.later("four")
    with pytest.raises(AttributeError, match="its endpoints: count"):
        client.cuont(1)


def test_streams_and_errors(typed):
    assert list(typed.client.ticks(3)) == [0, 1, 2]
    lines = post_json(typed, "count", {"to": 3, "fail_at": 2}).text.splitlines()
    assert lines[:2] == ['{"n":0}', '{"n":1}']
    assert json.loads(lines[2])["cortexgrid_error"]["type"] == "KeyError"

    stream = typed.client.count(5, fail_at=1)
    assert next(stream) == {"n": 0}
    with pytest.raises(KeyError, match=r'(?s)no item 1.*Cell In\[2\], line 53.*raise KeyError\(f"no item') as caught:
        next(stream)
    assert isinstance(caught.value, cg.ModelError)
    with pytest.raises(ZeroDivisionError, match="return a / b"):
        typed.client.divide(1, 0)
    wait_until(lambda: "ZeroDivisionError" in typed.logs())
    assert "dividing 1.0" in typed.logs()
    assert "POST" not in typed.logs()

    typed.client.was_closed()
    endless = typed.client.count(10**12)
    next(endless)
    endless.close()
    wait_until(typed.client.was_closed)


def test_plain_methods_run_one_at_a_time_and_batches_fill(typed):
    assert max(map_in_threads(lambda _: typed.client.overlap(), range(8))) == 1
    assert map_in_threads(typed.client.sizes, range(16)) == [[n, 16] for n in range(16)]


def test_concurrency_decorator_adds_threads(grid, nb):
    body = """
        import threading
        @cg.serve.concurrency(3)
        class Meeting:
            def __init__(self):
                self.barrier = threading.Barrier(3)
            def meet(self):
                return self.barrier.wait(30)
    """
    served = nb.serve("meeting", body)
    assert sorted(map_in_threads(lambda _: served.client.meet(), range(3))) == [0, 1, 2]


def test_model_starts_child_processes_and_survives_sys_exit(grid, nb):
    body = """
        import multiprocessing, subprocess, sys
        def square(x):
            return x * x
        class Parent:
            def pool(self):
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    return pool.map(square, [2, 3])
            def default_pool(self):
                with multiprocessing.Pool(1) as pool:
                    return pool.map(abs, [-2])
            def child(self):
                with subprocess.Popen(["sleep", "60"]) as child:
                    child.terminate()
                return child.returncode
            def exit(self):
                sys.exit(3)
            async def exit_async(self):
                sys.exit(3)
    """
    client = nb.serve("parent", body).client
    for method in (client.exit, client.exit_async):
        with pytest.raises(cg.ModelError, match=r"SystemExit\(3\)"):
            method()
    assert (client.pool(), client.default_pool(), client.child()) == ([4, 9], [2], -15)


def test_key_is_required_unless_public(grid, nb):
    body = "class Fragile:\n    def run(self, n: int):\n        return {} // n"
    served = nb.serve("keyed", body.format(6))
    key = served.headers["Authorization"].removeprefix("Bearer ")
    for _ in ("running", "paused"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": key}):
            assert post_json(served, "run", {"n": 1}, headers=headers).status_code == 401
        assert requests.get(f"{served.url}/openapi.json").status_code == 401
        served.pause()
    assert served.phase == "paused"
    assert key not in repr((served, served.headers, served.status(), served.client, served.get_view(), served.logs()))

    served = nb.serve("keyed --public", body.format(8))
    assert served.headers["Authorization"].endswith(key)
    assert post_json(served, "run", {"n": 2}, headers={}).json() == 4
    anonymous = post_json(served, "run", {"n": 0}, headers={})
    assert anonymous.status_code == 500
    assert "ZeroDivisionError" not in anonymous.text
    assert "// n" not in anonymous.text
    assert "// n" in post_json(served, "run", {"n": 0}).text

    served = nb.serve("keyed", body.format(8))
    assert post_json(served, "run", {"n": 2}, headers={}).status_code == 401


def test_own_fastapi_routes(grid, nb):
    nb.run("""
        import fastapi, pydantic, uuid
        from fastapi.responses import PlainTextResponse, StreamingResponse
        app = fastapi.FastAPI()
        class Item(pydantic.BaseModel):
            name: str
        def agent(user_agent: str = fastapi.Header()):
            return user_agent
        @app.get("/plain", response_class=PlainTextResponse)
        def plain():
            return "outside the class"
    """)
    body = """
        @cg.serve.ingress(app)
        class Shop:
            def __init__(self):
                self.instance_id = uuid.uuid4().hex
            @app.put("/items/{{number}}", status_code=201)
            def add(self, number: int, item: Item, who: str = fastapi.Depends(agent)):
                return ["{}", number, item.name, who, self.instance_id]
            @app.get("/lines")
            async def lines(self, count: int = 2):
                return StreamingResponse(f"{{n}}\\n" for n in range(count))
            @app.get("/broken")
            def broken(self):
                raise RuntimeError("a private detail")
    """
    served = nb.serve("shop", body.format("one"))
    session = requests.Session()
    session.headers.update(served.headers | {"User-Agent": "me"})
    response = session.put(f"{served.url}/items/7", json={"name": "a"})
    *result, instance_id = response.json()
    assert (response.status_code, result) == (201, ["one", 7, "a", "me"])
    assert session.put(f"{served.url}/items/x", json={"name": "a"}).status_code == 422
    assert session.get(f"{served.url}/plain").text == "outside the class"
    assert session.get(f"{served.url}/lines?count=3").text == "0\n1\n2\n"
    assert "/items/{number}" in session.get(f"{served.url}/openapi.json").json()["paths"]
    assert requests.get(f"{served.url}/plain").status_code == 401
    assert session.get(f"{served.url}/broken").status_code == 500
    wait_until(lambda: "a private detail" in served.logs())

    nb.serve("shop", body.format("two"))
    assert session.put(f"{served.url}/items/8", json={"name": "b"}).json() == ["two", 8, "b", "me", instance_id]
    served.pause()
    assert session.get(f"{served.url}/lines").text == "0\n1\n"


def test_replica_reads_weights_config_and_secrets(grid, nb):
    nb.write({"my weights é/table.txt": "42"})
    grid.set_secret("token", "hunter2-hunter2")
    body = """
        import os
        class Reader:
            def __init__(self, weights, family, suffix, run_name):
                self.weights, self.name = weights, (family, suffix, run_name)
                print("the secret is", cg.get_secret("token"))
            def read(self):
                again = cg.load_model(*self.name)
                return [(self.weights / "table.txt").read_text(), again == self.weights, cg.model_config(*self.name)]
            def leak(self):
                raise ValueError(cg.get_secret("token"))
            def get_environment(self):
                return [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HOME"]]
    """
    served = nb.serve('qwen2.5/0.5b --weights "my weights é" --config k=v=w', body)
    assert served.client.read() == ["42", True, {"k": "v=w"}]
    assert served.client.get_environment() == ["", os.environ["HOME"]]
    with pytest.raises(ValueError, match=r"\[secret\]"):
        served.client.leak()
    wait_until(lambda: "leak failed" in served.logs())
    assert "the secret is [secret]" in served.logs()
    assert "hunter2" not in served.logs()


def test_undefined_field_type_fails_the_deploy(grid, nb):
    nb.run("import dataclasses\n@dataclasses.dataclass\nclass Row:\n    price: Decimal")
    with pytest.raises(cg.ModelDeployFailed, match="name 'Decimal' is not defined"):
        nb.serve("undefined-field", "class Till:\n    def run(self, row: Row): ...")


def test_info_log_reaches_the_logs_and_signal_registration_loads(grid, nb):
    body = """
        import logging, signal
        log = logging.getLogger("served_class_test")
        log.setLevel(logging.INFO)
        class Logged:
            def __init__(self):
                signal.signal(signal.SIGTERM, lambda *_: None)
            def run(self):
                log.info("an informational message")
    """
    served = nb.serve("logged", body)
    served.client.run()
    wait_until(lambda: "an informational message" in served.logs(), timeout=20)

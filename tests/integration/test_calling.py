"""OpenAI's SDK, curl, browsers' preflights and the clients, against models on a real grid."""

import asyncio
import gzip
import io
import itertools
import json
import time
from pathlib import Path

import numpy as np
import openai
import pandas as pd
import pytest
import requests
from IPython.core.error import UsageError
from PIL import Image
from support import wait_until
from support.callers import create_openai_client, run_curl

import cortexgrid_nb as cg

CHAT = """
    import time
    class Chat:
        def __init__(self):
            self.counts = {"calls": 0, "tokens": 0, "closed": 0}
        @cg.serve.chat
        def chat(self, messages, max_tokens: int = 3, tools=None):
            self.counts["calls"] += 1
            text = messages[-1]["content"]
            if text == "fail":
                raise ValueError("no tokenizer")
            if tools:
                yield {"tool_calls": [{"name": tools[0]["function"]["name"], "arguments": {"city": text}}]}
                return
            try:
                for index in range(max_tokens):
                    if text == "fail later" and index:
                        raise ValueError("out of memory")
                    time.sleep(0.01 if text == "slow" else 0)
                    yield f"{text}{index} "
            except GeneratorExit:
                self.counts["closed"] += 1
                raise
            yield {"finish_reason": "length", "usage": {"prompt_tokens": 2, "completion_tokens": max_tokens}}
        @cg.serve.embeddings
        @cg.serve.batch(max_batch_size=4)
        def embed(self, texts: list[str]):
            return [[len(text), len(texts)] for text in texts]
        def get_counts(self):
            return self.counts
"""


def create_messages(text):
    return [{"role": "user", "content": text}]


def test_openai_sdk(grid, nb):
    served = nb.serve("chat/echo --vram-gb 1", CHAT)
    for base_url in (f"{served.url}/v1", grid.openai_url):
        client = create_openai_client(base_url, served)

        def chat(text, client=client, **options):
            return client.chat.completions.create(model="chat/echo", messages=create_messages(text), **options)

        whole = chat([{"type": "text", "text": "é"}], max_completion_tokens=2, seed=1, temperature=None)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("é0 é1 ", "length")
        assert whole.usage.total_tokens == 4
        *texts, last, usage = chat("a", stream=True, stream_options={"include_usage": True})
        assert [chunk.choices[0].delta.content for chunk in texts] == ["a0 ", "a1 ", "a2 "]
        assert (last.choices[0].finish_reason, usage.choices, usage.usage.total_tokens) == ("length", [], 5)

        tools = [{"type": "function", "function": {"name": "get_weather"}}]
        with client.chat.completions.stream(model="chat", messages=create_messages("Oslo"), tools=tools) as stream:
            for choice in (stream.get_final_completion().choices[0], chat("Oslo", tools=tools).choices[0]):
                function = choice.message.tool_calls[0].function
                assert (choice.finish_reason, function.name) == ("tool_calls", "get_weather")
                assert json.loads(function.arguments) == {"city": "Oslo"}

        call_count = served.client.get_counts()["calls"]
        for is_stream in (False, True):
            with pytest.raises(openai.InternalServerError, match="ValueError: no tokenizer"):
                chat("fail", stream=is_stream)
        assert served.client.get_counts()["calls"] == call_count + 2
        with pytest.raises(openai.APIError, match="out of memory"):
            list(chat("fail later", stream=True))
        with pytest.raises(openai.BadRequestError) as invalid:
            chat("a", max_tokens="many")
        assert invalid.value.param == "max_tokens"

        closed_count = served.client.get_counts()["closed"]
        with chat("slow", max_tokens=3000, stream=True) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            chat("slow", client.with_options(timeout=0.5, max_retries=0), max_tokens=3000)
        assert served.create_client(timeout=15).get_counts()["closed"] == closed_count + 2

        for options in ({}, {"encoding_format": "float"}):
            data = client.embeddings.create(model="chat", input=["four", "a", "abc", "ab"], **options).data
            assert [item.embedding for item in data] == [[4, 4], [1, 4], [3, 4], [2, 4]]
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="chat", input=[[1, 2]])
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

    with pytest.raises(openai.NotFoundError, match="chat/echo/tester"):
        client.embeddings.create(model="gpt", input="a")
    assert client.models.retrieve("chat").id == "chat/echo/tester"
    named_key = grid.create_key("openai-test", models=["chat/*"])
    assert len(client.with_options(api_key=named_key).models.list().data) == 1
    grid.revoke_key("openai-test")
    for unload in (False, True):
        served.pause(unload=unload)
        for base_url in (f"{served.url}/v1", grid.openai_url):
            assert [model.id for model in create_openai_client(base_url, served).models.list()] == [str(served.ref)]
        assert served.phase == "paused"
        assert chat("b", max_tokens=1).choices[0].message.content == "b0 "


FILES = """
    from pathlib import Path
    import pandas as pd
    from fastapi import HTTPException
    from PIL import Image
    from starlette.responses import FileResponse, RedirectResponse, StreamingResponse
    class Files:
        def __init__(self):
            self.refusal_count = 0
        def measure(self, data: bytes, label: str = "", scale: int = 1):
            return [len(data) * scale, label]
        def inspect(self, image: Image.Image):
            return image.size
        def read(self, files: list[Path], note: str):
            return [[str(path), path.read_text(), note] for path in files]
        def total(self, frame: pd.DataFrame):
            return frame["x"].sum()
        def echo(self, value, numbers: list[int]):
            return [value, numbers]
        def download(self, file: Path):
            return FileResponse(file, media_type="text/plain")
        def respond(self, kind: str):
            return RedirectResponse("/elsewhere") if kind == "redirect" else StreamingResponse(iter([b"a", b"b"]))
        def refuse(self, status: int):
            self.refusal_count += 1
            raise HTTPException(status, f"refusal {self.refusal_count}", {"Retry-After": "7"})
"""


def test_files_and_responses(grid, nb, tmp_path):
    served = nb.serve("files", FILES)
    client, frame = served.client, pd.DataFrame({"x": [1, 2]})
    (text_file := tmp_path / 'it\'s "résumé"; $HOME, 1.txt').write_text("--text\r\n")
    Image.new("RGB", (3, 2)).save(photo := tmp_path / "image.jpg")
    frame.to_csv(tmp_path / "rows.csv")
    frame.to_parquet(tmp_path / "rows.parquet")

    def post(method, headers=None, **options):
        return requests.post(f"{served.url}/{method}", headers=served.headers | (headers or {}), **options)

    assert run_curl(served, "inspect", directory=tmp_path) == [3, 2]
    assert run_curl(served, "echo") == ["text", [1]]
    assert run_curl(served, "echo", {"value": "'$(id)\"é"}) == ["'$(id)\"é", [1]]
    assert run_curl(served, "measure", {"data": text_file, "label": "007", "scale": 2}) == [16, "007"]
    (path, text, note), _ = run_curl(served, "read", {"files": [text_file, text_file], "note": "@x;type=y"})
    assert (Path(path).suffix, text, note) == (".txt", "--text\n", "@x;type=y")
    wait_until(lambda: not Path(path).parent.exists())
    for name in ("../../outside.txt", "..", "é" * 300 + ".txt"):
        ((path, *_),) = post("read", files={"files": (name, b"a")}, data={"note": ""}).json()
        assert Path(path).resolve().parent.name.startswith("cortexgrid-upload-")
    for name in ("rows.csv", "rows.parquet"):
        assert run_curl(served, "total", {"frame": tmp_path / name}) == client.total(tmp_path / name) == 3
        assert post("total", data=(tmp_path / name).read_bytes()).json() == 3
    assert post("measure?scale=2&label=1", {"Content-Type": "audio/wav"}, data=b"{a}").json() == [6, "1"]
    assert post("measure", data='{"data": "YWI="}').json() == [2, ""]

    with photo.open("rb") as file:
        assert client.inspect(file) == client.inspect(photo) == [3, 2]
    assert client.measure(io.StringIO("é")) == [2, ""]
    assert client.echo(photo, []) == [str(photo), []]
    assert Path(client.read([text_file], "")[0][0]).name == text_file.name
    with pytest.raises(cg.InvalidRequest, match="not a file on the caller's machine"):
        client.measure(tmp_path / "missing")
    for method in (client.measure, client.inspect, client.download):
        with pytest.raises(cg.InvalidRequest, match="not read as a path"):
            method(str(photo))
    for response in (
        post("measure", json={"data": "a.jpg"}),
        post("measure", files={"data": (None, "a.jpg")}),
        post("download", json={"file": str(text_file)}),
        post("read", files={"files": (None, str(text_file)), "note": (None, "")}),
    ):
        assert (response.status_code, "curl -F NAME=@FILE" in response.text) == (422, True)

    assert post("measure", {"Content-Encoding": "gzip"}, data=gzip.compress(b'{"data": "YWI="}')).json() == [2, ""]
    assert post("measure", {"Content-Encoding": "gzip"}, data=gzip.compress(bytes(2**20)) * 513).status_code == 413
    assert post("measure", {"Content-Encoding": "gzip"}, data=b"plain").status_code == 400
    response = post("measure", {"Content-Encoding": "br"}, data=b"a")
    assert (response.status_code, "'br'" in response.text) == (415, True)
    assert post("measure", {"Content-Type": "multipart/form-data; boundary=b"}, data=b"--b\r\n").status_code == 400
    response = requests.get(f"{served.url}/measure", headers=served.headers)
    assert (response.status_code, response.headers["Allow"]) == (405, "POST")

    paths = requests.get(f"{served.url}/openapi.json", headers=served.headers).json()["paths"]
    form = paths["/read"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["properties"]["files"]["items"]["format"] == "binary"

    assert client.download(text_file) == b"--text\r\n"
    assert (client.respond("stream"), client.respond("redirect")) == (b"ab", b"")
    response = post("refuse", json={"status": 429})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "7")
    with pytest.raises(cg.CortexGridError, match="refusal 2") as refusal:  # the client does not repeat this 401
        client.refuse(401)
    assert refusal.value.status_code == 401
    served.pause(unload=True)
    assert run_curl(served, "inspect", {"image": photo}) == [3, 2]


CALLS = """
    import asyncio
    class Calls:
        def __init__(self):
            self.active_count = self.peak_count = 0
            self.barrier = asyncio.Barrier(20)
        async def wait_at_barrier(self):
            return await self.barrier.wait()
        async def wait(self, seconds: float, value=None):
            "Return `value` later."
            self.active_count += 1
            self.peak_count = max(self.peak_count, self.active_count)
            try:
                await asyncio.sleep(seconds)
            finally:
                self.active_count -= 1
            return value
        async def count(self, stop: int, delay: float = 0):
            for number in range(stop):
                yield 6 // (3 - number)
                await asyncio.sleep(delay)
        @cg.serve.batch(max_batch_size=8)
        def invert(self, number: list[int], scale: list[int] = 1):
            return [[factor / item, len(number)] for item, factor in zip(number, scale)]
        def get_peak_count(self):
            return self.peak_count
"""


def test_clients_and_map(grid, nb):
    served = nb.serve("calls", CALLS)
    client = served.client
    assert list(client.wait.map([0.2, 0.1, 0.0] * 3, range(9), concurrency=3)) == list(range(9))
    assert client.get_peak_count() in (2, 3)
    results = list(client.invert.map(range(1, 301), scale=2))
    assert [value for value, _ in results] == [2 / number for number in range(1, 301)]
    assert np.median([batch_size for _, batch_size in results]) == 8
    numbers = itertools.count(1)
    assert len(list(itertools.islice(client.invert.map(numbers), 100))) == 100
    assert next(numbers) < 100 + 5 * 64
    assert list(client.count.map([1, 2])) == [[2], [2, 3]]
    for bad_item, error_type in [(0, ZeroDivisionError), ("x", cg.InvalidRequest), (object(), cg.InvalidRequest)]:
        results = []
        with pytest.raises(error_type, match=r"invert.map failed at item 70 \(") as failure:
            results.extend(client.invert.map([*range(1, 71), bad_item, *range(1, 30)]))
        assert (len(results), failure.value.item_index) == (70, 70)

    with pytest.raises(cg.WaitTimeout, match=r"timeout=0\.2 s"):
        served.create_client(timeout=0.2).wait(5)
    with pytest.raises(cg.WaitTimeout):
        list(served.create_client(timeout=0.5).count(2, 5))
    colleague = cg.Client(served.url, key=served.headers["Authorization"].split()[1])
    assert (colleague.wait(0, "a"), colleague.wait.__doc__) == ("a", "Return `value` later.")
    assert dir(colleague) == dir(client)
    with pytest.raises(cg.ServiceError, match="Authorization"):
        cg.Client(served.url, key="wrong").wait(0)

    def get_socket():
        (pool,) = client._transport._session.get_adapter(served.url).poolmanager.pools._container.values()
        return pool.pool.queue[-1].sock

    time.sleep(0.2)  # an idle connection is dropped, so that one connection remains
    sockets = [client.wait(0.2) or get_socket() for _ in range(3)]
    assert sockets[0] is not None and len(set(sockets)) == 1

    async def call_asynchronously():
        client = served.async_client
        assert sorted(await asyncio.gather(*(client.wait_at_barrier() for _ in range(20)))) == list(range(20))
        array = np.arange(2**18)
        assert (await asyncio.create_task(client.wait(0, array)) == array).all()
        items = []
        with pytest.raises(ZeroDivisionError):
            async for item in client.count(5):
                items.append(item)
        assert items == [2, 3, 6]
        assert [value async for value, _ in client.invert.map(range(1, 99))] == [1 / n for n in range(1, 99)]
        with pytest.raises(cg.WaitTimeout):
            await served.create_async_client(timeout=0.2).wait(5)
        served.rotate_key()
        assert await client.wait(0, 1) == 1

    asyncio.run(call_asynchronously())


def send_preflight(url, origin):
    headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    response = requests.options(url, headers=headers | {"Origin": origin})
    return response.status_code, response.headers.get("Access-Control-Allow-Origin")


def test_preflight_needs_no_key_and_resumes_nothing(grid, nb):
    origin, other_origin = "http://localhost:3000", "http://localhost:4000"
    plain = nb.serve("plain --vram-gb 1 --cors HTTP://localhost:3000/", CHAT)
    nb.run(f"""
        from fastapi import FastAPI
        from fastapi.middleware.cors import CORSMiddleware
        app = FastAPI()
        app.add_middleware(CORSMiddleware, allow_origins=[{origin!r}], allow_methods=["*"], allow_headers=["*"])
    """)
    cell = "@cg.serve.ingress(app)\nclass Own:\n    @app.post('/get_counts')\n    def run(self):\n        return 1"
    own = nb.serve("own --vram-gb 1", cell)
    for served in (plain, own):
        url = f"{served.url}/get_counts"
        for unload in (False, True):
            served.pause(unload=unload)
            assert send_preflight(url, origin) == (200, origin)
            assert send_preflight(url, other_origin) == (400, None)
            response = requests.post(url, headers={"Origin": origin})
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (401, origin)
            assert served.phase == "paused"
        response = requests.post(url, headers=served.headers | {"Origin": origin})
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, origin)
    assert send_preflight(f"{grid.openai_url}/chat/completions", origin) == (200, origin)
    nb.serve(f"plain --vram-gb 1 --cors {other_origin}", CHAT.replace("no tokenizer", "edited"))
    plain.rollback()
    assert send_preflight(f"{plain.url}/chat", other_origin) == (200, other_origin)
    with pytest.raises(UsageError, match="no path"):
        nb.serve("plain --cors localhost:3000/app", CHAT)


def test_models_call_models(grid, nb):
    """The chain takes all four GPUs of the grid, and fits in one way only."""
    leaf = "class Leaf:\n    def run(self, x):\n        return {} // x"
    nb.shell.user_ns["leaf"] = leaf_model = nb.serve("leaf --vram-gb 40 --num-gpus 2", leaf.format(12))
    nb.run("run_leaf = leaf.client.run")
    middle = nb.serve(
        "middle --vram-gb 20",
        """
        class Middle:
            def __init__(self):
                self.offset = run_leaf(12)
            async def run(self, x):
                return await leaf.async_client.run(x) + self.offset
        """,
    )
    nb.shell.user_ns["middle"] = middle
    top_cell = "class Top:\n    def run(self, x):\n        return list(middle.client.run.map([x]))"
    with pytest.raises(cg.DoesNotFit, match=r"top/default/tester \(.*20.*\) calls middle.*calls leaf.*2 x 24 GiB"):
        nb.serve("top --vram-gb 20", top_cell)
    top = nb.serve("top --vram-gb 10", top_cell)
    assert (top.client.run(4), top.status().version) == ([4], 1)  # the refused deploy stored nothing
    view = middle.get_view()
    assert (view.callers, view.callees) == ((str(top.ref),), (str(leaf_model.ref),))
    key = leaf_model.headers["Authorization"].split()[1].encode()
    assert not any(key in path.read_bytes() for path in Path(grid.store.uri, "blobs").rglob("*") if path.is_file())

    with pytest.raises(ZeroDivisionError) as failure:
        top.client.run(0)
    calls = [line for line in failure.value.traceback.splitlines() if line.startswith("in a call to")]
    assert calls == ["in a call to middle/default/tester.run", "in a call to leaf/default/tester.run"]
    nb.serve("leaf --vram-gb 40 --num-gpus 2", leaf.format(24))
    leaf_model.rotate_key()
    for served in (leaf_model, top):
        served.pause()
    assert top.client.run(4) == [7]
    with pytest.raises(UsageError, match=r"cycle: leaf\S+ -> middle\S+ -> leaf"):
        nb.serve("leaf", top_cell)
    with pytest.raises(cg.Conflict, match="called by middle/default/tester"):
        leaf_model.undeploy()
    leaf_model.undeploy(force=True)
    with pytest.raises(cg.ModelError, match="leaf/default/tester is not deployed"):
        top.client.run(4)
    with pytest.raises(cg.NotFound, match="deploy that first"):
        nb.serve("other", "class Other:\n    def run(self):\n        return run_leaf(1)")


def test_grid_openai_url_reaches_own_routes(grid, nb):
    served = nb.serve(
        "own/routes",
        """
        from fastapi import FastAPI
        app = FastAPI()
        @cg.serve.ingress(app)
        class Model:
            @app.post("/v1/embeddings")
            def embed(self, request: dict):
                return {"data": [{"index": 0, "embedding": [len(request["input"])]}]}
        """,
    )
    response = create_openai_client(grid.openai_url, served).embeddings.create(model="own/routes", input="four")
    assert response.data[0].embedding == [4]

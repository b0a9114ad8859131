"""Programs that are served with no class."""

import shlex
import shutil
import sys

import psutil
import pytest
import requests
import websockets.sync.client
from IPython.core.error import UsageError
from support import skip_unless, wait_until
from support.callers import create_openai_client
from support.gguf_models import WORDS, write_gguf_model

from cortexgrid_nb.cli.main import main

STRICT_SERVER = """
import sys, uvicorn
from fastapi import FastAPI, HTTPException, Request, WebSocket
app = FastAPI()
@app.get("/v1/models")
def list_models():
    return {"data": [{"id": "own-name"}]}
@app.post("/v1/embeddings")
def embed(body: dict):
    if body["model"] != "own-name":
        raise HTTPException(404)
    return {"data": [{"embedding": [1.0], "index": 0}]}
@app.put("/echo/{name}")
async def echo(name: str, request: Request):
    return [name, request.url.query, len(await request.body()), request.headers.get("authorization")]
@app.websocket("/socket")
async def repeat(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text() * 2)
    await socket.close()
uvicorn.run(app, port=int(sys.argv[1]))
"""


def find_processes(program, home):
    """Return the processes of `program` whose weights are under `home`."""
    commands = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
    return [process for process, words in commands.items() if program in words and str(home) in " ".join(words)]


def test_llama_server_is_called_swapped_replaced_and_ended(grid, nb, shared_home, tmp_path):
    skip_unless(shutil.which("llama-server"), "llama-server is not on PATH")
    nb.run(f"weights, port = {str(write_gguf_model(tmp_path / 'tiny model.gguf'))!r}, 1")
    command = "llama-server -m {weights} --port {port}"
    nb.run(f'%cortexgrid_serve llama --weights $weights --command "{command}" --num-gpus 2 --as served')
    served, client = nb["served"], create_openai_client(grid.openai_url, nb["served"])

    def complete(**options):
        messages = [{"role": "user", "content": "the grid"}]
        return client.chat.completions.create(model="llama", messages=messages, max_tokens=8, temperature=0, **options)

    text = complete().choices[0].message.content
    assert len(text.split()) == 8
    assert set(text.split()) <= set(WORDS)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in complete(stream=True) if chunk.choices) == text
    assert requests.get(f"{served.url}/health").status_code == 401
    assert requests.get(f"{served.url}/health", headers=served.headers).json() == {"status": "ok"}
    assert "model loaded" in served.logs()

    (server,) = find_processes("llama-server", shared_home.path)
    other = nb.serve("other --num-gpus 2", "class Other:\n    def ping(self): return 1")
    assert served.phase == "paused"
    assert complete().choices[0].message.content == text
    assert (other.phase, find_processes("llama-server", shared_home.path)) == ("paused", [server])

    server.kill()
    wait_until(lambda: any("llama-server was ended by SIGKILL" in event.text for event in grid.list_events()))
    assert complete().choices[0].message.content == text
    assert len(find_processes("llama-server", shared_home.path)) == 1
    served.undeploy()
    assert not find_processes("llama-server", shared_home.path)


def test_routes_are_relayed_without_the_key_and_with_the_programs_model_name(grid):
    command = shlex.join([sys.executable, "-c", STRICT_SERVER, "{port}"])
    assert main(["deploy", "strict", "--command", command, "--health-path", "/docs"]) == 0
    served = grid.deployment("strict")
    response = requests.put(f"{served.url}/echo/a%20b?x=1", data=b"0" * 3_000_000, headers=served.headers)
    assert response.json() == ["a b", "x=1", 3_000_000, None]
    client = create_openai_client(grid.openai_url, served)
    assert client.embeddings.create(model="strict", input="a", encoding_format="float").data[0].embedding == [1.0]
    url = served.url.replace("http", "ws", 1) + "/socket"
    served.pause()
    with websockets.sync.client.connect(url, additional_headers=served.headers, proxy=None) as socket:
        socket.send("ab")
        assert socket.recv() == "abab"


def test_changed_command_replaces_the_program(grid, shared_home, tmp_path):
    (tmp_path / "name.txt").write_text("first")
    command = [sys.executable, "-m", "http.server", "{port}", "-b", "127.0.0.1", "-d", "{weights}"]
    served = grid.deploy(tmp_path, "files", command=command)
    assert requests.get(f"{served.url}/name.txt", headers=served.headers).text == "first"
    (first,) = find_processes("http.server", shared_home.path)
    (tmp_path / "name.txt").write_text("second")
    grid.deploy(None, "files", command=[*command[:-1], str(tmp_path)])
    assert requests.get(f"{served.url}/name.txt", headers=served.headers).text == "second"
    wait_until(lambda: not first.is_running())


@pytest.mark.slow
def test_pip_gives_the_program_an_environment_of_its_own(grid):
    program = (
        "import fastapi, importlib.util, sys, uvicorn; app = fastapi.FastAPI();"
        "app.get('/')(lambda: [fastapi.__version__, bool(importlib.util.find_spec('ray'))]);"
        "uvicorn.run(app, port=int(sys.argv[1]))"
    )
    served = grid.deploy(None, "old", command=["python", "-c", program, "{port}"], pip=["fastapi==0.136.0", "uvicorn"])
    assert requests.get(f"{served.url}/", headers=served.headers).json() == ["0.136.0", False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--command 'server --port 80'", r"must contain \{port\}"),
        ("--command 'server {weights} {port}'", r"must contain \{weights\} if"),
        ("--command 'server {port}' --weights .", r"must contain \{weights\} if"),
        ("--command 'server {port}' --config a=b", "takes no class, task or config"),
        ("--weights . --health-path /up", "applies only with `command`"),
    ],
)
def test_wrong_command_is_refused_before_it_is_stored(grid, nb, options, message):
    with pytest.raises(UsageError, match=message):
        nb.run(f"%cortexgrid_serve wrong {options}")
    assert not grid.list_deployed_models()

"""A release fixes all that its replica sees, and one user's keys and names stay that user's."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from support import run_ray_driver, wait_until

import cortexgrid_nb as cg
from cortexgrid_nb.local import control

INDEX = """
    import os
    from pathlib import Path
    class Index:
        def __init__(self, weights):
            if not Path("index.txt").exists():
                Path("index.txt").write_text(weights.read_text())
        def read(self):
            return Path("index.txt").read_text(), os.getcwd()
"""
SETTINGS = """
    import os
    class Settings:
        def __init__(self):
            self.at_start = dict(os.environ.items()).get("LIMIT", "default")
            assert self.at_start != "broken"
        def read(self):
            return self.at_start, os.getenv("LIMIT", "default")
"""
EMBEDDER = """
    class Embedder:
        @cg.serve.embeddings
        def embed(self, texts):
            return [[{}] for _ in texts]
"""
OTHER_APPLICATION = """
    from ray import serve
    from cortexgrid_nb.runtime.messages import CONTROLLER_NAME, NAMESPACE
    import time
    @serve.deployment(name="model", ray_actor_options={"num_cpus": 0})
    def theirs():
        return ""
    serve.run(theirs.bind(), name="a__b__c", route_prefix=None)
    controller = ray.get_actor(CONTROLLER_NAME, NAMESPACE)
    ray.kill(controller, no_restart=False)
    while True:  # a controller that has recovered has swept the applications
        try:
            ray.get(controller.wait_until_ready.remote())
            ray.get(controller.call_operation.remote("get_view", b'{"wait_s": 0}'))
            break
        except ray.exceptions.RayActorError:
            time.sleep(0.05)
"""


def test_working_directory_is_new_for_each_process_and_removed_with_it(grid, nb):
    directories = []
    for text in ("old", "new"):
        nb.write({"weights.txt": text})
        served = nb.serve("index --weights weights.txt", INDEX)
        read_text, directory = served.client.read()
        assert read_text == text
        directories.append(Path(directory))
    assert "replicas' working directories" in [usage.name for usage in grid.get_disk_usage()]
    served.undeploy()
    assert not any(directory.exists() for directory in directories)


def test_environment_variables_belong_to_the_release(grid, nb, shared_home, monkeypatch):
    for value in ("first-limit", "second-limit"):
        monkeypatch.setenv("LIMIT", value)
        served = nb.serve("settings", SETTINGS)
        assert served.client.read() == [value, value]
    monkeypatch.setenv("LIMIT", "broken")
    with pytest.raises(cg.ModelDeployFailed):
        nb.serve("settings", SETTINGS)
    assert served.client.read() == ["second-limit"] * 2
    served.rollback()
    assert served.client.read() == ["first-limit"] * 2
    files = [shared_home.registry, *(shared_home.store / "blobs").iterdir(), *shared_home.store.glob("versions/*/*")]
    assert not [path for path in files if b"first-limit" in path.read_bytes()]


@pytest.mark.slow
def test_environment_variables_survive_a_restart_of_the_grid(own_home, nb, monkeypatch):
    cg.connect(simulate="")
    monkeypatch.setenv("LIMIT", "0.9")
    nb.serve("settings", SETTINGS)
    monkeypatch.delenv("LIMIT")
    control.stop_grid(own_home)
    assert cg.connect().deployment("settings").client.read() == ["0.9", "0.9"]


@pytest.fixture
def two_embedders(grid, nb, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JUPYTERHUB_USER", "student")
        theirs = nb.serve("embed/minilm", EMBEDDER.format(2))
    yield nb.serve("embed/minilm", EMBEDDER.format(1)), theirs
    for key in grid.list_keys():
        grid.revoke_key(key.name)


def test_short_openai_name_means_a_model_of_the_keys_owner(grid, two_embedders):
    headers = {"Authorization": f"Bearer {grid.create_key('all', models='*')}"}

    def embed(name):
        return requests.post(f"{grid.openai_url}/embeddings", json={"model": name, "input": "a"}, headers=headers)

    assert embed("embed/minilm").json()["data"][0]["embedding"] == [1]
    two_embedders[0].undeploy()
    assert embed("embed/minilm").status_code == 404
    assert embed("embed/minilm/student").json()["data"][0]["embedding"] == [2]


def test_key_opens_only_its_creators_models_by_default(grid, two_embedders):
    headers = {"Authorization": f"Bearer {grid.create_key('default')}"}
    responses = [requests.post(f"{s.url}/embed", json={"texts": ["a"]}, headers=headers) for s in two_embedders]
    assert [response.status_code for response in responses] == [200, 401]


def test_keyless_request_that_waits_for_an_update_does_not_run_the_private_version(grid, nb, tmp_path):
    cell = """
        import asyncio, os
        class Model:
            async def wait_for(self, path: str):
                yield "started"
                while not os.path.exists(path):
                    await asyncio.sleep(0.01)
            async def read(self):
                return {!r}
    """
    served = nb.serve("gate --public", cell.format("public"))
    stream = served.client.wait_for(str(tmp_path / "go"))
    next(stream)
    nb.serve("gate --no-wait", cell.format("private"))

    def start_waiting_request():
        """The update holds new requests while the stream runs."""
        request = pool.submit(requests.post, f"{served.url}/read", timeout=60)
        try:
            assert request.result(0.5).json() == "public"
        except TimeoutError:
            return request

    with ThreadPoolExecutor() as pool:
        request = wait_until(start_waiting_request)
        (tmp_path / "go").touch()
        assert "private" not in request.result().text


@pytest.mark.slow
def test_application_of_another_owner_survives_the_sweep(grid, nb, shared_home):
    with run_ray_driver(shared_home, OTHER_APPLICATION):
        nb.serve("ours", EMBEDDER.format(1)).undeploy()
    check = 'from ray import serve\nstatus = serve.status().applications["a__b__c"].status\nserve.delete("a__b__c")'
    with run_ray_driver(shared_home, f"{check}\nprint(status.value)") as printed:
        assert printed == "RUNNING"

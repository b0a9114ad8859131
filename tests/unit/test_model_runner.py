"""Batches, streams, endpoint selection and concurrent updates, on a ModelRunner in this process."""

import asyncio
import collections
import gc
import io
import json
import logging
import sys
import time
import weakref

import pytest
from support.loader import call_endpoint, create_release, send_request, start_runner, store_bundle

from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.replica import output
from cortexgrid_nb.runtime.replica.model import runner as runner_module
from cortexgrid_nb.runtime.replica.model import streams
from cortexgrid_nb.runtime.replica.model.runner import NeedsNewInstance


@pytest.fixture
def run_with_versions(nb, tmp_path, monkeypatch):
    """Bundles each cell, starts the first, and runs `scenario(runner, *later_releases)`."""
    monkeypatch.setattr(logging.lastResort, "level", logging.lastResort.level)

    def run(scenario, *cells):
        versions = [store_bundle(tmp_path, build_bundle(nb.define_class(cell))) for cell in cells]

        async def main():
            async with asyncio.timeout(60):
                await scenario(await start_runner(tmp_path, versions[0]), *map(create_release, versions[1:]))

        asyncio.run(main())

    return run


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_batch_rows_are_encoded_before_the_buffer_is_reused(run_with_versions, keyword):
    cell = f"""
        import numpy as np
        class Model:
            def __init__(self):
                self.buffer = np.zeros((4, 2))
            @cg.serve.batch(max_batch_size=4)
            {keyword} echo(self, x: list[int]):
                self.buffer[: len(x)] = np.array(x)[:, None]
                return [object() if value == 13 else row for value, row in zip(x, self.buffer)]
    """

    async def scenario(runner):
        calls = [call_endpoint(runner, "echo", {"x": x}) for x in range(1000)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(results.pop(13), HTTPError)
        assert results == [[x, x] for x in range(1000) if x != 13]

    run_with_versions(scenario, cell)


STREAMS = """
    import itertools, time
    class Model:
        def spell(self, name: str):
            self.name = name
            for _ in range(3):
                time.sleep(0.002)
                yield self.name
        def spell_lazily(self, name: str):
            return self.spell(name)
        def repeat(self):
            try:
                yield from itertools.repeat("x" * 10_000)
            finally:
                self.name = "closed"
        def get_name(self):
            return self.name
"""


def test_stream_runs_without_interleaved_calls(run_with_versions):
    async def scenario(runner):
        for path in ("spell", "spell_lazily"):
            results = await asyncio.gather(*(call_endpoint(runner, path, {"name": name}) for name in "abcdef"))
            assert results == [[name] * 3 for name in "abcdef"]

    run_with_versions(scenario, STREAMS)


def test_unread_stream_is_closed_only_when_it_blocks_another_call(run_with_versions, monkeypatch):
    monkeypatch.setattr(streams, "UNREAD_TIMEOUT_S", 0.05)

    async def scenario(runner):
        chunks, is_reading = [], asyncio.Event()

        async def send(message):
            chunks.append(message.get("body", b""))
            await is_reading.wait()

        request = asyncio.create_task(send_request(runner, "repeat", {}, send))
        await asyncio.sleep(0.3)  # several timeouts, during which nothing may happen
        assert not hasattr(runner._instance, "name")
        assert await call_endpoint(runner, "get_name") == "closed"
        is_reading.set()
        await request
        assert "read nothing" in json.loads(chunks[-1])["cortexgrid_error"]["message"]
        assert sum(map(len, chunks)) < 2 * streams.MAX_BUFFER_BYTES

    run_with_versions(scenario, STREAMS)


WAITING = """
    import os, time
    class Model:
        def __init__(self):
            self.loaded = 1
        def wait_for(self, path: str):
            while not os.path.exists(path):
                time.sleep(0.002)
            {statement}
            return {version}
"""


def test_switch_does_not_wait_for_a_hung_call(run_with_versions, monkeypatch, tmp_path):
    monkeypatch.setattr(runner_module, "SWITCH_DRAIN_TIMEOUT_S", 0.1)
    arguments = {"path": str(tmp_path / "continue")}

    async def scenario(runner, release):
        call = asyncio.create_task(call_endpoint(runner, "wait_for", arguments))
        await asyncio.sleep(0)
        with pytest.raises(NeedsNewInstance, match="still running"):
            await runner.switch(release)
        call.cancel()  # the caller disconnects, and the thread keeps running
        with pytest.raises(NeedsNewInstance, match="still running"):
            await runner.switch(release)
        (tmp_path / "continue").touch()
        assert await call_endpoint(runner, "wait_for", arguments) == 1
        await runner.switch(release)
        assert await call_endpoint(runner, "wait_for", arguments) == 2

    run_with_versions(scenario, *(WAITING.format(statement="", version=version) for version in (1, 2)))


def test_switch_detects_a_mutation_by_a_call_in_flight(run_with_versions, tmp_path):
    async def scenario(runner, release):
        call = asyncio.create_task(call_endpoint(runner, "wait_for", {"path": str(tmp_path / "continue")}))
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_later(0.2, (tmp_path / "continue").touch)
        with pytest.raises(NeedsNewInstance, match=r"`self.loaded` has changed"):
            await runner.switch(release)
        assert await call == 1

    run_with_versions(scenario, *(WAITING.format(statement="self.loaded += 1", version=version) for version in (1, 2)))


def test_cancelled_switch_has_no_effect(run_with_versions, tmp_path):
    async def scenario(runner, release):
        initial_release, main_module = runner.release, sys.modules["__main__"]
        call = asyncio.create_task(call_endpoint(runner, "wait_for", {"path": str(tmp_path / "continue")}))
        for phase in ("loading", "draining"):
            switch = asyncio.create_task(runner.switch(release))
            await asyncio.sleep(0)
            while phase == "draining" and runner.admission.is_set():
                await asyncio.sleep(0.001)
            switch.cancel()
            await asyncio.wait([switch])
            assert switch.cancelled()
        (tmp_path / "continue").touch()
        assert (await call, await call_endpoint(runner, "wait_for", {"path": "/"})) == (1, 1)
        assert (runner.release, sys.modules["__main__"]) == (initial_release, main_module)
        await runner.switch(release)
        assert await call_endpoint(runner, "wait_for", {"path": "/"}) == 2

    run_with_versions(scenario, *(WAITING.format(statement="", version=version) for version in (1, 2)))


def test_switch_frees_the_values_of_previous_versions(run_with_versions):
    cell = """
        import numpy as np
        table = np.full(2**18, {version})
        def load():
            return 1
        class Model:
            limits = np.full(2**18, -{version})
            def __init__(self):
                self.loaded = load()
            def run(self, weights=np.full(2**18, 10 * {version})):
                return table[0] + self.limits[0] + weights[0]
    """

    async def scenario(runner, *releases):
        for version, release in enumerate(releases, 2):
            function = type(runner._instance).run
            values = [function.__globals__["table"], runner._instance.limits, function.__defaults__[0]]
            references = list(map(weakref.ref, values))
            del function, values
            await runner.switch(release)
            assert await call_endpoint(runner, "run") == 10 * version
            assert [reference() for reference in references] == [None] * 3

    gc.disable()
    try:
        run_with_versions(scenario, *(cell.format(version=version) for version in (1, 2, 3)))
    finally:
        gc.enable()


def test_only_inference_methods_of_a_library_base_are_served(run_with_versions):
    cell = """
        from sklearn.linear_model import LinearRegression
        class Model(LinearRegression):
            get_params = LinearRegression.get_params
            def __init__(self):
                super().__init__()
                self.fit([[0], [1]], [0, 2])
            def describe(self):
                return "linear"
    """

    async def scenario(runner):
        assert await call_endpoint(runner, "predict", {"X": [[2]]}) == pytest.approx([4])
        assert await call_endpoint(runner, "get_params") == {}
        with pytest.raises(HTTPError, match=r"the endpoints are /describe, /get_params, /predict'"):
            await call_endpoint(runner, "fit")

    run_with_versions(scenario, cell)


def test_orient_split_fixes_the_column_order(run_with_versions):
    cell = "import pandas as pd\nclass Model:\n    def echo(self, frame: pd.DataFrame):\n        return frame"
    frame = {"columns": ["b", "a", "b"], "index": [5, 5], "data": [[1, "x", "Infinity"], [2, None, 0.5]]}

    async def scenario(runner):
        assert await call_endpoint(runner, "echo?orient=split", {"frame": frame}) == frame
        with pytest.raises(HTTPError, match="orient must be"):
            await call_endpoint(runner, "echo?orient=rows", {"frame": frame})

    run_with_versions(scenario, cell)


def test_printing_without_newlines_takes_linear_time():
    lines = collections.deque()
    stream = output.Output(io.StringIO(), lines.append)
    started = time.process_time()
    for _ in range(200_000):
        stream.write("12345")
    stream.write("\rlast state\n")
    assert time.process_time() - started < 2
    assert list(lines) == ["last state"]

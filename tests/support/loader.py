"""Runs bundles on a real ModelRunner without Ray, in this process or in one that has never seen the notebook.

Run as a script, it reads one job a line and forks for each. `Loader` is the test's side.
"""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from cortexgrid_nb.placement.snapshot import ResourceAssignment
from cortexgrid_nb.records import ModelRef, ModelRequirements
from cortexgrid_nb.runtime.http_error import HTTPError
from cortexgrid_nb.runtime.messages import ReplicaSpec, Settings
from cortexgrid_nb.runtime.replica.model.context import ModelContext
from cortexgrid_nb.runtime.replica.model.runner import ModelRunner, NeedsNewInstance
from cortexgrid_nb.store.documents import Release
from cortexgrid_nb.store.store import Store, encode_document


def store_bundle(directory, bundle):
    """Write `bundle` to the store under `directory`, and return the arguments for `create_release`."""
    store, manifest = Store(str(directory / "store")), encode_document(bundle.manifest)
    digest = hashlib.sha256(manifest).hexdigest()
    blobs = {digest: manifest, **bundle.blobs}
    for name, data in blobs.items():
        store.put_blob(name, io.BytesIO(data), len(data), lambda _: None)
    return [digest, bundle.manifest.content_digest, bundle.manifest.setup_digest]


def create_release(digests):
    return Release(digests[0], 1, *digests, None, {}, ModelRequirements(), False)


async def start_runner(directory, digests):
    settings = Settings(str(directory / "store"), str(directory / "cache"), "", "", 0, "")
    ref, assignment = ModelRef("model", "default", "tester"), ResourceAssignment("")
    spec = ReplicaSpec(id="", instance_id="", ref=ref, assignment=assignment)
    runner = ModelRunner(ModelContext(spec, create_release(digests), settings, lambda _: None, lambda _: None))
    await runner.start()
    return runner


async def send_request(runner, path, arguments, send):
    async def receive():
        return {"type": "http.request", "body": json.dumps(arguments).encode()}

    path, _, query = path.partition("?")
    scope = {"type": "http", "method": "POST", "path": f"/{path}", "root_path": "", "headers": [], "trusted": True}
    await runner.admission.wait()
    await runner.app(scope | {"query_string": query.encode()}, receive, send)


async def call_endpoint(runner, path, arguments=None):
    """Return the decoded JSON response: for a stream, the list of its items."""
    messages = []

    async def send(message):
        messages.append(message)

    await send_request(runner, path, arguments or {}, send)
    body = b"".join(message["body"] for message in messages[1:])
    is_stream = b"ndjson" in dict(messages[0]["headers"])[b"content-type"]
    return [json.loads(line) for line in body.splitlines()] if is_stream else json.loads(body)


class Loader:
    def __init__(self, python):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}  # as on a node, the package is not installed
        self._process = subprocess.Popen(
            [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    def run_steps(self, directory, first_bundle, steps):
        """Start `first_bundle`, and return one result for each step.

        A step is a call, as a dict of `method` and `args`, or a bundle to switch to. The result of a switch is
        None, or the reason why it needs a new instance.
        """
        steps = [step if isinstance(step, dict) else store_bundle(directory, step) for step in (first_bundle, *steps)]
        print(json.dumps([str(directory), steps]), file=self._process.stdin, flush=True)
        outcome = json.loads(self._process.stdout.readline())
        if "error" in outcome:
            raise RuntimeError(outcome["error"])
        return outcome["results"]

    def close(self):
        self._process.communicate()


async def run_job(directory, steps):
    runner, results = await start_runner(Path(directory), steps[0]), []
    for step in steps[1:]:
        try:
            if isinstance(step, dict):
                results.append(await call_endpoint(runner, step["method"], step["args"]))
            else:
                results.append(await runner.switch(create_release(step)))
        except NeedsNewInstance as error:
            results.append(error.reason)
        except HTTPError as error:
            raise RuntimeError(error.error) from None
    return results


if __name__ == "__main__":
    import pandas  # noqa: F401  (imported once here, not in each fork)
    import sklearn.pipeline  # noqa: F401

    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                print(json.dumps({"error": "the loader crashed"}), flush=True)
            continue
        try:
            with contextlib.redirect_stdout(sys.stderr):
                outcome = {"results": asyncio.run(run_job(*json.loads(line)))}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        print(json.dumps(outcome), flush=True)
        os._exit(0)

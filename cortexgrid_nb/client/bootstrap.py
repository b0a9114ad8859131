"""Starts the controller on a remote cluster, whose nodes need not have this package."""

import hashlib
import importlib.util
import io
import shlex
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from packaging.version import Version

from cortexgrid_nb.client.controller_client import ControllerClient, ControllerUnavailable
from cortexgrid_nb.errors import ServiceError
from cortexgrid_nb.protocol.dashboard import Dashboard
from cortexgrid_nb.protocol.schemas import PROTOCOL
from cortexgrid_nb.protocol.sessions import LOOPBACK

JOB_PREFIX = "cortexgrid-agent-"
LAUNCH_TIMEOUT_S = 300
PROXY_TIMEOUT_S = 3
"""How long Serve's own proxy may take to learn of the grid's route."""
MIN_RAY = Version("2.58")
# It runs before this package is imported, whose syntax an older Python may not read.
CHECK_PYTHON = """import sys
if sys.version_info < (3, 13):
    sys.exit("the cluster runs Python %d.%d; it needs 3.13 or later" % sys.version_info[:2])"""


def read_protocol(controller: ControllerClient) -> int:
    """Return 0 if no controller responds. Raises if it is newer than this client."""
    try:
        protocol = controller.hello().protocol
    except ControllerUnavailable:
        return 0
    if protocol > PROTOCOL:
        raise ServiceError("the grid runs a newer cortexgrid-nb than this one; upgrade it here")
    return protocol


def check_ray(dashboard: Dashboard) -> str:
    version: str = dashboard.request("GET", "/api/version").json()["ray_version"]
    if Version(Version(version).base_version) < MIN_RAY:
        raise ServiceError(f"the cluster at {dashboard.url} runs Ray {version}; cortexgrid-nb needs {MIN_RAY} or later")
    return version


def ensure_controller(
    controller: ControllerClient,
    dashboard: Dashboard,
    serve_url: str,
    store: str,
    report_progress: Callable[[str], None],
    while_starting: Callable[[], None],
) -> None:
    """The job leaves a live controller alone, so a wrong `serve_url` changes nothing on the cluster."""
    protocol = read_protocol(controller)
    if protocol == PROTOCOL:
        return
    check_ray(dashboard)
    report_progress(f"{'Upgrading' if protocol else 'Starting'} the grid's controller on {dashboard.url} ...")
    job = _submit_job(dashboard, serve_url, store)
    while_starting()
    deadline = time.monotonic() + LAUNCH_TIMEOUT_S
    while (state := dashboard.request("GET", f"/api/jobs/{job}").json())["status"] != "SUCCEEDED":
        if state["status"] in ("FAILED", "STOPPED") or time.monotonic() > deadline:
            tail = "\n".join(str(state.get("message")).strip().splitlines()[-6:])
            raise ServiceError(f"the controller did not start (Ray job {job} is {state['status']}):\n{tail}")
        time.sleep(0.1)
    deadline = time.monotonic() + PROXY_TIMEOUT_S
    while read_protocol(controller) != PROTOCOL:
        if time.monotonic() > deadline:
            options = dashboard.request("GET", "/api/serve/applications/").json().get("http_options") or {}
            ports = f"; Ray Serve listens on port {options['port']}" if options.get("port") else ""
            raise ServiceError(f"the controller is running, but serve_url={serve_url} does not lead to it{ports}")
        time.sleep(0.1)


def _submit_job(dashboard: Dashboard, serve_url: str, store: str) -> str:
    """Clients that start at once pick the same job id, and Ray accepts it only once."""
    own_jobs = [
        j for j in dashboard.request("GET", "/api/jobs/").json() if (j["submission_id"] or "").startswith(JOB_PREFIX)
    ]
    if active := [job for job in own_jobs if job["status"] in ("PENDING", "RUNNING")]:
        return str(active[0]["submission_id"])
    archive = _archive_source()
    package = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}.zip"
    if not dashboard.request("GET", f"/api/packages/gcs/{package}", allow=(404,)).ok:
        dashboard.request("PUT", f"/api/packages/gcs/{package}", data=archive)
    address = urlsplit(serve_url)
    host = "127.0.0.1" if address.hostname in LOOPBACK else "0.0.0.0"
    job = f"{JOB_PREFIX}{1 + max((int(j['submission_id'].removeprefix(JOB_PREFIX)) for j in own_jobs), default=0)}"
    launch = ["python", "-m", "cortexgrid_nb.runtime.actors.launch", store, host, str(address.port or 8000)]
    request = {
        "submission_id": job,
        "entrypoint": f"python -c {shlex.quote(CHECK_PYTHON)} && {shlex.join(launch)}",
        "runtime_env": {"py_modules": [f"gcs://{package}"]},
    }
    response = dashboard.request("POST", "/api/jobs/", json=request, allow=(400, 500))
    if not response.ok and "already exists" not in response.text:
        raise ServiceError(f"Ray at {dashboard.url} refused the controller's job: {response.text[-300:]}")
    return job


def _archive_source() -> bytes:
    root, data = Path(__file__).parents[1], io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in sorted(root.rglob("*.py")):
            archive.writestr(zipfile.ZipInfo(path.relative_to(root.parent).as_posix()), path.read_bytes())
        if (nvml := importlib.util.find_spec("pynvml")) and nvml.origin:  # one file, which the nodes may lack
            archive.writestr(zipfile.ZipInfo("pynvml.py"), Path(nvml.origin).read_bytes())
    return data.getvalue()

"""Real servers on loopback, for the length of a test: S3, MLflow, and a Ray cluster that is not the local grid."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import boto3
import requests

from cortexgrid_nb.local.environment import create_ray_environment
from cortexgrid_nb.runtime.ports import find_free_port
from support import filter_processes, kill_until_none, wait_until


def is_responding(url):
    with contextlib.suppress(requests.RequestException):
        return requests.get(url, timeout=2).status_code < 500
    return False


class Server:
    """A command and everything that it starts. It can be stopped and started again."""

    def __init__(self, command, directory, url, environment):
        self.url, self.command, self._directory = url, [str(word) for word in command], Path(directory)
        self._marker = uuid.uuid4().hex
        self._environment = environment | {"TEST_SERVER": self._marker, "SPT_NOENV": "1"}
        self._directory.mkdir(parents=True, exist_ok=True)
        self._log = self._directory / "server.log"

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self.command, cwd=self._directory, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def wait(self):
        wait_until(lambda: is_responding(self.url) or self._process.poll(), 120, self._log.read_text)
        assert is_responding(self.url), self._log.read_text()
        return self

    def processes(self, predicate=lambda _: True):
        return filter_processes(lambda p: p.environ().get("TEST_SERVER") == self._marker and predicate(p))

    def stop(self):
        kill_until_none(self.processes)
        self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class S3(Server):
    """A real MinIO if there is one on PATH, else moto's server. `variables` reach its one bucket, `models`."""

    def __init__(self, directory):
        port, kind = find_free_port(), "minio" if shutil.which("minio") else "moto"
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        settings = {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": "testing",
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
        }
        command = {
            "minio": ["minio", "server", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs", "data"],
            "moto": [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port],
        }[kind]
        health = "/minio/health/ready" * (kind == "minio")
        super().__init__(command, directory, self.variables["AWS_ENDPOINT_URL"] + health, os.environ | settings)

    def __enter__(self):
        self.start().wait()
        names = ("endpoint_url", "aws_access_key_id", "aws_secret_access_key", "region_name")
        self.client = boto3.client("s3", **dict(zip(names, self.variables.values(), strict=True)))
        self.client.create_bucket(Bucket="models")
        return self


def create_mlflow_server(directory, admin_password=None):
    """With `admin_password`, the server requires basic authentication."""
    port = find_free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", "1"]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    if admin_password:
        command += ["--app-name", "basic-auth"]
        settings |= {"MLFLOW_AUTH_ADMIN_PASSWORD": admin_password, "MLFLOW_FLASK_SERVER_SECRET_KEY": uuid.uuid4().hex}
    return Server(command, directory, f"http://127.0.0.1:{port}", os.environ | settings)


class RayHead(Server):
    """`ray start --head` with Ray's own defaults and one 24 GiB GPU, from the environment at `prefix`."""

    def __init__(self, directory, prefix=sys.prefix, variables=None, token=True, is_autoscaled=False):
        directory, port = Path(directory), find_free_port()
        self.serve_url = f"http://127.0.0.1:{find_free_port()}"
        self.scratch = tempfile.mkdtemp(prefix="ray", dir="/tmp")
        environment = create_ray_environment(directory / "home", directory / "token") | (variables or {})
        self.token = secrets.token_hex(16)
        (directory / "token").write_text(self.token)
        environment |= {
            "PATH": f"{Path(prefix, 'bin')}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token" if token else "disabled",
            "CUDA_VISIBLE_DEVICES": "0",
        }
        environment.pop("PYTHONPATH", None)
        self.environment, self.address = environment, f"127.0.0.1:{find_free_port()}"
        command = [Path(prefix, "bin", "ray"), "start", "--head", "--block", "--node-ip-address=127.0.0.1"]
        command += [
            f"--port={self.address.partition(':')[2]}",
            f"--dashboard-port={port}",
            f"--temp-dir={self.scratch}",
        ]
        command += ["--dashboard-agent-listen-port=0", "--object-store-memory=200000000", "--disable-usage-stats"]
        command += ["--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={find_free_port()}"]
        if is_autoscaled:
            command += ["--num-gpus=0", f"--autoscaling-config={self._configure_autoscaler(directory)}"]
        else:
            command += ["--num-gpus=1", f"--resources={json.dumps({'vram_mib': 24576})}", "--labels=vram_mib=24576"]
        self.ray_url = f"http://127.0.0.1:{port}"
        super().__init__(command, directory, f"{self.ray_url}/api/authentication_mode", environment)

    def _configure_autoscaler(self, directory):
        """The head has no GPU. Ray's fake provider starts up to two nodes with one, as processes on this machine."""
        from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

        gpu_type = {"resources": {"CPU": 1, "GPU": 1, "vram_mib": 24576, "object_store_memory": 100_000_000}}
        gpu_type |= {"labels": {"vram_mib": "24576"}, "node_config": {}, "min_workers": 0, "max_workers": 2}
        # The type `fake_multinode` needs a file of defaults that Ray's wheel lacks.
        provider = {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
        provider |= {"gcs_address": self.address, "head_node_id": FAKE_HEAD_NODE_ID}
        provider |= {"launch_multiple": True, "disable_node_updaters": True, "disable_launch_config_check": True}
        config = {"cluster_name": "fake", "max_workers": 2, "idle_timeout_minutes": 0.2, "provider": provider}
        config |= {"auth": {}, "head_node_type": "ray.head.default", "upscaling_speed": 1, "file_mounts": {}}
        commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        config |= {f"{name}_commands": [] for name in commands} | {"cluster_synced_files": []}
        config["available_node_types"] = {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "gpu": gpu_type,
        }
        (directory / "autoscaler.json").write_text(json.dumps(config))
        self.environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_NODE_TYPE_NAME": "ray.head.default",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        }
        return directory / "autoscaler.json"

    def wait(self):
        super().wait()
        wait_until(lambda: "Ray runtime started" in self._log.read_text(), 120, self._log.read_text)
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.scratch, ignore_errors=True)

"""Machines for a test: each has its own network, host name, /tmp and home directory, and they share one switch."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import filter_processes, kill_until_none, skip_unless

SHARED_SOFTWARE = [Path(__file__).parents[2], Path(sys.prefix)]


class Host:
    """Its namespaces last while one idle process holds them, so nothing outlives the test."""

    def __init__(self, name, ip=""):
        self.name, self.ip = name, ip
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        self.environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "AWS_EC2_METADATA_DISABLED": "true"}
        self.run(f"hostname {name} && ip link set lo up")

    def hide_directories(self, disk):
        """Replace /tmp with `disk`. Only the installed software stays visible."""
        (disk / "home").mkdir(parents=True)
        software = [*SHARED_SOFTWARE, Path(shutil.which("minio") or "/").resolve().parent]
        for directory in (path for path in software if path.is_relative_to("/tmp")):
            target = disk / directory.relative_to("/tmp")
            self.run(f"mkdir -p {target} && mount --rbind {directory} {target}")
        self.run(f"mount --rbind {disk} /tmp && mount -t tmpfs -o size=4g tmpfs /dev/shm")
        self.environment["HOME"] = "/tmp/home"

    def run(self, script, check=True, **variables):
        """Return what a shell script printed."""
        options = {"env": self.environment | variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run([*self.prefix, "sh", "-c", script], text=True, timeout=300, **options)
        assert (result.returncode == 0) == check, result.stdout
        return result.stdout

    def list_processes(self):
        namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        return filter_processes(lambda p: p.pid != self.pid and os.readlink(f"/proc/{p.pid}/ns/net") == namespace)

    def kill_processes(self):
        """As a power cut does."""
        kill_until_none(self.list_processes)

    def close(self):
        self.kill_processes()
        self._holder.communicate()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        can_unshare = shutil.which("ip") and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0
        skip_unless(can_unshare, "network namespaces need root and iproute2")
        self._host_count = 0
        self._switch = self.enter_context(contextlib.closing(Host("switch")))
        self._switch.run("ip link add switch type bridge && ip link set switch up")

    def add_host(self, name, disk=None):
        self._host_count += 1
        host = self.enter_context(contextlib.closing(Host(name, f"10.77.0.{self._host_count}")))
        self._switch.run(f"ip link add to-{name} master switch up type veth peer name eth0 netns {host.pid}")
        host.run(f"ip address add {host.ip}/24 dev eth0 && ip link set eth0 up")
        if disk:
            host.hide_directories(disk)
        return host

    def set_connected(self, host, is_connected):
        """A disconnected host still has its link, so its packets are lost without an error."""
        self._switch.run(f"ip link set to-{host.name} {'master switch' if is_connected else 'nomaster'}")

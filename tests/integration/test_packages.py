"""Pins in a kernel, and their installation on a node, with real uv and packages that the tests build."""

import http.server
import importlib
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from base64 import urlsafe_b64encode
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest

import cortexgrid_nb as cg
from cortexgrid_nb.bundle.build import build_bundle
from cortexgrid_nb.bundle.distributions import parse_requirements, pin_requirements
from cortexgrid_nb.bundle.manifest import Requirement
from cortexgrid_nb.runtime.node.packages import find_unsatisfied, get_overlay_path, install_requirements

BUILD_BACKEND = """
import glob, shutil
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    (name,) = glob.glob("*.whl")
    shutil.copy(name, wheel_directory)
    return name
"""


def build_wheel(directory, name, version, files, requires=()):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {spec}\n" for spec in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        record = ""
        for file, text in files.items():
            wheel.writestr(file, text)
            digest = urlsafe_b64encode(sha256(text.encode()).digest()).decode().rstrip("=")
            record += f"{file},sha256={digest},{len(text)}\n"
        wheel.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return path


def create_project(directory, source):
    build_wheel(directory, "sample", "1.0", {"sample.py": source})
    (directory / "backend.py").write_text(BUILD_BACKEND)
    (directory / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs into a site directory on `sys.path`, which stands for the kernel's and then for the node's."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {tmp_path}\n")
    monkeypatch.syspath_prepend(site_directory := tmp_path / "site-packages")

    def install(*specs):
        shutil.rmtree(site_directory, ignore_errors=True)
        uv = [Path(sys.executable).with_name("uv"), "pip", "install", "-q", "--no-index", "--python", sys.executable]
        subprocess.run([*uv, "--target", site_directory, *specs], check=True)
        importlib.invalidate_caches()

    return install


@pytest.fixture
def server_url(tmp_path):
    """Serves `tmp_path`. Paths under /outage fail with 503."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if self.path.startswith("/outage") else super().send_head()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read_from_overlay(tmp_path, requirements):
    assert find_unsatisfied(requirements) == list(requirements)
    install_requirements(str(tmp_path / "node"), requirements)
    return (get_overlay_path(str(tmp_path / "node"), requirements) / "sample.py").read_text()


@pytest.mark.parametrize("origin", ["wheel_url", "wheel_file", "directory", "git_subdirectory"])
def test_node_installs_from_the_kernels_origin(install, tmp_path, server_url, origin):
    create_project(project := tmp_path / "repository" / "inner", "fork = True")
    git = ["git", "-C", project.parent, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)
    spec = {
        "wheel_url": f"sample @ {server_url}/repository/inner/sample-1.0-py3-none-any.whl",
        "wheel_file": project / "sample-1.0-py3-none-any.whl",
        "directory": project,
        "git_subdirectory": f"sample @ git+{project.parent.as_uri()}#subdirectory=inner",
    }[origin]
    install(spec)
    requirements = pin_requirements({"sample": False}, [])
    assert find_unsatisfied(requirements) == []
    install(build_wheel(tmp_path, "sample", "1.0", {"sample.py": "fork = False"}))
    assert read_from_overlay(tmp_path, requirements) == "fork = True"


def test_pip_url_overrides_installed_version(install, tmp_path, server_url, monkeypatch):
    install(build_wheel(tmp_path, "sample", "1.0", {"sample.py": "fork = False"}))
    wheel = build_wheel(tmp_path / "fork", "sample", "1.0", {"sample.py": "fork = True"})
    requirements = parse_requirements([f"sample @ {server_url}/fork/{wheel.name}"])
    assert read_from_overlay(tmp_path, requirements) == "fork = True"
    monkeypatch.syspath_prepend(get_overlay_path(str(tmp_path / "node"), requirements))
    assert find_unsatisfied(requirements) == []


def test_installed_version_must_be_compatible_with_pin(install, tmp_path):
    install(build_wheel(tmp_path, "sample", "3.1", {"sample.py": "version = 3"}))
    build_wheel(tmp_path, "sample", "1.5.3", {"sample.py": "version = 1"})
    assert read_from_overlay(tmp_path, [Requirement("sample", "sample==1.5.3", False)]) == "version = 1"
    for spec, strict, is_satisfied in [
        ("sample==3.0", False, True),
        ("sample==3.0", True, False),
        ("sample==1.0; python_version < '3'", True, True),
        ("sample @ file:///absent/sample-3.1-py3-none-any.whl", False, True),
        ("sample @ file:///absent/sample-3.0-py3-none-any.whl", False, False),
    ]:
        assert (not find_unsatisfied([Requirement("sample", spec, strict)])) == is_satisfied, spec


def test_namespace_package_pins_the_imported_distribution(install, tmp_path):
    names = ["first", "second", "third"]
    for name in names:
        build_wheel(tmp_path, f"acme_{name}", "1.0", {f"acme/cloud/{name}/__init__.py": ""})
    install("--find-links", tmp_path, *(f"acme_{name}" for name in names))
    for name in names:
        modules = dict.fromkeys(["acme", "acme.cloud", f"acme.cloud.{name}", f"acme.cloud.{name}.Client"], False)
        assert [requirement.spec for requirement in pin_requirements(modules, [])] == [f"acme-{name}==1.0"]


def test_index_outage_is_retryable_and_wrong_pin_is_not(install, tmp_path, server_url):
    def install_from_index(path, spec):
        index_url = f"{server_url}/{path}".replace("://", "://user:hunter2@")
        (tmp_path / "pip.conf").write_text(f"[install]\nindex_url = {index_url}\n")
        return read_from_overlay(tmp_path, parse_requirements([spec]))

    build_wheel(tmp_path / "simple" / "sample", "sample", "1.0", {"sample.py": "indexed = True"})
    with pytest.raises(cg.ServiceError, match="503") as raised:
        install_from_index("outage", "sample==1.0")
    assert "hunter2" not in str(raised.value)
    for spec in ("sample==2.0", f"sample @ {server_url}/sample-2.0-py3-none-any.whl"):
        with pytest.raises(cg.BundleError, match="--pip"):
            install_from_index("simple", spec)
    assert install_from_index("simple", "sample==1.0") == "indexed = True"


def test_overlay_path_does_not_depend_on_python_build(monkeypatch):
    requirements = parse_requirements(["sample==1.0"])
    expected = get_overlay_path("cache", requirements)
    monkeypatch.setattr(sys, "version", sys.version + " built on another day")
    assert get_overlay_path("cache", requirements) == expected


def test_kernels_version_gives_way_to_an_override(install, tmp_path):
    install(build_wheel(tmp_path, "sample", "2.0", {"sample.py": "version = 2"}))
    build_wheel(tmp_path, "sample", "0.9", {"sample.py": "version = 0"})
    build_wheel(tmp_path, "older", "1.0", {"older.py": ""}, requires=["sample<1"])
    requirements = pin_requirements({"sample": False}, parse_requirements(["older==1.0"]))
    install_requirements(str(tmp_path / "node"), requirements)
    assert (get_overlay_path(str(tmp_path / "node"), requirements) / "sample.py").read_text() == "version = 0"


@pytest.mark.parametrize(
    ("spec", "conflict"), [("pydantic==2.12.3", "Ray Serve's pydantic"), ("scikit-learn<1.8", "which scikit-learn 1")]
)
def test_override_that_cannot_run_is_refused_at_once(nb, spec, conflict):
    cls = nb.define_class("""
        from sklearn.linear_model import LinearRegression
        fitted = LinearRegression().fit([[0], [1]], [0, 1])
        class Model:
            def predict(self, rows):
                return fitted.predict(rows)
    """)
    with pytest.raises(cg.InvalidRequest, match=conflict):
        build_bundle(cls, [spec])


def test_package_in_a_target_directory_is_pinned(nb, tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path, "targeted", "1.0", {"targeted/__init__.py": ""})) as wheel:
        wheel.extractall(nb.directory)
    nb.write({"own_module.py": ""})
    cls = nb.define_class("import own_module, targeted\nclass Model:\n    def run(self): return own_module, targeted")
    manifest = build_bundle(cls).manifest
    assert [file.path for file in manifest.modules.files] == ["own_module.py"]
    assert [requirement.spec for requirement in manifest.requirements] == ["targeted==1.0"]


@pytest.mark.slow
def test_mlflow_model_is_served_with_its_bundled_wheel(grid, nb):
    import mlflow

    wheel = build_wheel(nb.directory, "private_rates", "1.0", {"private_rates.py": "RATE = 7"})
    source = """
        import mlflow
        def predict(model_input):
            import private_rates
            return private_rates.RATE
        mlflow.models.set_model(predict)
    """
    nb.write({"rated.py": source})
    with mlflow.start_run():
        logged = mlflow.pyfunc.log_model(
            name="rated",
            python_model="rated.py",
            code_paths=[str(wheel)],
            pip_requirements=[f"code/{wheel.name}", "pydantic==2.12.3"],
        )
    assert grid.deploy(logged.model_uri, "pyfunc/wheel").client.predict([1]) == 7

"""The Code tab: the Try it form's call, as code that runs in another process."""

import os
import shlex
import sys
from pathlib import Path, PurePath
from typing import Any

from cortexgrid_nb.bundle.manifest import Endpoint
from cortexgrid_nb.calling.curl import KEY_VARIABLE, create_curl_command
from cortexgrid_nb.client.deployment import Deployment
from cortexgrid_nb.client.grid import Grid
from cortexgrid_nb.notebook.render import render
from cortexgrid_nb.records import redact_credentials
from cortexgrid_nb.store.documents import Release

OPENAI_SNIPPET = """from openai import OpenAI

client = OpenAI(base_url=f"{served.url}/v1", api_key=served.headers["Authorization"].split()[1])"""


def render_snippets(
    deployment: Deployment, release: Release, endpoint: Endpoint | None, arguments: dict[str, Any], unknown: list[str]
) -> str:
    """`unknown` names the fields whose values are not in `arguments`."""
    required = (
        [name for name, kind, optional, _ in endpoint.parameters if not (optional or kind.startswith("VAR_"))]
        if endpoint
        else []
    )
    missing = list(dict.fromkeys(name for name in (*required, *unknown) if name not in arguments))
    lines = [] if release.public else [format_key_command(deployment)]
    if missing:
        lines.append(f"# PLACEHOLDER: {', '.join(missing)}. Replace it here, or fill it in under Try it.")
    if endpoint:
        lines.append(create_curl_command(deployment.url, endpoint, arguments, public=release.public))
    else:
        header = "" if release.public else f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
        lines.append(f"curl {deployment.url}/openapi.json{header}")
    python = _format_python(deployment, endpoint, arguments | dict.fromkeys(missing, ...))
    return render("deployment.snippets", python, "\n".join(lines), OPENAI_SNIPPET if release.openai_paths else "")


def format_key_command(deployment: Deployment) -> str:
    """Return a shell line that sets the key's variable, so that the key itself is never displayed or saved."""
    words = [f"{name}={shlex.quote(value)}" for name, value in _get_grid_variables(deployment.grid).items()]
    words.append(shlex.join([str(Path(sys.executable).with_name("cortexgrid-nb")), "key", str(deployment.ref)]))
    return f"{KEY_VARIABLE}=$({' '.join(words)})"


def _get_grid_variables(grid: Grid) -> dict[str, str]:
    """Return what another process needs in its environment to find this grid."""
    if grid.is_local:
        settings = {"HOME": str(Path(grid.store.uri).parent)} if "CORTEXGRID_HOME" in os.environ else {}
    else:
        settings = {
            "RAY_URL": grid.ray_url,
            "SERVE_URL": grid.serve_url,
            "MLFLOW_URI": grid.mlflow_uri,
            "STORE": grid.store.uri,
        }
    return {f"CORTEXGRID_{name}": redact_credentials(value) for name, value in settings.items()}


def _format_python(deployment: Deployment, endpoint: Endpoint | None, arguments: dict[str, Any]) -> str:
    imports, variables = [], _get_grid_variables(deployment.grid)

    def format_value(value: Any) -> str:
        if isinstance(value, PurePath):
            imports.append("from pathlib import Path")
            return f"Path({str(value)!r})"
        if isinstance(value, list):
            return f"[{', '.join(map(format_value, value))}]"
        return "..." if value is ... else repr(value)

    if endpoint:
        words = [f"{name}={format_value(value)}" for name, value in arguments.items()]
        call = f"served.client.{endpoint.name}({', '.join(words)})"
    else:
        imports.append("import requests")
        call = 'requests.get(f"{served.url}/openapi.json", headers=served.headers)'
    lines = [*(["import os"] if variables else []), *dict.fromkeys(imports), "import cortexgrid_nb as cg", ""]
    lines += [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
    return "\n".join([*lines, f"served = cg.connect().deployment({str(deployment.ref)!r})", call])

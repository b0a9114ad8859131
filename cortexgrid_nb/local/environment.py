"""The settings under which Ray runs on this machine."""

import json
import os
from pathlib import Path

from cortexgrid_nb.runtime.node.fork_server import USER_ENVIRONMENT_VARIABLE


def create_ray_environment(directory: Path, token: Path) -> dict[str, str]:
    """Loopback only, the token on, and no request to a statistics or cloud metadata host."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With this file in HOME, Ray takes the cluster as described and does not probe for a cloud provider.
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "JPY_"))}
    inherited.pop("MPLBACKEND", None)  # a kernel's inline backend does not load elsewhere
    overrides = {"HOME": str(directory), "MLFLOW_DISABLE_TELEMETRY": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    user_values = {name: os.environ.get(name) for name in overrides} | {"HOME": str(Path.home())}
    return (
        inherited
        | overrides
        | {
            USER_ENVIRONMENT_VARIABLE: json.dumps(user_values),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
    )

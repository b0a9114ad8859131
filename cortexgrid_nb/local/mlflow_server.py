"""The MLflow server of a cluster's head. It requires a password, which every node derives from Ray's token."""

import configparser
import hmac
import os
import subprocess
import sys

from cortexgrid_nb.local.home import Head, Home

USERNAME = "admin"
CREDENTIAL_CACHE_TTL_S = 3600
"""Without the cache MLflow hashes the password for every request. With one worker, a change invalidates it at once."""


def _derive_secret(home: Home, purpose: str) -> str:
    return hmac.new(home.token.read_bytes(), purpose.encode(), "sha256").hexdigest()[:32]


def create_mlflow_credentials(home: Home) -> dict[str, str]:
    """Variables keep the password out of the URI, which MLflow prints at the end of each run."""
    return {"MLFLOW_TRACKING_USERNAME": USERNAME, "MLFLOW_TRACKING_PASSWORD": _derive_secret(home, "mlflow password")}


def start_mlflow_server(home: Home, head: Head) -> subprocess.Popen[bytes]:
    config, config_path = configparser.ConfigParser(), home.path / "mlflow-auth.ini"
    config["mlflow"] = {
        "default_permission": "READ",
        "database_uri": "sqlite:///mlflow-auth.db",
        "auth_cache_ttl_seconds": str(CREDENTIAL_CACHE_TTL_S),
    }
    with config_path.open("w") as file:
        config.write(file)
    variables = {
        "MLFLOW_AUTH_CONFIG_PATH": str(config_path),
        "MLFLOW_AUTH_ADMIN_USERNAME": USERNAME,
        "MLFLOW_AUTH_ADMIN_PASSWORD": create_mlflow_credentials(home)["MLFLOW_TRACKING_PASSWORD"],
        "MLFLOW_FLASK_SERVER_SECRET_KEY": _derive_secret(home, "mlflow forms"),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    options = {
        "app-name": "basic-auth",
        "host": head.listen_ip,
        "port": head.mlflow_port,
        "workers": 1,
        "backend-store-uri": home.mlflow_uri,
        "artifacts-destination": home.path / "mlartifacts",
        "allowed-hosts": "*",  # a proxy in front has its own name, and every request needs the password
        "cors-allowed-origins": head.mlflow_url,
        "uvicorn-opts": "--no-access-log",
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    return subprocess.Popen(command, cwd=home.path, env=os.environ | variables)

"""Translates a node's pip configuration into options for uv, which does not read it."""

from __future__ import annotations

import configparser
import os
import sys
from pathlib import Path

from cortexgrid_nb.errors import ServiceError

# pip's option, uv's environment variable, and the separator of a list in that variable.
_VARIABLES = (
    ("index-url", "UV_DEFAULT_INDEX", " "),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
    ("constraint", "UV_CONSTRAINT", " "),
    ("cert", "SSL_CERT_FILE", " "),
    ("client-cert", "SSL_CLIENT_CERT", " "),
    ("proxy", "ALL_PROXY", " "),
)


def get_uv_settings() -> tuple[list[str], dict[str, str]]:
    """Return the flags and the environment for uv. Variables that are already set take precedence."""
    options = _read_pip_options()
    if "UV_INDEX_URL" in os.environ:
        options.pop("index-url", None)
    variables = {name: separator.join(options[key].split()) for key, name, separator in _VARIABLES if options.get(key)}
    if options.get("extra-index-url"):
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # pip's behaviour: all indexes have equal priority
    no_index = options.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return ["--no-index"] if no_index else [], variables | dict(os.environ)


def _read_pip_options() -> dict[str, str]:
    """Later sources override earlier ones, in pip's order. A node need not have pip."""
    options: dict[str, str] = {}
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_list_config_files())
    except (configparser.Error, UnicodeDecodeError) as error:
        # The message would quote the line, which may hold a password.
        source = getattr(error, "source", "a pip.conf")
        raise ServiceError(f"Cannot parse {source} on the node: {type(error).__name__}") from None
    for section in filter(parser.has_section, ("global", "install")):
        options |= {key.removeprefix("--").replace("_", "-"): value for key, value in parser.items(section)}
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            options[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return options


def _list_config_files() -> list[Path]:
    explicit_path = os.environ.get("PIP_CONFIG_FILE")
    if explicit_path == os.devnull:
        return []
    system_directories = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    paths = [*(Path(directory, "pip", "pip.conf") for directory in system_directories), Path("/etc/pip.conf")]
    if not (explicit_path and os.path.exists(explicit_path)):
        user_directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        paths += [Path.home() / ".pip" / "pip.conf", user_directory / "pip" / "pip.conf"]
    paths.append(Path(sys.prefix, "pip.conf"))
    return [*paths, Path(explicit_path)] if explicit_path else paths

"""What a class must look like to be served, and the description of its endpoints."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import Format

from cortexgrid_nb.bundle.distributions import find_local_paths
from cortexgrid_nb.bundle.hints import find_annotation_names, get_signature
from cortexgrid_nb.bundle.manifest import Endpoint, Manifest
from cortexgrid_nb.bundle.source import parse_snippet
from cortexgrid_nb.errors import BundleError, InvalidRequest
from cortexgrid_nb.protocol import openai
from cortexgrid_nb.serve import APP_MARK, BATCH_MARK, HOOK_MARK, OPENAI_MARK

PROVIDED = ("weights", "config", "family", "suffix", "run_name")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
INFERENCE_METHODS = frozenset(
    {"forward", "generate", "predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples"}
    | {"transform", "inverse_transform", "kneighbors", "encode", "encode_query", "encode_document", "decode"}
    | {"embed", "embed_query", "embed_documents", "similarity", "rank", "classify", "transcribe", "infer", "invoke"}
)
"""The methods that are served even when they are inherited from an installed library."""


def list_endpoint_names(cls: type) -> list[str]:
    """Return the public methods that the user's classes define, and the inherited `INFERENCE_METHODS`.

    If `cls` is itself installed, the classes of its own package count as the user's.
    """
    own_package = cls.__module__.partition(".")[0]

    def is_endpoint(name: str) -> bool:
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if owner is None or name.startswith("_"):
            return False
        member = vars(owner)[name]
        # scikit-learn adds its `set_*_request` descriptors to every subclass.
        is_generated = type(member).__name__ == "RequestMethod"
        is_inherited = owner.__module__.partition(".")[0] != own_package and _is_library_class(owner)
        if is_generated or hasattr(member, HOOK_MARK) or (is_inherited and name not in INFERENCE_METHODS):
            return False
        is_binding = hasattr(type(member), "__get__") and not inspect.isdatadescriptor(member)
        return is_binding and callable(getattr(cls, name, None)) and not isinstance(member, type)

    return list(filter(is_endpoint, dir(cls)))


def list_hook_names(cls: type, kind: str) -> list[str]:
    members = ((name, inspect.getattr_static(cls, name, None)) for name in dir(cls))
    return [name for name, member in members if inspect.isfunction(member) and kind in vars(member).get(HOOK_MARK, ())]


def list_endpoint_methods(cls: type) -> list[Callable[..., Any]]:
    return [] if hasattr(cls, APP_MARK) else [getattr(cls, name) for name in list_endpoint_names(cls)]


def find_openai_methods(cls: type) -> dict[str, str]:
    """Return the name of the method for each OpenAI path that `cls` serves."""
    methods: dict[str, str] = {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not inspect.isfunction(function) or (kind := getattr(function, OPENAI_MARK, None)) is None:
            continue
        paths = openai.PATHS_BY_DECORATOR[kind]
        if other_name := methods.get(paths[0]):
            raise InvalidRequest(f"{cls.__name__} marks both {other_name} and {name} @cg.serve.{kind}; keep one")
        if name.startswith("_") or hasattr(cls, APP_MARK):
            raise InvalidRequest(
                f"{cls.__name__}.{name}: @cg.serve.{kind} needs a public method, in a class without @cg.serve.ingress"
            )
        methods |= dict.fromkeys(paths, name)
    return methods


def list_openai_paths(cls: type) -> tuple[str, ...]:
    """Return the paths at which `grid.openai_url` reaches `cls`: those of its marked methods, or of its own routes."""
    if not hasattr(cls, APP_MARK):
        return tuple(find_openai_methods(cls))
    return tuple(dict.fromkeys(_find_openai_routes(getattr(cls, APP_MARK))))


def _find_openai_routes(app: Any) -> Iterator[str]:
    from fastapi.routing import iter_route_contexts
    from starlette.routing import Match, Mount

    def accepts_post(routes: Any, scope: dict[str, Any]) -> bool:
        for route in routes:
            match, child_scope = route.matches(dict(scope))
            if match is Match.FULL:
                has_routes = isinstance(route, Mount) and route.routes
                return not has_routes or accepts_post(route.routes, scope | child_scope)
        return False

    declared_paths = [route.path or "" for route in iter_route_contexts(app.routes)]
    if any(f"{path}/".startswith("/v1/") for path in declared_paths):
        for path in (*openai.POST_PATHS, *(path for path in declared_paths if re.fullmatch(r"/v1/[^{]+", path))):
            if accepts_post(app.routes, {"type": "http", "method": "POST", "path": path, "headers": []}):
                yield path


def read_cors_options(cls: type) -> dict[str, Any] | None:
    """Return the arguments of the CORSMiddleware of the class's own FastAPI application, as plain data."""
    for middleware in getattr(getattr(cls, APP_MARK, None), "user_middleware", ()):
        if (middleware.cls.__module__, middleware.cls.__name__) == ("starlette.middleware.cors", "CORSMiddleware"):
            _, *options = (
                get_signature(middleware.cls).bind(None, *middleware.args, **middleware.kwargs).arguments.items()
            )
            return {
                name: sorted(value)
                if isinstance(value, list | tuple | set | frozenset)
                else getattr(value, "pattern", value)
                for name, value in options
            }
    return None


def _is_library_class(cls: type) -> bool:
    if cls.__module__ == "__main__":
        return False
    return not find_local_paths(cls.__module__.partition(".")[0])


def get_constructor_parameters(cls: Any) -> list[inspect.Parameter]:
    if cls.__init__ is object.__init__:  # parsing a builtin's signature copies `sys.modules`
        return []
    parameters = list(get_signature(cls.__init__).parameters.values())[1:]
    return [parameter for parameter in parameters if parameter.kind not in VARIADIC]


def check_class(cls: Any) -> None:
    if not isinstance(cls, type):
        raise InvalidRequest(f"only a class can be served, not a {type(cls).__name__}; pass the class itself")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))  # type: ignore[attr-defined]
        raise InvalidRequest(f"{cls.__name__} is abstract; define {missing}")
    for parameter in get_constructor_parameters(cls):
        if parameter.name not in PROVIDED and parameter.default is parameter.empty:
            raise InvalidRequest(
                f"{cls.__name__}.__init__ needs `{parameter.name}`, but can only be given {', '.join(PROVIDED)}; "
                "give it a default, or read it from config"
            )
    find_openai_methods(cls)
    if not hasattr(cls, APP_MARK) and not list_endpoint_names(cls):
        raise InvalidRequest(f"{cls.__name__} has no public method to serve; add one, such as `predict`")


def check_weights(cls: type, has_weights: bool) -> None:
    if not has_weights and any(p.name == "weights" and p.default is p.empty for p in get_constructor_parameters(cls)):
        raise InvalidRequest(f"{cls.__name__}.__init__ asks for `weights`; pass --weights PATH")


def check_python(manifest: Manifest, cluster: tuple[int, int]) -> None:
    """Raise BundleError if the bundle holds bytecode or syntax that the `cluster` Python version cannot run."""
    if manifest.python == cluster:
        return
    versions = "it was bundled on Python {}.{} and the cluster runs {}.{}".format(*manifest.python, *cluster)
    if manifest.bytecode:
        raise BundleError(
            f"the source of {', '.join(manifest.bytecode)} was not found, so it was bundled as bytecode, "
            f"but {versions}; define it in a cell or a module"
        )
    for snippet in manifest.snippets.values():
        try:
            parse_snippet(snippet, cluster)
        except SyntaxError as error:
            raise BundleError(f"{snippet.qualname} ({snippet.source_name}): {error.msg}; {versions}") from None


def is_stream(method: Callable[..., Any]) -> bool:
    checks = (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(check(function) for check in checks for function in (method, inspect.unwrap(method)))


def describe_endpoints(cls: type) -> tuple[Endpoint, ...]:
    """Return those that a client can call."""
    names = [] if hasattr(cls, APP_MARK) else list_endpoint_names(cls)
    return tuple(describe_endpoint(cls, name) for name in names if not find_request_parameter(getattr(cls, name)))


def find_request_parameter(method: Callable[..., Any]) -> str | None:
    """Return the name of the parameter that is annotated as starlette's `Request`, if the method has one."""
    request_class = getattr(sys.modules.get("starlette.requests"), "Request", None)
    scope = getattr(inspect.unwrap(method), "__globals__", {})
    for name, parameter in get_signature(method).parameters.items() if request_class else ():
        hint = parameter.annotation
        if isinstance(hint, str):
            first, *attributes = hint.split(".")
            hint = functools.reduce(lambda owner, part: getattr(owner, part, None), attributes, scope.get(first))
        if hint is request_class:
            return name
    return None


def describe_endpoint(cls: type, name: str) -> Endpoint:
    method = getattr(cls, name)
    parameters = list(get_signature(method).parameters.values())
    if not isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
        if not parameters:
            raise InvalidRequest(f"{cls.__name__}.{name} takes no `self`; add it, or mark it @staticmethod")
        parameters = parameters[parameters[0].kind not in VARIADIC :]

    def format_annotation(parameter: inspect.Parameter) -> str:
        hint = parameter.annotation
        if any(find_annotation_names(hint)):
            text = get_signature(method, Format.STRING).parameters[parameter.name].annotation
        else:
            text = "" if hint is parameter.empty else inspect.formatannotation(hint).replace("__main__.", "")
        return re.sub(r"^\w+\[(.*)\]$", r"\1", text) if hasattr(method, BATCH_MARK) else text

    described = tuple((p.name, p.kind.name, p.default is not p.empty, format_annotation(p)) for p in parameters)
    return Endpoint(name, described, inspect.getdoc(method) or "")

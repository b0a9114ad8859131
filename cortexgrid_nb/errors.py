"""Every exception that the package raises on purpose."""

from __future__ import annotations

import builtins


class CortexGridError(Exception):
    """The base class. Each message names the cause and, where there is one, the next step."""

    endpoint = ""
    """The `MODEL.METHOD` whose call failed, if the error comes from a model's client."""
    status_code: int | None = None
    """The HTTP status of that call."""

    def _render_traceback_(self) -> list[str]:
        # IPython prints this in place of the frames of this package, which are irrelevant to the user.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}", *getattr(self, "__notes__", ())]


class InvalidRequest(CortexGridError, ValueError):
    """A name, size, path or setting is wrong. Nothing was changed."""


class BundleError(CortexGridError):
    """The class references a value that cannot be serialized."""


class DoesNotFit(CortexGridError):
    """No node of the grid could hold a replica, even if it were empty."""


class NotFound(CortexGridError, LookupError):
    """There is no such model, deployment, secret or stored object."""


class Conflict(CortexGridError):
    """The request collides with another user's model or with a deployment in place."""


class ServiceError(CortexGridError):
    """Ray, MLflow, the store or the controller is unreachable, or rejected the request."""


class StoreError(CortexGridError):
    """Stored data is damaged, or was written in a newer format."""


class WaitTimeout(CortexGridError, TimeoutError):
    """A timeout passed. The message names the awaited condition."""


class ModelDeployFailed(CortexGridError):
    """A version could not start. The message holds the model's own traceback."""


class ModelError(CortexGridError):
    """An endpoint raised. If it raised a built-in exception, this is also an instance of that type."""

    def __init__(self, type_name: str, message: str, traceback: str = "") -> None:
        Exception.__init__(self, f"{type_name}: {message}\n{traceback}".rstrip())
        self.type_name = type_name
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[object, ...]:
        # `create` defines the class at run time, so pickle cannot look it up by name.
        return ModelError.create, (self.type_name, self.message, self.traceback), vars(self)

    @classmethod
    def create(cls, type_name: str, message: str, traceback: str = "") -> ModelError:
        builtin = getattr(builtins, type_name, None)
        # A StopIteration would silently end the caller's loop; groups need members; a SyntaxError hides its text.
        excluded_types = (StopIteration, StopAsyncIteration, BaseExceptionGroup, SyntaxError)
        if isinstance(builtin, type) and issubclass(builtin, Exception) and not issubclass(builtin, excluded_types):
            combined_type: type[ModelError] = type(cls.__name__, (cls, builtin), {})
            return combined_type(type_name, message, traceback)
        return cls(type_name, message, traceback)

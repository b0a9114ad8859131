"""Decides whether a live instance is still as `__init__` left it, which an in-place update requires."""

from __future__ import annotations

import asyncio
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.library_settings import capture_settings
from cortexgrid_nb.bundle.load import LoadedBundle
from cortexgrid_nb.bundle.manifest import format_unit_key
from cortexgrid_nb.runtime.replica.model.state_digest import StateHasher, UninspectableState, read_attributes
from cortexgrid_nb.runtime.replica.output import get_source_name

TORCH_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


class InstanceState:
    """Digests of everything that an in-place update keeps, taken before the first request."""

    def __init__(self, instance: Any, bundle: LoadedBundle) -> None:
        self._instance = instance
        self._local_packages = {
            file.path.partition("/")[0].removesuffix(".py") for file in bundle.manifest.modules.files
        }
        self._user_packages = {rebuild.NOTEBOOK, *self._local_packages}
        self._digests, self._definitions = self._hash_setup(bundle)
        self.large_value_digests = self.hash_large_values(bundle)
        self._initial_threads = {thread for thread in threading.enumerate() if not _is_pool_worker(thread)}

    def hash_large_values(self, bundle: LoadedBundle) -> dict[str, bytes | str]:
        """Return, by unit key, the digests that the large values of `bundle` had when they were loaded."""
        return {
            key: self.large_value_digests[key] if key in bundle.reused_keys else self._hash_value(bundle.values[key])
            for key in bundle.large_value_keys
        }

    def find_version_dependency(self, bundle: LoadedBundle) -> str | None:
        """Return why the instance is bound to the classes or functions of `bundle`, if it is."""
        replaceable_ids = bundle.find_replaceable_ids()
        for definition in self._definitions:
            if id(definition) in replaceable_ids:
                return f"the instance refers to `{definition.__qualname__}`, which the update would define again"
        for key, unit in bundle.manifest.units.items():
            if unit.kind == "class" and (name := _find_assigned_class_attribute(bundle, key)):
                return f"the class attribute `{unit.name}.{name}` was assigned in the replica"
        return None

    def find_mutation(self, bundle: LoadedBundle, next_bundle: LoadedBundle) -> str | None:
        """Return what has changed since `__init__`, if anything that `next_bundle` would take over has."""
        digests, _ = self._hash_setup(bundle)
        expected_digests = dict(self._digests)
        for key in next_bundle.reused_keys & self.large_value_digests.keys():
            name = f"`{format_unit_key(key)}`"
            digests[name], expected_digests[name] = self._hash_value(bundle.values[key]), self.large_value_digests[key]
        # Digests are cumulative, so an added or removed name would also change those after it.
        if names := digests.keys() ^ expected_digests.keys():
            return f"{min(names)} has changed since __init__"
        for name, digest in digests.items():
            if isinstance(digest, str):
                return f"{name} may have changed since __init__: {digest}"
            if digest != expected_digests[name]:
                return f"{name} has changed since __init__"
        return None

    def find_background_work(self) -> str | None:
        """Return the thread or task that an endpoint left running, if there is one. Call this on the event loop."""
        frames = sys._current_frames()
        for thread in set(threading.enumerate()) - self._initial_threads:
            frame = frames.get(thread.ident or 0)
            filenames = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(frame)] if frame else []
            if isinstance(thread, threading.Timer) or any(map(get_source_name, filenames)):
                return f"the thread {thread.name!r}, started after __init__, runs the previous code"
        for task in asyncio.all_tasks():
            coroutine: Any = task.get_coro()
            while code := getattr(coroutine, "cr_code", None):
                if get_source_name(code.co_filename):
                    return f"a task still runs `{code.co_qualname}` of the previous code"
                coroutine = coroutine.cr_await
        return None

    def _hash_value(self, value: Any, hasher: StateHasher | None = None) -> bytes | str:
        """Return the digest of `value`, or the reason why it has none."""
        try:
            return (hasher or StateHasher(self._user_packages, self._instance)).compute_digest(value)
        except UninspectableState as error:
            return f"the state of a {error} cannot be inspected"
        except Exception as error:  # for example, a thread of the model resized a container
            return f"inspecting it raised {type(error).__name__}"

    def _hash_setup(self, bundle: LoadedBundle) -> tuple[dict[str, bytes | str], list[Any]]:
        hasher = StateHasher(self._user_packages, self._instance)
        digests = {name: self._hash_value(value, hasher) for name, value in self._list_roots(bundle)}
        return digests, hasher.definitions

    def _list_roots(self, bundle: LoadedBundle) -> Iterator[tuple[str, Any]]:
        for name, value in sorted(read_attributes(self._instance).items()):
            yield f"`self.{name}`", value
        for name in sorted(bundle.setup_names & bundle.scope.keys()):
            yield f"`{name}`", bundle.scope[name]
        for key in sorted(bundle.setup_keys):
            if bundle.manifest.units[key].kind == "member":
                yield f"`{format_unit_key(key)}`", bundle.values[key]
        for module_name, module in sorted(sys.modules.copy().items()) if self._local_packages else ():
            if module_name.partition(".")[0] in self._local_packages:
                for name, value in sorted(vars(module).items()):
                    if not name.startswith("__"):
                        yield f"`{module_name}.{name}`", value
        yield "a library's global setting", repr(capture_settings())
        torch_module = sys.modules.get("torch.nn.modules.module")
        yield (
            "torch's global hook list",
            [key for name in TORCH_GLOBAL_HOOKS for key in getattr(torch_module, name, ())],
        )


def _is_pool_worker(thread: threading.Thread) -> bool:
    """A pool's thread exists from `__init__` on, but runs whatever an endpoint submits later."""
    return getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"


def _find_assigned_class_attribute(bundle: LoadedBundle, class_key: str) -> str | None:
    loaded_members = bundle.class_members[class_key]
    for name, value in vars(bundle.values[class_key]).items():
        if not name.startswith("__") and (name not in loaded_members or loaded_members[name] is not value):
            return str(name)
    return None

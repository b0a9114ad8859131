"""Hashes the object graph that a model instance holds, so that a later change to it can be detected.

Builtin containers go through the C pickler into a hash function. Every other object is replaced by a placeholder,
and its state is hashed afterwards, so the depth of the graph is not limited by the stack.
"""

from __future__ import annotations

import copyreg
import functools
import gc
import pickle
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from typing import Any

import mmh3

from cortexgrid_nb.bundle.pickling import is_importable

# Connections, synchronization, logging and immutable runtimes: their internal state holds no results.
IDENTITY_PACKAGES = frozenset(
    {"_asyncio", "_contextvars", "_socket", "_ssl", "_thread", "aiohttp", "anyio", "botocore", "concurrent"}
    | {"cortexgrid_nb", "httpcore", "httpx", "logging", "onnxruntime", "ray", "socket", "ssl", "urllib3", "uvloop"}
)
IDENTITY_TYPES = frozenset(
    {"builtins.PyCapsule", "builtins.code", "builtins.getset_descriptor", "builtins.member_descriptor"}
    | {"builtins.method_descriptor", "builtins.wrapper_descriptor", "builtins.module", "weakref.ReferenceType"}
    | {"threading.Condition", "threading.Thread", "asyncio.locks.Lock", "asyncio.locks.Semaphore"}
    | {"asyncio.events.AbstractEventLoop", "requests.adapters.BaseAdapter", "ctypes.CDLL"}
)
# Not picklable, but all their state is visible to the garbage collector.
TRANSPARENT_TYPES = frozenset(
    {"builtins.cell", "builtins.classmethod", "builtins.staticmethod", "builtins.property", "builtins.mappingproxy"}
    | {"builtins.dict_items", "builtins.dict_keys", "builtins.dict_values", "builtins.method", "_thread._local"}
)
# Attributes that a library writes during inference and that no later result depends on.
IGNORED_ATTRIBUTES = {
    "transformers.pipelines.base.Pipeline": {"call_count"},
    # The tokenizer sets its backend's padding and truncation on every call.
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": {"_tokenizer", "deprecation_warnings"},
    "transformers.modeling_utils.PreTrainedModel": {"_output_capturing_hooks_installed"},
    "scipy.sparse._base._spbase": {"_has_canonical_format", "_has_sorted_indices"},
}
# transformers installs these hooks when a call first asks for hidden states. They do nothing in other calls.
IGNORED_HOOK_MODULE = "transformers.utils.output_capturing"
CHAT_ENGINE_TYPE = "cortexgrid_nb.engine.chat_engine.ChatEngine"
LRU_CACHE_TYPE: Any = type(functools.cache(len))


class UninspectableState(Exception):
    """An object keeps its state where Python cannot read it. The argument is the name of its type."""


class StateHasher(pickle.Pickler):
    """`user_packages` are the top-level modules of the user's code, whose classes and functions hold state too."""

    def __init__(self, user_packages: Collection[str], instance: Any) -> None:
        self._hash = mmh3.mmh3_x64_128()
        super().__init__(types.SimpleNamespace(write=self._hash.update), 5, buffer_callback=self._hash_buffer)
        self._user_packages, self._instance = user_packages, instance
        self._pending: deque[Any] = deque()
        self._readers: dict[type, Callable[[Any], Any]] = {}
        self._self_evaluating_ids: set[int] = set()
        self.definitions: list[Any] = []
        """The user's classes and functions that the hashed values refer to."""

    def compute_digest(self, value: Any) -> bytes:
        """Return a digest of `value` and of all that was hashed before it. Raises UninspectableState."""
        self._pending.clear()
        self.dump(value)
        while self._pending:
            self.dump(self._read_state(self._pending.popleft()))
        return self._hash.digest()

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        self._pending.append(value)
        return int, ()

    def _hash_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self._hash.update(buffer.raw())

    def _is_user_defined(self, definition: Any) -> bool:
        return str(getattr(definition, "__module__", "")).partition(".")[0] in self._user_packages

    def _read_state(self, value: Any) -> Any:
        value_type = type(value)
        if value_type not in self._readers:
            self._readers[value_type] = self._select_reader(value_type)
        return None if value is self._instance else self._readers[value_type](value)

    def _select_reader(self, value_type: type) -> Callable[[Any], Any]:
        """Return the function that reads the state of a `value_type` object."""
        if issubclass(value_type, type | types.FunctionType) or value_type is LRU_CACHE_TYPE:
            return self._read_definition
        type_names = [f"{base.__module__}.{base.__qualname__}" for base in value_type.__mro__]
        if CHAT_ENGINE_TYPE in type_names:  # its cache and its threads hold no results
            return lambda engine: (engine.model, engine.tokenizer)
        if not TRANSPARENT_TYPES.isdisjoint(type_names):
            return gc.get_referents
        if not IDENTITY_TYPES.isdisjoint(type_names) or value_type.__module__.partition(".")[0] in IDENTITY_PACKAGES:
            return (lambda value: (id(value), read_attributes(value))) if self._is_user_defined(value_type) else id
        if reader := next((NATIVE_READERS[name] for name in type_names if name in NATIVE_READERS), None):
            return reader
        hooks = (value_type.__reduce_ex__, value_type.__reduce__, value_type.__getstate__)
        if any(map(self._is_user_defined, hooks)):  # such a hook typically omits the caches
            is_container = issubclass(value_type, dict | list | set)
            return lambda value: (value_type, read_attributes(value), is_container and gc.get_referents(value))
        ignored_names = {name for type_name in type_names for name in IGNORED_ATTRIBUTES.get(type_name, ())}
        for base in value_type.__mro__:
            if not self._is_user_defined(base):
                members = vars(base).items()
                ignored_names |= {name for name, member in members if type(member) is functools.cached_property}
        if "torch.nn.modules.module.Module" in type_names:
            is_self_evaluating = any(name.startswith("sentence_transformers.") for name in type_names)
            return functools.partial(self._read_torch_module, ignored_names, is_self_evaluating)
        return functools.partial(_reduce_object, ignored_names)

    def _read_torch_module(self, ignored_names: set[str], is_self_evaluating: bool, module: Any) -> Any:
        """A self-evaluating module calls `eval()` before each inference, so its `training` flags hold no state."""
        if is_self_evaluating and id(module) not in self._self_evaluating_ids:
            self._self_evaluating_ids.update(map(id, module.modules()))
        state = {
            name: item
            for name, item in vars(module).items()
            if name not in ignored_names and (type(item) is not OrderedDict or item)  # most hook tables are empty
        }
        hooks = state.pop("_forward_hooks", {}).values()
        if id(module) in self._self_evaluating_ids:
            del state["training"]
        return type(module), state, [hook for hook in hooks if getattr(hook, "__module__", "") != IGNORED_HOOK_MODULE]

    def _read_definition(self, definition: Any) -> Any:
        if self._is_user_defined(definition):
            self.definitions.append(definition)
        elif isinstance(definition, type) or is_importable(definition):
            return id(definition)
        if isinstance(definition, type):
            members = sorted(vars(definition).items())
            return definition.__bases__, [
                (name, member)
                for name, member in members
                if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
            ]
        if not isinstance(definition, types.FunctionType):
            return definition.__wrapped__, definition.cache_info()[1:]
        defaults = definition.__defaults__, definition.__kwdefaults__
        return id(definition.__code__), defaults, definition.__closure__, vars(definition)


def _reduce_object(ignored_names: set[str], value: Any) -> Any:
    """Return the state that pickle would save, which is how a library exposes its native data."""
    value_type = type(value)
    try:
        reducer: Any = copyreg.dispatch_table.get(value_type)
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    except Exception:
        if attributes := read_attributes(value):
            return value_type, attributes
        if value_type.__module__.partition(".")[0] == "torch":  # handles, streams and compiled graphs
            return id(value)
        raise UninspectableState(f"{value_type.__module__}.{value_type.__qualname__}") from None
    if isinstance(reduced, str):
        return id(value)
    _, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
    if ignored_names and type(state) is dict:
        state = {name: item for name, item in state.items() if name not in ignored_names}
        if "_tokenizer" in ignored_names:
            state["added_tokens"] = value.get_added_vocab()
    return value_type, arguments, state, list(list_items or ()), list(dict_items or ())


def read_attributes(value: Any) -> dict[str, Any]:
    """Return the `__dict__` and slot values of an object, whatever its `__getstate__` does."""
    state: Any = object.__getstate__(value)
    dictionary, slots = state if isinstance(state, tuple) else (state, {})
    return dict(dictionary or {}) | dict(slots)


def _read_buffer_state(buffer: Any) -> Any:
    return id(buffer), None if memoryview(buffer).readonly else pickle.PickleBuffer(buffer)


def _read_file_state(file: Any) -> Any:
    return id(file), not file.closed and file.readable() and file.seekable() and file.tell()


def _read_tensor_state(tensor: Any) -> Any:
    """Checksum a tensor on its own device. The version counter alone misses writes through `.data` and `.numpy()`."""
    torch = sys.modules["torch"]
    checksum = None
    if tensor.layout is torch.strided and not tensor.is_meta and type(tensor.data) is torch.Tensor:
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        aligned_size = len(data) // 8 * 8
        words = data[:aligned_size].view(torch.int64)
        # NumPy sums on one thread. Torch's thread pool is slower on busy cores, and unsafe to start before a fork.
        checksum = int((words.numpy() if words.is_cpu else words).sum()), data[aligned_size:].tolist()
    version = None if tensor.is_inference() else tensor._version
    gradient = tensor.grad if tensor.is_leaf else None
    metadata = f"{tensor.dtype} {tensor.device} {tensor.shape} {tensor.requires_grad}"
    return id(tensor) if tensor.is_leaf and checksum is None else 0, metadata, checksum, version, gradient, vars(tensor)


# By type name, how to read objects that pickle would refuse, or copy at great cost.
NATIVE_READERS: dict[str, Callable[[Any], Any]] = {
    "torch.Tensor": _read_tensor_state,
    "torch.jit._script.ScriptModule": lambda module: (module.training, dict(module.state_dict(keep_vars=True))),
    "numpy.memmap": lambda array: id(array) if array.mode == "r" else array.view(sys.modules["numpy"].ndarray),
    "tokenizers.Tokenizer": lambda tokenizer: (
        id(tokenizer),
        repr((tokenizer.get_added_tokens_decoder(), tokenizer.padding, tokenizer.truncation)),
    ),
    "sqlite3.Connection": lambda connection: (id(connection), connection.total_changes),
    "builtins.memoryview": _read_buffer_state,
    "mmap.mmap": _read_buffer_state,
    "_io.BufferedRandom": _read_file_state,
    "_io.BufferedReader": _read_file_state,
    "_io.BufferedWriter": _read_file_state,
    "_io.TextIOWrapper": _read_file_state,
}

"""Serializes a class into a bundle."""

from __future__ import annotations

import contextlib
import hashlib
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cortexgrid_nb.bundle import rebuild
from cortexgrid_nb.bundle.annotation_packages import list_annotation_packages
from cortexgrid_nb.bundle.collect import Collector
from cortexgrid_nb.bundle.conflicts import check_overrides
from cortexgrid_nb.bundle.distributions import merge_requirements, parse_requirements, pin_requirements
from cortexgrid_nb.bundle.interface import (
    check_class,
    describe_endpoints,
    list_endpoint_methods,
    list_openai_paths,
    read_cors_options,
)
from cortexgrid_nb.bundle.library_settings import LibrarySettings, capture_log_levels, capture_settings
from cortexgrid_nb.bundle.local_modules import LocalModules
from cortexgrid_nb.bundle.manifest import Manifest, Unit
from cortexgrid_nb.bundle.references import find_references
from cortexgrid_nb.errors import BundleError
from cortexgrid_nb.records import format_size
from cortexgrid_nb.serve import APP_MARK
from cortexgrid_nb.store.store import map_in_parallel

MAX_BUNDLE_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    blobs: dict[str, bytes | memoryview]
    warnings: tuple[str, ...] = ()

    def override_requirements(self, pip: Sequence[str]) -> Bundle:
        check_overrides(self.manifest.requirements, overrides := parse_requirements(pip))
        requirements = merge_requirements(self.manifest.requirements, overrides)
        return replace(self, manifest=replace(self.manifest, requirements=requirements))


def build_bundle(cls: type, pip: Sequence[str] = ()) -> Bundle:
    """Raises BundleError if the class references a value that cannot be serialized."""
    overrides = parse_requirements(pip)
    check_class(cls)
    scope = vars(sys.modules[rebuild.NOTEBOOK])
    local = LocalModules()
    variables: list[Any] = []
    while True:  # the variables of local modules can reference more code, and that code more modules
        collector = Collector(cls, scope, variables)
        imports = {key: _list_imports(collector, key) for key in collector.items}
        modules: dict[str, bool] = {}
        mentioned: set[str] = set()
        for key, pickler in collector.context.units.items():
            all_references = [find_references(function.__code__) for function, _ in pickler.functions]
            mentioned.update(*(references.attributes for references in all_references))
            lazy = [name for references in all_references for name in references.imports]
            for name in (*imports[key], *lazy, *pickler.modules):
                modules[name] = modules.get(name, False) or pickler.modules.get(name, False)
        for name in modules:
            local.add(name)
        reachable_variables = list(local.find_variables(mentioned))
        if len(reachable_variables) <= len(variables):
            break
        variables = reachable_variables

    module_tree, files = local.build_tree()
    blobs: dict[str, bytes | memoryview] = dict(files)
    units = {key: _build_unit(collector, key, imports[key], blobs) for key in collector.items}
    if (size := sum(map(len, blobs.values()))) > MAX_BUNDLE_BYTES:
        largest = max(units.values(), key=lambda unit: unit.size)
        raise BundleError(
            f"the class references {format_size(size)}, over the limit of {format_size(MAX_BUNDLE_BYTES)}; "
            f"save `{largest.name}` ({format_size(largest.size)}) to a file and pass it with --weights"
        )
    picklers = collector.context.units.values()
    unbundled_names = [name for name in scope if f"name:{name}" not in units and not collector.is_kernel_name(name)]
    requirements = pin_requirements(dict.fromkeys(sorted(local.external_imports), False) | modules, overrides)
    decoders = list_annotation_packages(list_endpoint_methods(cls), collector.type_imports)
    manifest = Manifest(
        class_name=cls.__name__,
        root=collector.root,
        units=units,
        snippets={key: snippet for pickler in picklers for key, snippet in pickler.snippets.items()},
        modules=module_tree,
        requirements=merge_requirements(parse_requirements(decoders), requirements),
        endpoints=describe_endpoints(cls),
        own_routes=hasattr(cls, APP_MARK),
        python=sys.version_info[:2],
        bytecode=tuple(dict.fromkeys(name for pickler in picklers for name in pickler.bytecode)),
        omitted_names=tuple(
            n for n in unbundled_names if collector.dynamic and not re.fullmatch(r"_+|_i*\d*|_.h|__\w+__", n)
        ),
        restart_reason=collector.restart_reason,
        library_settings=_capture_library_settings(collector, local, modules),
        tensor_bytes=sum(pickler.tensor_bytes.total() for pickler in picklers),
        cuda_bytes=sum(pickler.tensor_bytes["cuda"] for pickler in picklers),
        callees=tuple(sorted({name for pickler in picklers for name in pickler.callees})),
        openai_paths=list_openai_paths(cls),
        app_cors=read_cors_options(cls),
    )
    return Bundle(manifest, blobs, () if {"eval", "train"} & mentioned else tuple(_warn_of_training_mode(collector)))


def _warn_of_training_mode(collector: Collector) -> Iterator[str]:
    for key, pickler in collector.context.units.items():
        if pickler.training_layers:
            name, layers = collector.items[key].name, " and ".join(sorted(pickler.training_layers))
            yield f"`{name}` is in training mode, in which {layers} changes each response; call .eval() on it first"


def _capture_library_settings(collector: Collector, local: LocalModules, modules: Iterable[str]) -> LibrarySettings:
    packages = {module.partition(".")[0] for module in (*modules, *local.external_imports)}
    logger_names = {rebuild.NOTEBOOK, *local.top_levels}
    for pickler in collector.context.units.values():
        for function, _ in pickler.functions:
            if "getLogger" in (references := find_references(function.__code__)).attributes:
                logger_names.update(references.strings)
    return capture_settings(packages) | capture_log_levels(logger_names)


def _list_imports(collector: Collector, key: str) -> tuple[str, ...]:
    """Return the modules to import before unit `key` loads. `xml` has the attribute `dom` only after its import."""
    pickler = collector.context.units[key]
    module_names = set(pickler.modules)
    for function, _ in pickler.functions:
        references = find_references(function.__code__)
        variables = {name: collector.context.scope.get(name) for name in references.required}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                variables[name] = cell.cell_contents
        for name, *attributes in references.attribute_paths:
            if isinstance(module := variables.get(name), types.ModuleType):
                module_names.update(_find_submodules(module.__name__, attributes, references.attributes))
    return tuple(sorted(name for name in module_names if name != rebuild.NOTEBOOK and name in sys.modules))


def _find_submodules(package: str, path: list[str], all_attributes: set[str]) -> Iterator[str]:
    """Yield the imported submodules of `package` along the attribute `path`.

    If `path` ends at a module, the code passes that module on, and may read any of `all_attributes` from it.
    """
    for attribute in path[:1] or all_attributes:
        if (submodule := f"{package}.{attribute}") in sys.modules:
            yield submodule
            yield from _find_submodules(submodule, path[1:], all_attributes)


def _build_unit(collector: Collector, key: str, imports: tuple[str, ...], blobs: dict[str, bytes | memoryview]) -> Unit:
    item, pickler = collector.items[key], collector.context.units[key]
    parts: list[bytes | memoryview] = [pickler.data.getvalue(), *pickler.buffers]
    digests = map_in_parallel(lambda part: hashlib.sha256(part).hexdigest(), parts)
    blobs.update(zip(digests, parts, strict=True))
    return Unit(
        kind=item.kind,
        owner=item.owner,
        name=item.name,
        blob=digests[0],
        buffers=tuple(digests[1:]),
        size=sum(map(len, parts)),
        type_name="class" if isinstance(item.value, type) else type(item.value).__name__,
        refs=tuple(pickler.refs),
        uses=tuple(item.uses),
        imports=imports,
        has_code=pickler.has_code,
        setup=item.setup or bool(collector.restart_reason),
    )

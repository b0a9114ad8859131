"""What a function references: notebook names, imports, and members of its own class."""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from cortexgrid_nb.bundle.source import ANNOTATE, Function, walk_code

IDENTIFIER = re.compile(r"[^\W\d]\w*")


@dataclass
class References:
    """Names are kept in dicts, not sets, because their order decides the order of a bundle's units."""

    required: dict[str, None] = field(default_factory=dict)
    optional: dict[str, None] = field(default_factory=dict)
    """Bundled if the notebook defines them."""
    fragments: dict[str, None] = field(default_factory=dict)
    """Strings from which the code may build a name."""
    assigned: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    attribute_paths: set[tuple[str, ...]] = field(default_factory=set)
    """For each load of a global or free variable: its name, then the attributes that are read from it in sequence."""
    imports: dict[str, None] = field(default_factory=dict)
    strings: list[str] = field(default_factory=list)
    dynamic: bool = False
    """The code looks up globals by computed names."""


@lru_cache(maxsize=4096)
def find_references(function_code: CodeType) -> References:
    references = References()
    strings = references.strings
    for code in walk_code(function_code):
        references.attributes.update(code.co_names)
        strings += _find_string_constants(code.co_consts)
        instructions = [
            instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                end = index + 1
                while instructions[end].opname == "LOAD_ATTR":
                    end += 1
                references.attribute_paths.add(tuple(load.argval for load in instructions[index:end]))
            if instruction.opname == "LOAD_GLOBAL" and code.co_name != ANNOTATE:
                references.required[instruction.argval] = None
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                references.optional[instruction.argval] = None
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                references.assigned.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME" and not instructions[index - 2].argval:
                references.imports[instruction.argval] = None
                references.imports |= {
                    f"{instruction.argval}.{name}": None for name in instructions[index - 1].argval or ()
                }
    if "NameError" in references.required:
        references.optional, references.required = references.optional | references.required, {}
    references.dynamic = bool(
        {"globals", "eval", "exec", "__main__"} & {*references.required, *references.imports, *strings}
    )
    references.dynamic |= bool({"__globals__", "f_globals"} & references.attributes)
    for text in strings:
        if references.dynamic:
            references.optional |= dict.fromkeys(IDENTIFIER.findall(text))
            references.fragments |= {part: None for part in IDENTIFIER.findall(text) if "_" in (part[0], part[-1])}
        elif {"query", "eval"} & references.attributes:  # pandas reads `@name` from the caller's globals
            references.optional |= dict.fromkeys(re.findall(r"@(\w+)", text))
        if {"import_module", "__import__"} & references.attributes and text.replace(".", "_").isidentifier():
            references.imports[text] = None
    return references


def _find_string_constants(constants: Any) -> Iterator[str]:
    for value in constants:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from sorted(_find_string_constants(value))


@dataclass
class SelfUsage:
    """What a method does with its first argument."""

    members: set[str] = field(default_factory=set)
    escapes: bool = False
    """The argument is passed on or inspected, so any member may be used."""


def analyze_self_usage(node: Function) -> SelfUsage:
    parameters = [*node.args.posonlyargs, *node.args.args]
    if not parameters:
        return SelfUsage(escapes=node.args.vararg is not None)
    self_name, usage = parameters[0].arg, SelfUsage()

    def get_member_name(target: ast.AST) -> str | None:
        match target:
            case ast.Attribute(value=ast.Name(id=name), attr=attr) if name == self_name:
                return attr
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=attr):
                return attr
        return None

    usage.members = {name for child in ast.walk(node) if (name := get_member_name(child))}
    attribute_owner_ids = set()
    for child in ast.walk(node):
        if isinstance(child, ast.Attribute) and get_member_name(child):
            attribute_owner_ids |= {id(part) for part in ast.walk(child.value)}
    usage.escapes = bool({"__class__", "__dict__"} & usage.members) or any(
        isinstance(child, ast.Name) and child.id in (self_name, "__class__") and id(child) not in attribute_owner_ids
        for child in ast.walk(node)
    )
    return usage

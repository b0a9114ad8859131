"""A function's code object to its source text, and back."""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import linecache
import textwrap
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from cortexgrid_nb.bundle.manifest import Snippet

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
ANNOTATE = "__annotate__"
"""The function that computes annotations when they are asked for, which may be never."""
# How a call is compiled depends on whether the file imports the name, which a snippet cannot know.
CONTEXT_DEPENDENT = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


def walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for normalize_constant in code.co_consts:
        if isinstance(normalize_constant, CodeType):
            yield from walk_code(normalize_constant)


def compute_fingerprint(code: CodeType) -> tuple[Any, ...]:
    """Equal for code that does the same, wherever it was compiled."""

    def normalize_constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return compute_fingerprint(value)
        return value if isinstance(value, frozenset) else repr(value)

    instructions = [
        (instruction.opname, None if instruction.opcode in dis.hasjump else normalize_constant(instruction.argval))
        for instruction in dis.get_instructions(code)
        if instruction.opname not in CONTEXT_DEPENDENT
    ]
    return code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars, instructions


def parse_snippet(snippet: Snippet, feature_version: tuple[int, int] | None = None) -> Function:
    if snippet.text.startswith("lambda"):
        text, first = f"({snippet.text})", 1
    else:
        text, first = (f"if 1:\n{snippet.text}", 2) if snippet.text[0].isspace() else (snippet.text, 1)
    tree = _parse_source(text, feature_version)
    ast.increment_lineno(tree, snippet.line - first)
    return next(node for node in ast.walk(tree) if isinstance(node, Function))


def compile_snippet(snippet: Snippet, filename: str) -> CodeType:
    node = parse_snippet(snippet)
    # Defaults and annotations are bundled as values; here they would only add code objects.
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    inner: ast.stmt
    if isinstance(node, ast.Lambda):
        inner = ast.Expr(node)
    else:
        inner = node
        vars(node).update(returns=None, type_params=[])
    # The scopes that the qualified name lists give it its closure, its `super()` and its private names.
    free = [name for name in snippet.free if name != "__class__"]
    scopes = snippet.qualname.replace(".<locals>", "()").split(".")[:-1]
    if free and "<locals>" not in snippet.qualname:  # a type parameter, or a comprehension's variable
        scopes.insert(0, "()")
    for scope in reversed(scopes):
        wrapper: Any = ast.parse("def _(): pass" if scope.endswith("()") else "class _: pass").body[0]
        wrapper.name, wrapper.body = scope.removesuffix("()"), [inner]
        if scope == "()" and hasattr(inner, "name"):  # this scope is in no qualified name, and hides no global
            wrapper.body.insert(0, ast.Global([inner.name]))
        if scope.endswith("()") and free:
            wrapper.body += ast.parse(" = ".join([*free, "None"])).body
            free = []
        inner = wrapper
    module = ast.fix_missing_locations(ast.Module([inner], []))
    flags = LAZY_ANNOTATIONS * snippet.lazy_annotations
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(module, filename, "exec", flags, dont_inherit=True)
    name = snippet.qualname.rpartition(".")[2]
    code = [code for code in walk_code(compiled) if code.co_name != ANNOTATE][1 + len(scopes)]
    return code.replace(co_name=name, co_qualname=snippet.qualname)


def load_snippet(snippet: Snippet) -> CodeType:
    """Compile a snippet so that tracebacks show its cell, line number and text."""
    filename = f"<{snippet.source_name} #{snippet.key[:8]}> "  # linecache refuses names that end in ">"
    lines = ["\n"] * (snippet.line - 1) + [line + "\n" for line in snippet.text.split("\n")]
    linecache.cache[filename] = (len(snippet.text), None, lines, filename)
    return compile_snippet(snippet, filename)


def parse_source_name(filename: str) -> str | None:
    """The cell or script behind a file name from `load_snippet`."""
    return filename[1:].rpartition(" #")[0] if filename.endswith("> ") else None


def find_snippet(code: CodeType, shell: Any) -> Snippet | None:
    """The text that compiles to `code`, or None. `shell` is IPython's, if there is one."""
    cell = shell.compile.format_code_name(code.co_filename) if shell else None
    source_name = " ".join(cell) if cell else Path(code.co_filename).name
    if text := "".join(linecache.getlines(code.co_filename)):
        return _match_snippet(code, text, source_name)
    # `%%time` and `exec` compile text that is kept nowhere but in a string of some cell.
    history = shell.history_manager.input_hist_parsed if shell else []
    for number in range(len(history) - 1, 0, -1):
        if code.co_name.strip("<>") in history[number]:
            for text in _find_string_constants(history[number]):
                with contextlib.suppress(SyntaxError):
                    if snippet := _match_snippet(code, shell.transform_cell(text), f"Cell In[{number}]"):
                        return snippet
    return None


def _find_string_constants(cell: str) -> list[str]:
    try:
        constants = [node.value for node in ast.walk(_parse_source(cell)) if isinstance(node, ast.Constant)]
    except SyntaxError:
        return []
    return [textwrap.dedent(value) for value in constants if isinstance(value, str)]


def _parse_source(text: str, feature_version: tuple[int, int] | None = None) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text, feature_version=feature_version)


@lru_cache(maxsize=64)
def _find_functions(text: str) -> list[Function]:
    try:
        return [node for node in ast.walk(_parse_source(text)) if isinstance(node, Function)]
    except SyntaxError:
        return []


@lru_cache(maxsize=4096)
def _match_snippet(code: CodeType, text: str, source_name: str) -> Snippet | None:
    def is_candidate(node: Function) -> bool:
        """By position too, since `torch.no_grad` and its like rename their wrapper's code."""
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        return getattr(node, "name", "<lambda>") == code.co_name or first == code.co_firstlineno

    nodes = filter(is_candidate, _find_functions(text))
    expected = compute_fingerprint(code)
    for node in sorted(nodes, key=lambda node: abs(node.lineno - code.co_firstlineno)):
        segment = ast.get_source_segment(text, node, padded=not isinstance(node, ast.Lambda)) or ""
        lazy = bool(code.co_flags & LAZY_ANNOTATIONS)
        snippet = Snippet(segment, code.co_qualname, code.co_freevars, lazy, source_name, node.lineno)
        with contextlib.suppress(SyntaxError):
            if compute_fingerprint(compile_snippet(snippet, "")) == expected:
                return snippet
    return None

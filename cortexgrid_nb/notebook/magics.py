"""`%%cortexgrid_serve` and `%cortexgrid`."""

import ast
import contextlib
import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.notebook import options
from cortexgrid_nb.notebook.completion import complete_magic
from cortexgrid_nb.notebook.preloading import ClientPreloader, ImportPreloader
from cortexgrid_nb.notebook.presenter import NotebookPresenter
from cortexgrid_nb.presentation import get_presenter, set_presenter
from cortexgrid_nb.records import ModelRef

SOURCE_FLAGS = ("--weights", "--command")
"""With one of these, the line form needs no class."""


def register_magics(shell: Any) -> None:
    set_presenter(NotebookPresenter())

    @no_var_expand
    def cortexgrid_serve(line: str, cell: str | None = None) -> None:
        with _raise_as_usage_error():
            _serve_cell(shell, line, cell)

    def cortexgrid(line: str) -> None:
        """Show the live grid, or run a command of `cortexgrid-nb`, such as `%cortexgrid doctor`."""
        with _raise_as_usage_error():
            _run_command(line)

    cortexgrid_serve.__doc__ = options.create_parser().format_help()
    shell.register_magic_function(cortexgrid_serve, "line_cell")
    shell.register_magic_function(cortexgrid_serve, "line", options.MAGIC[1:])  # what IPython looks for in mid-cell
    shell.register_magic_function(cortexgrid, "line")
    if complete_magic not in shell.Completer.custom_matchers:  # `%reload_ext` calls this again
        shell.Completer.custom_matchers.append(complete_magic)
        shell.input_transformers_cleanup.append(_move_magic_to_first_line)
        preloader = ImportPreloader(shell.history_manager.input_hist_raw)
        shell.events.register("pre_run_cell", preloader.read_cell)
        shell.events.register("post_run_cell", preloader.send_libraries)
        client_preloader = ClientPreloader()
        shell.events.register("pre_run_cell", client_preloader.wait_for_imports)
        shell.events.register("post_run_cell", client_preloader.start_imports)


def _move_magic_to_first_line(lines: list[str]) -> list[str]:
    """IPython takes a cell magic only on the first line and with a body. Allow comments above this one."""
    index = next((i for i, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")), None)
    if index is None or lines[index].split()[0] != options.MAGIC:
        return lines
    body = lines[:index] + lines[index + 1 :]
    return [lines[index], *body] if "".join(body).strip() else [lines[index][1:]]


@contextmanager
def _raise_as_usage_error() -> Iterator[None]:
    """IPython shows a UsageError as one line."""
    try:
        yield
    except InvalidRequest as error:
        raise UsageError(str(error)) from None


def _serve_cell(shell: Any, line: str, cell: str | None) -> None:
    from cortexgrid_nb.bundle.distributions import parse_requirements
    from cortexgrid_nb.bundle.interface import check_class
    from cortexgrid_nb.client.connection import get_last_grid
    from cortexgrid_nb.client.deployment import Deployment
    from cortexgrid_nb.registry.sources import parse_source

    if options.has_help_flag(line):
        print(options.create_parser().format_help())
        return
    has_class = cell is not None or "--class" in line
    if not has_class and not any(flag in line for flag in SOURCE_FLAGS):
        raise InvalidRequest(
            f"{options.MAGIC} takes two % signs, must come before the cell's code, and needs a class below it. "
            "To serve a model with no class, give --weights or --command"
        )
    arguments, cell = options.parse_line(line, shell.user_ns), cell or ""
    if "weights" in arguments and not _may_create_path(cell, arguments["weights"]):
        parse_source(arguments["weights"])
    parse_requirements(arguments.get("pip", ()))
    if has_class:
        check_class(cls := _run_cell(shell, cell, arguments.pop("class_name", None)))
    elif arguments.get("panel"):
        cls = None
    else:
        cls = arguments.pop("weights", None)
    grid, wait = get_last_grid(), not arguments.pop("no_wait", False)
    if arguments.pop("panel", False):
        get_presenter().show_deploy_panel(grid, cls, arguments)
        return
    if name := arguments.pop("bind", None):
        shell.user_ns[name] = Deployment(grid, ModelRef.parse(arguments["name"]))
    grid.deploy(cls, **arguments, wait=wait)


def _may_create_path(cell: str, path: str) -> bool:
    """A cell that names the weights' path may be the one that writes it."""
    return any(f"{quote}{path}" in cell for quote in "'\"") if path else False


def _run_cell(shell: Any, cell: str, class_name: str | None) -> type:
    """Run the body as IPython would, with its line numbers, and return the class to serve."""
    leading_newline_count = len(cell) - len(cell.lstrip("\n"))
    source = "\n" * (1 + leading_newline_count) + shell.transform_cell(cell)
    execution_count = len(shell.history_manager.input_hist_raw) - 1
    filename = shell.compile.cache(source, execution_count, raw_code=source)
    try:
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        code = shell.compile(tree, filename, "exec")
    except SyntaxError as error:
        excerpt = "".join(traceback.format_exception_only(error)[1:]).rstrip()
        raise InvalidRequest(f"line {error.lineno} of the cell:\n{excerpt}") from None
    defined = [node.name for node in _walk_module_scope(tree) if isinstance(node, ast.ClassDef)]
    mentioned = {
        getattr(node, "id", None) or getattr(node, "asname", None) or getattr(node, "name", None)
        for node in ast.walk(tree)
    }
    if class_name is None and not defined:
        raise InvalidRequest("the cell defines no class; add one, or name an existing one with --class NAME")
    if class_name is not None and class_name not in mentioned and class_name not in shell.user_ns:
        raise InvalidRequest(
            f"--class {class_name} is not defined" + f"; the cell has {', '.join(defined)}" * bool(defined)
        )
    exec(code, shell.user_global_ns, shell.user_ns)
    cls: type = shell.user_ns.get(class_name or next((name for name in reversed(defined) if name in shell.user_ns), ""))
    return cls


def _walk_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _walk_module_scope(child)


def _run_command(line: str) -> None:
    from cortexgrid_nb.cli.main import run_command
    from cortexgrid_nb.client.connection import get_last_grid

    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise InvalidRequest(f"cannot read {line!r}: {error}") from None
    if not words:
        get_presenter().show_object(get_last_grid())
    elif words[0] == "lab":
        raise InvalidRequest("`cortexgrid-nb lab` starts JupyterLab, so run it in a terminal")
    else:
        with contextlib.suppress(SystemExit):  # argparse has printed the help or the usage error
            run_command(words, "%cortexgrid")

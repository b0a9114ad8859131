"""The line of `%%cortexgrid_serve`: from text to the arguments of `Grid.deploy`, and back."""

import argparse
import difflib
import keyword
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from cortexgrid_nb.errors import InvalidRequest
from cortexgrid_nb.records import ModelRef, ModelRequirements, parse_duration

MAGIC = "%%cortexgrid_serve"
TOKEN = re.compile(r"""(?:\{[^{}]*\}|"[^"]*"|'[^']*'|\\.|[^\s"'])+""")
PART = re.compile(r"""\$?\{[^{}]*\}|"[^"]*"|'[^']*'|\\.|\$\$|\$[^\W\d]\w*|.""")
EXPANSION = re.compile(r"\$\$|\$?\{([^{}]+)\}|\$([^\W\d]\w*)")
PLACEHOLDERS = {"weights": "{weights}", "port": "{port}"}
"""The replica fills these in, whatever the notebook's variables of those names hold."""
GIB_PER_UNIT = {"": 1, "g": 1, "m": 1 / 1024, "t": 1024}


def _parse_number(text: str, unit: str = "", example: str = "4") -> tuple[float, str]:
    match = re.fullmatch(rf"\s*(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*{unit}", text, re.IGNORECASE)
    if not match:
        hint = text.replace(",", ".") if re.fullmatch(r"\d+,\d+\w*", text) else example
        raise argparse.ArgumentTypeError(f"{text!r} is not a number; write it like {hint}")
    if float(match[1]) < 0:
        raise argparse.ArgumentTypeError(f"cannot be negative ({text}); write it like {example}")
    return float(match[1]), (match[2] or "" if unit else "").lower()


def _parse_size(text: str) -> float:
    value, unit = _parse_number(text, r"(?:([mgt])(?:i?b)?)?", "4, 0.5 or 4GB")
    return value * GIB_PER_UNIT[unit]


def _parse_vram(text: str) -> float | str:
    return "auto" if text.strip().lower() == "auto" else _parse_size(text)


def _parse_amount(text: str) -> float:
    return _parse_number(text, example="0.5 or 2")[0]


def _parse_seconds(text: str) -> float:
    return _parse_number(text.removesuffix("s"), example="300")[0]


def _parse_duration(text: str) -> float:
    return parse_duration("--idle-timeout", text)


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _parse_identifier(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python name; use letters, digits and _")
    return text


def parse_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE; write it like threshold=0.5")
    return key.strip(), value


@dataclass(frozen=True)
class Option:
    keyword: str
    help: str
    metavar: str = ""
    """Empty for a boolean flag."""
    parse: Callable[[str], Any] = str
    is_repeatable: bool = False


OPTIONS = {
    "--as": Option("bind", "bind the Deployment to NAME, also when the deploy fails", "NAME", _parse_identifier),
    "--class": Option("class_name", "the class to serve; default: the cell's last", "NAME", _parse_identifier),
    "--weights": Option(
        "weights", "a path, or a models:/, runs:/ or hf:// URI, given to __init__ as `weights`", "PATH"
    ),
    "--task": Option("task", "with no class, the Hugging Face task, if the files do not state it", "TASK"),
    "--command": Option("command", "with no class, a program that serves HTTP on {port}", "COMMAND"),
    "--health-path": Option("health_path", "the route that says the program is ready; default /health", "PATH"),
    "--vram-gb": Option("vram_gb", "GPU memory for one replica, in GiB, or `auto`", "N", _parse_vram),
    "--num-gpus": Option("num_gpus", "a fraction of one GPU, or a number of whole GPUs", "N", _parse_amount),
    "--ram-gb": Option("ram_gb", "memory for one replica, in GiB", "N", _parse_size),
    "--num-cpus": Option("num_cpus", "CPUs for one replica", "N", _parse_amount),
    "--num-replicas": Option("num_replicas", "the maximum number of replicas; default 1", "N", _parse_count),
    "--min-replicas": Option("min_replicas", "follow the load, between N and --num-replicas", "N", _parse_count),
    "--config": Option("config", "given to __init__ as `config`; repeatable", "KEY=VALUE", parse_setting, True),
    "--pip": Option("pip", "add or override a package; repeatable", "REQUIREMENT", str, True),
    "--pin": Option("pin", "never pause this model for another"),
    "--public": Option("public", "no key is needed to call it"),
    "--cors": Option("cors", "let web pages of this origin call it; repeatable", "ORIGIN", str, True),
    "--force": Option("force", "replace a model that another user deployed under this name"),
    "--dry-run": Option("dry_run", "show the bundle and the placement; store and deploy nothing"),
    "--panel": Option("panel", "open the deploy panel, filled in, and wait for its button"),
    "--no-wait": Option("no_wait", "return once the grid has the version, and keep the panel live"),
    "--timeout": Option("timeout", "how long to wait; default 300", "SECONDS", _parse_seconds),
    "--idle-timeout": Option("idle_timeout", "pause it after this long without a call", "DURATION", _parse_duration),
    "--request-timeout": Option("request_timeout", "fail a call that runs longer", "SECONDS", _parse_seconds),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").replace("expected one argument", "needs a value after it")
        raise InvalidRequest(message)


def create_parser(excluded_flags: Collection[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(
        MAGIC,
        f"{MAGIC} FAMILY[/SUFFIX[/RUN_NAME]] [options]",
        "Run the cell, and serve its class; with one % and no class, serve the model at --weights. "
        "$name and {expression} expand in each argument.",
        add_help=False,
        argument_default=argparse.SUPPRESS,
    )
    for flag, option in OPTIONS.items():
        if flag in excluded_flags:
            continue
        if option.metavar:
            action = "append" if option.is_repeatable else "store"
            parser.add_argument(
                flag, dest=option.keyword, help=option.help, metavar=option.metavar, type=option.parse, action=action
            )
        else:
            parser.add_argument(flag, dest=option.keyword, help=option.help, action="store_true")
    return parser


def has_help_flag(line: str) -> bool:
    return bool({"-h", "--help"} & set(TOKEN.findall(line)))


def parse_line(line: str, scope: dict[str, Any]) -> dict[str, Any]:
    """Return the options in `line` by keyword, with the model's name under `name`."""
    return parse_words(
        _split_words(line),
        lambda flag, word: _expand_word(word, scope | PLACEHOLDERS if flag == "--command" else scope),
    )


def parse_words(
    all_words: Iterable[str], expand_word: Callable[[str, str], str] = lambda flag, word: word
) -> dict[str, Any]:
    """Like `parse_line`, for words that a shell has split."""
    words, names = list(all_words), []
    joined: list[str] = []
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        if not word.startswith(("-", "\u2013", "\u2014")):
            names.append(expand_word("", word))
        elif flag not in OPTIONS:
            suggestions = [known for known in OPTIONS if known.startswith(flag)] or difflib.get_close_matches(
                flag, OPTIONS, 1, 0.5
            )
            raise InvalidRequest(
                f"unknown option {flag}; "
                + (f"did you mean {' or '.join(suggestions)}?" if suggestions else "see --help")
            )
        elif equals or (OPTIONS[flag].metavar and words and not words[0].startswith("--")):
            value = value if equals else words.pop(0)
            if (
                OPTIONS[flag].parse in (_parse_size, _parse_vram)
                and words
                and re.fullmatch("[MGT]i?B", words[0], re.IGNORECASE)
            ):
                value += words.pop(0)
            joined.append(f"{flag}={expand_word(flag, value)}")
        else:
            joined.append(flag)
    arguments = vars(create_parser().parse_args(joined))
    if len(names) != 1:
        hint = f"a name has no spaces, so try {'-'.join(names[:2])}; quote any value that has them"
        raise InvalidRequest(
            f"unexpected {names[1]!r}: {hint}" if names else f"name the model, as in {MAGIC} digits/forest"
        )
    ModelRef.parse(names[0])
    ModelRequirements(num_gpus=arguments.get("num_gpus", 0))
    return arguments | {"name": names[0]} | ({"config": dict(arguments["config"])} if "config" in arguments else {})


def format_line(arguments: dict[str, Any]) -> str:
    """Return the line that `parse_line` reads as `arguments`."""

    words = [MAGIC, _quote_value(arguments["name"])]
    for flag, option in OPTIONS.items():
        value: Any = arguments.get(option.keyword)
        is_zero_timeout = option.keyword.endswith("timeout") and value == 0
        if is_zero_timeout or (value and (option.keyword, value) != ("num_replicas", 1)):
            values = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else value
            words += [
                f"{flag} {_quote_value(item)}" if option.metavar else flag
                for item in (values if option.is_repeatable else [value])
            ]
    return " ".join(words)


def _quote_value(value: object) -> str:
    text = repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if not text.isprintable():  # only an expression can hold a line break, and it can hold no brace
        return "{" + repr(text).replace("{", r"\x7b").replace("}", r"\x7d") + "}"
    return f"'{text}'" if text.startswith("--") and shlex.quote(text) == text else shlex.quote(text)


def _split_words(line: str) -> Iterator[str]:
    remainder = line.strip()
    while remainder and not remainder.startswith("#"):
        match = TOKEN.match(remainder)
        if not match or remainder[match.end() : match.end() + 1].strip():
            raise InvalidRequest(
                f"a quote is not closed in {remainder.split()[0]}; close it, or leave it out of a name"
            )
        yield match[0]
        remainder = remainder[match.end() :].lstrip()


def _expand_word(word: str, scope: dict[str, Any]) -> str:
    """As in a shell: quotes are removed, and nothing expands inside single ones. A value is never split again."""

    def evaluate_match(match: re.Match[str]) -> str:
        if match[0] == "$$":
            return "$"
        try:
            return str(eval(match[1] or match[2], scope))
        except Exception as error:
            hint = "define it first" if isinstance(error, NameError) else "correct it"
            raise InvalidRequest(
                f"cannot expand {match[0]}: {error}; {hint}, or put literal text in single quotes"
            ) from None

    def expand_part(text: str) -> str:
        if text[0] == "'" or (text[0] == "\\" and len(text) > 1):
            return text[1:-1] if text[0] == "'" else text[1]
        return EXPANSION.sub(evaluate_match, text[1:-1] if text[0] == '"' else text)

    return "".join(map(expand_part, PART.findall(word)))

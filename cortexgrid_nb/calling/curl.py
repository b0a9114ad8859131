"""A curl command for an endpoint, ready for a POSIX shell."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cortexgrid_nb.bundle.manifest import Endpoint

KEY_VARIABLE = "CORTEXGRID_KEY"
FILE_ANNOTATION = re.compile(r"\b(bytes|Path|Image)\b")
EXAMPLES: dict[str, Any] = {"int": 1, "float": 1.0, "bool": True, "dict": {}, "ndarray": [[0.0]], "Tensor": [[0.0]]}
EXAMPLES |= {"NDArray": [[0.0]], "DataFrame": [{"column": 0.0}], "Series": [0.0]}


def create_curl_command(
    url: str, endpoint: Endpoint, arguments: Mapping[str, Any] | None = None, *, public: bool = False
) -> str:
    """Return a command that reads the key from `$CORTEXGRID_KEY`.

    `arguments` holds JSON values, and a path for each file. A required parameter that it omits gets an example.
    """
    values = {
        name: _create_example(name, annotation)
        for name, kind, has_default, annotation in endpoint.parameters
        if not has_default and not kind.startswith("VAR_")
    } | dict(arguments or {})
    words = ["curl -L", shlex.quote(f"{url}/{endpoint.name}")]
    if not public:
        words.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
    if not any(map(_list_paths, values.values())):
        body = json.dumps(values, ensure_ascii=False)
        return " ".join([*words, "-H 'Content-Type: application/json' -d", shlex.quote(body)])
    for name, value in values.items():
        if paths := _list_paths(value):
            words += [f"-F {shlex.quote(f'{name}=@{_quote_form_path(path)}')}" for path in paths]
        else:  # -F would read a file for a text that starts with @ or <
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            words.append(f"--form-string {shlex.quote(f'{name}={text}')}")
    return " ".join(words)


def _create_example(name: str, annotation: str) -> Any:
    if name == "messages":
        return [{"role": "user", "content": "Hello"}]
    if match := re.match(r"(?:[\w.]+\.)?(?:list|List|Sequence|set)\b(?:\[(.*)\])?", annotation):
        return [_create_example(name, match[1] or "")]
    if match := re.match(r"(?:typing\.)?Literal\[(?:'([^']*)'|(-?\d+))", annotation):
        return int(match[2]) if match[2] else match[1]
    if FILE_ANNOTATION.search(annotation):
        return PurePath(f"{name}.jpg" if "Image" in annotation else name)
    example = next((EXAMPLES[word] for word in re.findall(r"\w+", annotation) if word in EXAMPLES), "text")
    return [example] if name == "texts" and not annotation else example


def _list_paths(value: Any) -> list[PurePath]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, PurePath)]


def _quote_form_path(path: PurePath) -> str:
    text = "./-" if str(path) == "-" else str(path)
    return text if re.fullmatch(r"[\w./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'

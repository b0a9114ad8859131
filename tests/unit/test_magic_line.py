"""What people type after `%%cortexgrid_serve`. A slip gets one line and changes nothing, so no grid starts."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError

from cortexgrid_nb.notebook.options import MAGIC, OPTIONS, format_line, has_help_flag, parse_line

BODY = "ran = True\nclass Model:\n    def run(self):\n        return 1"
SCOPE = {"size": 4, "directory": Path("/data/my weights"), "options": {"a": "x y"}}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("qwen2.5/0.5b", {"name": "qwen2.5/0.5b"}),
        ("m --vram-gb 4GB", {"vram_gb": 4}),
        ("m --vram-gb=4GiB", {"vram_gb": 4}),
        ("m --vram-gb 512 MB  # small", {"vram_gb": 0.5}),
        ("--vram-gb .5 m", {"name": "m", "vram_gb": 0.5}),
        ("m --vram-gb $size --ram-gb {size * 2}", {"vram_gb": 4, "ram_gb": 8}),
        ("m{size}/v$size", {"name": "m4/v4"}),
        ("m --weights $directory", {"weights": "/data/my weights"}),
        ("m --weights {directory / 'a b'}", {"weights": "/data/my weights/a b"}),
        ('m --weights "~/mes modèles"', {"weights": "~/mes modèles"}),
        (r"m --weights my\ weights", {"weights": "my weights"}),
        ("m --config a=1 --config b={options['a']} --config c=", {"config": {"a": "1", "b": "x y", "c": ""}}),
        ("""m --config 'json={"a": "$5"}'""", {"config": {"json": '{"a": "$5"}'}}),
        ("m --pip 'a>=1,<2' --pip b[c]", {"pip": ["a>=1,<2", "b[c]"]}),
        ("m --pin --timeout 20s --as m1", {"pin": True, "timeout": 20, "bind": "m1"}),
    ],
)
def test_valid_lines(line, expected):
    parsed = parse_line(line, SCOPE)
    assert parsed == {"name": "m"} | expected
    assert parse_line(format_line(parsed).removeprefix(MAGIC), {}) == parsed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name the model"),
        ("m --vram 4", "unknown option --vram; did you mean --vram-gb?"),
        ("m --vram_gb 4", "did you mean --vram-gb?"),
        ("m \u2013\u2013pin", "unknown option"),
        ("m --vram-gb", "--vram-gb: needs a value"),
        ("m --weights --pin", "--weights: needs a value"),
        ("m --vram-gb 4,5", "write it like 4.5"),
        ("m --vram-gb -4", "cannot be negative"),
        ("m --vram-gb nan", "is not a number"),
        ("m --num-gpus 1.5", "must be a whole number"),
        ("m --num-replicas 0", "1 or more"),
        ("m --vram-gb $missing", "cannot expand $missing"),
        ("m --weights nowhere", "'nowhere' does not exist"),
        ("m --config threshold", "is not KEY=VALUE"),
        ("m --as my-model", "is not a Python name"),
        ("m --class Other", "--class Other is not defined; the cell has Model"),
        ("m --pip numpy=2", "is not a requirement"),
        ("a__b", "cannot contain '__'; try 'a_b'"),
        ("it's", "a quote is not closed"),
        ("my model", "try my-model"),
        ("'my model'", "cannot contain a space; try 'my-model'"),
        ("modèle", "try 'modele'"),
        ("a/b/c/d", "FAMILY[/SUFFIX[/RUN_NAME]]"),
    ],
)
def test_usage_error_is_one_line_and_has_no_effect(nb, line, message):
    with pytest.raises(UsageError) as slip:
        nb.run(f"{MAGIC} {line}\n{BODY}")
    assert message in str(slip.value)
    assert "\n" not in str(slip.value)
    assert "ran" not in nb.shell.user_ns
    assert not os.path.exists(os.environ["CORTEXGRID_HOME"])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (f"{MAGIC} m\ndef predict(x):\n    return x", "defines no class"),
        (f"# a comment\n\n{MAGIC} m --class Other\n{BODY}", "the cell has Model"),
        (f"import os\n{MAGIC} m\n{BODY}", "must come before the cell's code"),
        (f"{MAGIC} m", "needs a class below it"),
        (f"{MAGIC} m\nclass Model:\n    pass", "no public method"),
        (f"{MAGIC} m\n{BODY}\n    def __init__(self, path):\n        pass", "needs `path`"),
    ],
)
def test_invalid_cell_is_refused(nb, cell, message):
    with pytest.raises(UsageError, match=message):
        nb.run(cell)
    assert not os.path.exists(os.environ["CORTEXGRID_HOME"])


@pytest.mark.parametrize("cell", [f"{MAGIC} --help\n{BODY}", "%cortexgrid_serve -h", f"{MAGIC} --help"])
def test_help(nb, capsys, cell):
    nb.run(cell)
    printed = capsys.readouterr().out
    assert all(flag in printed for flag in OPTIONS)


def test_completion(nb):
    def complete(text):
        with provisionalcompleter():
            return [completion.text for completion in nb.shell.Completer.completions(text, len(text))]

    assert complete(f"{MAGIC} m --num-") == ["--num-cpus", "--num-gpus", "--num-replicas"]
    assert complete("%cortexgrid do") == ["doctor", "down"]


AMOUNTS = st.floats(0, exclude_min=True, allow_infinity=False)
TEXTS = st.text(st.sampled_from("ab -h#$\\{}'\"=\n\r\t\u2028é") | st.characters(), max_size=8)
OPTION_VALUES = {
    "vram_gb": AMOUNTS | st.just("auto"),
    "ram_gb": AMOUNTS,
    "num_cpus": AMOUNTS,
    "num_replicas": st.integers(2, 10**6),
    "timeout": AMOUNTS | st.just(0.0),
    "idle_timeout": st.floats(0.001, 1e7),
    "weights": TEXTS.filter(bool),
    "pip": st.lists(TEXTS.filter(bool), min_size=1, max_size=2),
    "config": st.dictionaries(
        TEXTS.filter(lambda key: key and key == key.strip() and "=" not in key), TEXTS, min_size=1, max_size=2
    ),
    "public": st.just(True),
}


@settings(derandomize=True, database=None, deadline=None)
@given(st.fixed_dictionaries({"name": st.just("m")}, optional=OPTION_VALUES))
def test_formatted_line_parses_to_the_same_options(arguments):
    (line,) = format_line(arguments).removeprefix(MAGIC).splitlines()
    assert (parse_line(line, {}), has_help_flag(line)) == (arguments, False)

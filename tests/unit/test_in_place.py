"""After an in-place update, a replica must respond as a new replica of the same bundle does."""

import importlib.util
import random
import sys

import pytest
from support import download_from_hub, skip_unless
from support.loader import Loader

from cortexgrid_nb.bundle.build import build_bundle

# Each part has a number that an edit changes, and several shapes, which tie it to the others in different ways.
PARTS = {
    "constant": ["K = {n}", "K = [{n}][0]"],
    "table": ["TABLE = {{'k': {n}}}\nALIAS = TABLE", "TABLE = {{'k': {n}}}\nALIAS = dict(TABLE)"],
    "helper": [
        "def helper(x):\n    return x + {n}",
        "def helper(x):\n    return x + K + {n}",
        "@functools.cache\ndef helper(x):\n    return x * {n} + TABLE['k']",
        "helper = (lambda m: lambda x: x + m + K)({n})",
    ],
    "scaler": [
        "class Scaler:\n    def apply(self, x):\n        return x * {n}",
        "class Scaler:\n    def __init__(self):\n        self.m = helper({n})\n    def apply(self, x):\n"
        "        return x * self.m",
        "@dataclasses.dataclass\nclass Scaler:\n    m: int = {n}\n    def apply(self, x):\n        return self.m + K",
    ],
    "base": [
        "class Base:\n    def shift(self, x):\n        return x + {n}",
        "class Base:\n    LIMIT = {n}\n    def shift(self, x):\n        return self.LIMIT + self._inner(x)",
    ],
}
MEMBERS = {
    "init": [
        "def __init__(self):\n    self.cache = {{}}\n    self.value = {n}",
        "def __init__(self):\n    self.cache = {{}}\n    self.value = helper({n})",
        "def __init__(self):\n    self.cache = {{}}\n    self.value = self._inner({n})",
        "def __init__(self):\n    self.cache = {{}}\n    self.value, self.scaler = TABLE['k'] + {n}, Scaler()",
        "def __init__(self):\n    self.cache = {{}}\n    self.value, self.call = {n}, self._inner",
        "def __init__(self):\n    self.cache = {{}}\n    self.value, self.call = {n}, lambda x: self.shift(x) + K",
        "def __init__(self):\n    self.cache = {{}}\n    self.value = getattr(self, '_in' + 'ner')({n})",
        "def __init__(self):\n    self.cache = {{}}\n    self.value = {n}\n    ALIAS['k'] += 1",
        "def __init__(self):\n    self.cache = {{}}\n    self.value = self.SIZE + {n}",
    ],
    "size": ["SIZE = {n}", "@property\ndef SIZE(self):\n    return K + {n}"],
    "inner": [
        "def _inner(self, x):\n    return x - {n}",
        "@staticmethod\ndef _inner(x):\n    return helper(x) - {n}",
        "@functools.cache\ndef _inner(self, x):\n    return x - {n} * K",
    ],
    "lazy": [
        "@functools.cached_property\ndef lazy(self):\n    return helper({n})",
        "@property\ndef lazy(self):\n    return self._inner({n})",
        "@property\ndef lazy(self):\n    if not hasattr(self, '_kept'):\n        self._kept = K * {n}\n"
        "    return self._kept",
    ],
    "effect": [
        *["def _effect(self, x):\n    return {n}"] * 8,
        "def _effect(self, x):\n    self.cache.update({{x: self.cache.get(x, helper(x) + {n})}})\n"
        "    return self.cache[x]",
        "def _effect(self, x):\n    self.cache or self.cache.update(first={n})\n    return self.cache['first']",
        "def _effect(self, x):\n    return TABLE.setdefault(str(x), {n} + K)",
        "def _effect(self, x):\n    global kept\n    try:\n        return kept\n    except NameError:\n"
        "        kept = {n}\n        return kept",
        "def _effect(self, x):\n    self.value += {n}\n    return self.value",
    ],
    "run": [
        "def run(self, x):\n    return [self.value, x + {n}]",
        "def run(self, x):\n    return [self.value, helper(x), self._inner(x), self.lazy, {n}]",
        "def run(self, x):\n    scaler = getattr(self, 'scaler', Scaler())\n"
        "    return [scaler.apply(x), isinstance(scaler, Scaler), self.shift(x), {n}]",
        "def run(self, x):\n    return [getattr(self, 'call', abs)(x), TABLE['k'], ALIAS is TABLE, self.SIZE, K, {n}]",
        *["def run(self, x):\n    return [self._effect(x), helper(x), {n}]"] * 3,
    ],
}
CALL = {"method": "run", "args": {"x": 3}}


@pytest.fixture(scope="module")
def loader():
    loader = Loader(sys.executable)
    yield loader
    loader.close()


def build_random_bundle(nb, texts):
    members = "\n".join(texts[name] for name in MEMBERS).replace("\n", "\n    ")
    nb.run("\n".join(["import dataclasses, functools", *(texts[name] for name in PARTS)]))
    return build_bundle(nb.define_class(f"class Model(Base):\n    {members}"))


@pytest.mark.parametrize("seed", range(3))
def test_updated_replica_responds_as_a_new_one(seed, nb, loader, tmp_path):
    rng, shapes, update_count, rejection_count = random.Random(seed), PARTS | MEMBERS, 0, 0
    for _ in range(12):
        texts = {name: rng.choice(options).format(n=rng.randint(1, 99)) for name, options in shapes.items()}
        bundles = [build_random_bundle(nb, texts)]
        for _ in range(8):
            name = rng.choice([*shapes, "run", "run", "effect"])
            edited = texts | {name: rng.choice(shapes[name]).format(n=rng.randint(1, 99))}
            manifest, previous = (bundle := build_random_bundle(nb, edited)).manifest, bundles[-1].manifest
            if manifest.setup_digest == previous.setup_digest and manifest.content_digest != previous.content_digest:
                bundles.append(bundle)
                texts = edited
        calls = [[{"method": "run", "args": {"x": rng.randrange(3)}} for _ in range(rng.randrange(4))] for _ in bundles]
        steps = [step for bundle, own_calls in zip(bundles, calls, strict=True) for step in (bundle, *own_calls)]
        results = iter([None, *loader.run_steps(tmp_path, steps[0], steps[1:])])
        for index, (bundle, own_calls) in enumerate(zip(bundles, calls, strict=True)):
            if next(results) is not None:  # the controller would start a new instance
                rejection_count += 1
                break
            responses = [next(results) for _ in own_calls]
            if index and own_calls:
                update_count += 1
                assert responses == loader.run_steps(tmp_path, bundle, own_calls), texts
    assert update_count > 10
    assert rejection_count > 0


def create_class(initializer, body, version, members=""):
    lines = ["def __init__(self):", f"    {initializer}", "def run(self, x):", f"    VERSION = {version}"]
    lines += [f"    {line}" for line in body.splitlines()] + members.splitlines()
    return "class Model:\n" + "".join(f"    {line}\n" for line in lines)


PRELUDE = """
import asyncio, concurrent.futures, dataclasses, functools, itertools, logging, pickle, random, sqlite3, threading, time
import numpy as np, pandas as pd, requests, state_module
from state_module import remember
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
CACHE, LARGE = {}, np.zeros(2**18)
@dataclasses.dataclass
class Point:
    x: int
class Holder:
    def __getstate__(self):
        return {}
@functools.cache
def cached(x):
    return x
"""
# The statement in `__init__`, the endpoint's body, and a part of the reason for a new instance.
MUTATIONS = {
    "dict": ("self.cache = {}", "self.cache or self.cache.update(a=VERSION)", "`self.cache` has changed"),
    "list": ("self.a, self.index = 1, []", "self.index or self.index.append(VERSION)", "`self.index` has changed"),
    "new-attribute": ("pass", "vars(self).setdefault('point', Point(1))", "`self.point` has changed"),
    "fit": ("self.model = LinearRegression()", "self.model.fit([[0], [1]], [0, VERSION])", "`self.model`"),
    "array-item": ("self.table = np.zeros(10**6)", "np.put(self.table, 123_457, VERSION)", "`self.table`"),
    "frame-cell": ("self.frame = pd.DataFrame({'a': [0]})", "self.frame.loc[0, 'a'] = VERSION", "`self.frame`"),
    "global": ("CACHE['a'] = 1", "CACHE.setdefault('b', VERSION)", "`CACHE` has changed"),
    "large-global": ("pass", "LARGE[5] += VERSION", "`LARGE` has changed"),
    "module-global": ("pass", "state_module.remember(VERSION)", "`state_module.VALUES` has changed"),
    "memoized": ("cached(0)", "cached(VERSION)", "`cached` has changed"),
    "hidden-from-pickle": ("self.holder = Holder()", "self.holder.value = VERSION", "`self.holder`"),
    "thread-local": ("self.local = threading.local()", "self.local.value = VERSION", "`self.local`"),
    "random-state": ("self.rng = random.Random(0)", "self.rng.random()", "`self.rng`"),
    "database": (
        "self.db = sqlite3.connect(':memory:'); self.db.execute('create table t(a)')",
        "self.db.execute('insert into t values (1)')",
        "`self.db`",
    ),
    "opaque": ("self.ids = itertools.count()", "next(self.ids)", "itertools.count cannot be inspected"),
    "thread": ("pass", "threading.Thread(target=lambda: time.sleep(60), daemon=True).start()", "the thread"),
    "class-attribute": ("pass", "type(self).value = VERSION", "`Model.value`"),
    "library-setting": ("pass", "np.seterr(all='raise')", "global setting"),
    "unpickled-class": (
        "self.point = pickle.loads(b'c__main__\\nPoint\\n)\\x81.')",
        "isinstance(self.point, Point)",
        "refers to `Point`",
    ),
}
# The statement in `__init__`, and an expression that must be true before and after an in-place update.
READS = {
    "forest": (
        "self.model = RandomForestClassifier(n_jobs=2).fit([[0], [1]] * 9, [0, 1] * 9)",
        "self.model.predict([[1]])[0] == 1",
    ),
    "frame": (
        "self.frame = pd.DataFrame({'a': [1, 2], 'b': ['x', 'y']}, ['p', 'q'])",
        "self.frame.loc['q', 'a'] == self.frame.groupby('b').a.sum().max()",
    ),
    "dataclass": ("self.point = Point(1)", "self.point == Point(1)"),
    "global-bound-by-init": ("global CACHE; CACHE = {'a': 1}", "CACHE == {'a': 1}"),
    "database": ("self.db = sqlite3.connect(':memory:')", "self.db.execute('select 1').fetchone() == (1,)"),
    "pool": (
        "self.pool, self.other = concurrent.futures.ThreadPoolExecutor(), [threading.Lock(), logging.getLogger()]",
        "self.pool.submit(abs, -1).result() == 1",
    ),
    "function-of-local-module": ("pass", "remember.__name__ == 'remember'"),
    "session": ("self.session = requests.Session()", "bool(self.session.headers)"),
}


def run_edit(nb, loader, directory, initializer, body, members=""):
    """Return the results of a call, an in-place update and another call."""
    nb.write({"state_module.py": "VALUES = []\ndef remember(value):\n    VALUES.append(value)"})
    nb.run(PRELUDE)
    first, second = (build_bundle(nb.define_class(create_class(initializer, body, v, members))) for v in (1, 2))
    assert first.manifest.setup_digest == second.manifest.setup_digest
    return loader.run_steps(directory, first, [CALL, second, CALL])


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutated_instance_needs_a_new_instance(name, nb, loader, tmp_path):
    initializer, statement, expected_reason = MUTATIONS[name]
    before, reason, after = run_edit(nb, loader, tmp_path, initializer, f"{statement}\nreturn VERSION")
    assert expected_reason in reason
    assert (before, after) == (1, 1)


@pytest.mark.parametrize("name", READS)
def test_unchanged_instance_is_updated_in_place(name, nb, loader, tmp_path):
    initializer, expression = READS[name]
    results = run_edit(nb, loader, tmp_path, initializer, f"return [VERSION, {expression}]")
    assert results == [[1, True], None, [2, True]]


def test_update_does_not_finalize_the_instance(nb, loader, tmp_path):
    body = "import gc; gc.collect()\nreturn [VERSION, self.db.execute('select 1').fetchone()]"
    members = "__slots__ = ('db',)\ndef __del__(self):\n    self.db.close()"
    results = run_edit(nb, loader, tmp_path, "self.db = sqlite3.connect(':memory:')", body, members)
    assert results == [[1, [1]], None, [2, [1]]]


@pytest.mark.heavy
def test_hugging_face_models_update_in_place_until_a_hook_or_weight_changes(nb, loader, tmp_path):
    skip_unless(importlib.util.find_spec("sentence_transformers"), "sentence-transformers is in the `torch` extra")
    encoder = download_from_hub("sentence-transformers/all-MiniLM-L6-v2", "*.json", "*.txt", "model.safetensors")
    generator = download_from_hub("distilbert/distilgpt2", "*.json", "*.txt", "model.safetensors")
    cell = """
        class Model:
            def __init__(self):
                import sentence_transformers, transformers
                self.encoder = sentence_transformers.SentenceTransformer({encoder!r})
                self.pipeline = transformers.pipeline("text-generation", {generator!r})
            def run(self, x):
                self.encoder.encode(["a", "b c"])
                self.pipeline("Hello", max_new_tokens=2)
                self.pipeline.model.generate(**self.pipeline.tokenizer("Hi", return_tensors="pt"), max_new_tokens=2)
                self.pipeline.model(self.pipeline.model.dummy_inputs["input_ids"], output_hidden_states=True)
                return {version}
            def add_hook(self):
                self.pipeline.model.lm_head.register_forward_hook(lambda *_: None)
            def write_weight(self):
                next(self.encoder.parameters()).data[1234, 5] += 1
    """
    first, second = (
        build_bundle(nb.define_class(cell.format(encoder=encoder, generator=generator, version=version)))
        for version in (1, 2)
    )
    add_hook, write_weight = ({"method": method, "args": {}} for method in ("add_hook", "write_weight"))
    results = loader.run_steps(tmp_path, first, [CALL, second, CALL, add_hook, first, write_weight, first])
    assert results[:3] == [1, None, 2]
    assert results[4::2] == [f"`self.{name}` has changed since __init__" for name in ("pipeline", "encoder")]

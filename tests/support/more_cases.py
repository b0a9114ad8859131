"""Further model-written notebooks, in the form of notebook_cases.json. Each is checked against the notebook's
own result unless it states one. `older` is the error that it must give on a node with an older Python."""

from textwrap import dedent


def create_case(name, *cells, args=None, **rest):
    *before, serve = map(dedent, cells)
    return {"name": name, "cells": before, "serve": serve, "call": {"method": "run", "args": args or {}}, **rest}


def create_class_cell(expression):
    return f"class Model:\n    def run(self):\n        return {expression}\n"


MORE_CASES = [
    create_case(
        "dataclasses-of-every-kind",
        """
        import dataclasses
        from dataclasses import InitVar, dataclass, field
        from typing import ClassVar
        SCALE = 3
        @dataclass(frozen=True, order=True, slots=True)
        class Point:
            x: int
            y: int = 2
        @dataclass
        class Base:
            tags: list = field(default_factory=lambda: [SCALE])
            made: ClassVar[int] = 7
        @dataclass(kw_only=True)
        class Box(Base):
            side: int
            bonus: InitVar[int] = 1
            area: int = field(init=False)
            def __post_init__(self, bonus):
                self.area = self.side**2 * SCALE + bonus
            def __repr__(self):
                return f"<{self.area}>"
        corners = {Point(1): "a", Point(0, 5): "b"}
        """,
        create_class_cell(
            "[dataclasses.asdict(Box(side=2, bonus=4)), repr(Box(side=1)), repr(min(corners)), "
            "corners[Point(1)], Box.made]"
        ),
    ),
    create_case(
        "served-class-is-a-dataclass",
        "from dataclasses import dataclass",
        """
        @dataclass
        class Model:
            size: int = 4
            def __post_init__(self):
                self.twice = self._double()
            def _double(self):
                return self.size * 2
            def run(self):
                return self.twice
        """,
    ),
    create_case(
        "enums-with-methods-flags-and-init",
        """
        import enum
        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            HOME = (5.9, 6.3)
            MARS = (0.6, 3.3)
            def __init__(self, mass, radius):
                self.mass = mass
            @property
            def heavy(self):
                return self.mass > 1
            @classmethod
            def _missing_(cls, value):
                return cls.MARS
        class Mode(enum.IntFlag):
            READ = enum.auto()
            WRITE = enum.auto()
        class Colour(str, enum.Enum):
            RED = "red"
            def __str__(self):
                return "rouge"
        default = Mode.READ | Mode.WRITE
        favourites = {Planet.HOME, Planet.MARS}
        """,
        create_class_cell(
            "[Planet.HOME.name, Planet(0).heavy, int(default), str(Colour('red')), Planet.EARTH in favourites]"
        ),
    ),
    create_case(
        "generics-protocols-and-typed-dicts",
        """
        from typing import Generic, Protocol, TypedDict, TypeVar, runtime_checkable
        from pydantic import BaseModel, PrivateAttr, computed_field, model_validator
        T = TypeVar("T", bound=object)
        class Stack(Generic[T]):
            def __init__(self, *items):
                self.items = items
            def size(self):
                return len(self.items)
        @runtime_checkable
        class Sized(Protocol):
            def size(self): ...
        class Row(TypedDict, total=False):
            name: str
        class Page(BaseModel, Generic[T]):
            items: list[T]
            _seen: int = PrivateAttr(default=3)
            @computed_field
            @property
            def count(self) -> int:
                return len(self.items) + self._seen
        class Node(BaseModel):
            children: list["Node"] = []
            @model_validator(mode="after")
            def small(self):
                assert len(self.children) < 3
                return self
        Numbers = Page[int]
        root = Node(children=[{}])
        """,
        create_class_cell(
            "[isinstance(Stack[int](1), Sized), Row(name='a'), Numbers(items=['1']), root, Node(children=[{}, {}])]"
        ),
    ),
    create_case(
        "annotations-name-what-is-defined-later-or-never",
        """
        import functools
        from dataclasses import dataclass
        from typing import TYPE_CHECKING, Annotated, NamedTuple, NotRequired, Optional, ReadOnly, TypedDict
        from pydantic import BaseModel, BeforeValidator
        if TYPE_CHECKING:
            import torch
        @dataclass
        class Link:
            next: Link | None = None
            held: torch.Tensor | None = None
        class Span(NamedTuple):
            inner: Optional[Span] = None
            held: list[torch.Tensor] = []
        class Order(BaseModel):
            items: list[Item]
        class Item(BaseModel):
            count: int
        class Note(TypedDict):
            item: ReadOnly[Item]
            size: NotRequired[Annotated[int, BeforeValidator(len)]]
            held: NotRequired[undefined.Tensor]
        class traced:
            def __init__(self, function):
                functools.update_wrapper(self, function)
            def __call__(self, *args):
                return self.__wrapped__(*args)
        @traced
        def depth(link: Link | None, device: torch.device = None) -> int:
            return 1 + depth(link.next) if link else 0
        """,
        """
        class Model:
            device: torch.device
            def __init__(self, config: torch.Config = None):
                self.chain = Link(Link())
            def run(self, order: Order, note: Note, extra: dict[str, undefined.Tensor], n: int | None) -> torch.Tensor:
                counts = [order.items[0].count, note["item"].count, note["size"]]
                return [counts, extra, n, depth(self.chain), repr(Span(Span()))]
        """,
        args={
            "order": {"items": [{"count": "2"}]},
            "note": {"item": {"count": "3"}, "size": "a"},
            "extra": {"a": 1},
            "n": "4",
        },
        not_imported=["torch"],
        expect=[[2, 3, 1], {"a": 1}, 4, 2, "Span(inner=Span(inner=None, held=[]), held=[])"],
    ),
    create_case(
        "annotations-in-a-local-module-and-an-inner-function",
        "from bases import Base",
        """
        class Model(Base):
            def run(self, x: int):
                def twice(value: Tensor) -> Tensor:
                    return 2 * value
                return twice(self.shift(x))
        """,
        files={
            "bases.py": dedent("""
                class Base:
                    def __init__(self, config: Config = None):
                        self.by = 1
                    def shift(self, x: Tensor) -> Tensor:
                        return x + self.by
            """)
        },
        args={"x": 1},
        expect=4,
        older=r"NameError: name 'Config' is not defined",
    ),
    create_case(
        "type-aliases-and-type-parameters",
        """
        import numpy as np
        from dataclasses import dataclass
        from pydantic import BaseModel
        type Rows = np.ndarray
        type Tree = int | list[Tree]
        type Pair[T] = tuple[T, T]
        type Many[T] = list[T]
        @dataclass
        class Box[*Rest, T: int]:
            item: T
            def variable(self):
                return Box(T).item.__name__
        class Page[T](BaseModel):
            items: list[T]
        def first[**P, T = bool](items: list[T]) -> T:
            return first(items[:1]) if items[1:] else (items[0], T.__name__)
        """,
        """
        class Model:
            def run[T](self, rows: Rows, more: Many[Rows], tree: Tree, pair: Pair[int], page: Page[int], other: T):
                parameters = [repr(Box.__type_params__), first.__type_params__[1].__default__.__name__]
                return [rows.shape, more[0].shape, tree, pair, first(page.items), other, Box(1).variable(), parameters]
        """,
        args={
            "rows": [[1, 2]],
            "more": [[1]],
            "tree": ["1", [["2"]]],
            "pair": ["3", 4],
            "page": {"items": ["5", 6]},
            "other": "x",
        },
        expect=[[1, 2], [1], [1, [[2]]], [3, 4], [5, "T"], "x", "T", ["(Rest, T)", "bool"]],
    ),
    create_case(
        "template-strings-and-bare-exception-lists",
        "name = 'sea'\ngreeting = t'hello {name}'",
        """
        class Model:
            def run(self):
                try:
                    return int(name)
                except TypeError, ValueError:
                    return [greeting.values, t"{name[1:]}!".values]
        """,
        expect=[["sea"], ["ea"]],
        older=r"Model\.run \(Cell In\[\d+\]\): .*bundled on Python 3\.14 and the cluster runs 3\.13",
    ),
    create_case(
        "function-without-source-that-slices",
        "exec(' '.join(['def', 'tail(items):', 'return', 'items[1:]']))",
        create_class_cell("tail([1, 2, 3])"),
        bytecode=("tail",),
        older=r"the source of tail was not found.*Python 3\.14 and the cluster runs 3\.13",
    ),
    create_case(
        "metaclass-and-subclass-registry-do-not-run-again",
        """
        made = []
        class Counting(type):
            def __new__(meta, name, bases, body, **options):
                made.append(name)
                return super().__new__(meta, name, bases, body, **options)
            def shout(cls):
                return cls.__name__.upper()
        class Plugin(metaclass=Counting):
            known = {}
            def __init_subclass__(cls, key):
                Plugin.known[key + cls.suffix] = cls
        class Csv(Plugin, key="csv"):
            suffix = "!"
        """,
        create_class_cell("[made, {key: cls.shout() for key, cls in Plugin.known.items()}]"),
    ),
    create_case(
        "decorators-private-names-and-context-managers",
        """
        import contextlib, functools
        def twice(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return 2 * function(*args, **kwargs)
            return wrapper
        @contextlib.contextmanager
        def offset():
            yield 100
        def counter():
            n = 0
            def bump():
                nonlocal n
                n += 1
            return bump, lambda: n
        bump, read = counter()
        bump()
        pair = (lambda x: x + 1, lambda x: x + 2)
        """,
        '''
        class Model:
            __secret = 5
            @twice
            def run(self, x: int):
                text = """a
          b"""
                bump()
                with offset() as base:
                    return [base + self.__secret + x, read(), pair[1](0), text, self._add(1)]
            _add = functools.partialmethod(lambda self, a, b: a + b, 10)
        ''',
        args={"x": 1},
    ),
    create_case(
        "helpers-defined-under-time-magic-and-exec",
        "%%time\nRATE = 4\ndef boost(x):\n    return x * RATE\nshift = lambda x: x - 1\n",
        'exec("def made(x):\\n    return x + RATE")',
        create_class_cell("[boost(2), shift(2), made(2)]"),
    ),
    create_case(
        "unpickling-runs-notebook-code",
        """
        def fold(text):
            return text.lower()
        class Word:
            def __init__(self, text):
                self.text = text
            def __hash__(self):
                return hash(fold(self.text))
            def __eq__(self, other):
                return isinstance(other, Word) and fold(self.text) == fold(other.text)
        seen = {Word("Sea"): 1}
        """,
        create_class_cell("seen[Word('SEA')]"),
    ),
    create_case(
        "library-objects",
        """
        import collections, datetime, decimal, pathlib, queue, re, threading
        from os import environ
        from random import random
        import numpy as np
        Pair = collections.namedtuple("Pair", "a b", defaults=[9])
        things = [re.compile("a+"), decimal.Decimal("1.5"), datetime.timezone.utc, pathlib.PurePath("a/b"), Pair(1)]
        rng, stop, jobs = np.random.default_rng(4), threading.Event(), queue.Queue()
        words = {"pear", "fig", "plum", "lime"}
        alias, keys = words, {"x": 1}.keys()
        square = np.vectorize(lambda x: x * x)
        jobs.put(1)
        """,
        create_class_cell(
            "[repr(things), stop.is_set(), jobs.qsize(), alias is words, list(keys), square([2]), "
            "random() < 1, 'PATH' in environ, type(rng).__name__]"
        ),
    ),
    create_case(
        "forest-and-large-array",
        """
        import numpy as np
        from sklearn.datasets import load_iris
        from sklearn.ensemble import RandomForestClassifier
        X, y = load_iris(return_X_y=True)
        forest = RandomForestClassifier(5, random_state=0).fit(X, y)
        table = np.arange(600_000.0).reshape(1000, 600).T
        """,
        create_class_cell("[forest.predict(X[::30]), table[5, 7], table.flags.writeable]"),
    ),
    create_case(
        "local-sentinel-instance-and-class-attribute",
        "import shop\nfrom shop import UNSET, settings\nsettings.tax = 3\nshop.Till.fee = 10\nshop.open_up()\n",
        "shop.rounding = lambda x: x + 0.5",
        create_class_cell("[shop.price(), shop.price(UNSET), settings is shop.settings, shop.Till.fee, shop.note()]"),
        files={
            "shop.py": dedent("""
                import sqlite3
                from pathlib import Path
                HERE = Path(__file__).parent
                UNSET = object()
                db = sqlite3.connect(":memory:")
                stock = None
                class Settings:
                    tax = 0
                class Till:
                    fee = 1
                settings = Settings()
                def rounding(x):
                    return x
                def open_up():
                    global stock
                    stock = [4]
                def price(base=UNSET, settings=settings):
                    return rounding((stock[0] if base is UNSET else -1) + settings.tax + Till.fee)
                def note():
                    return (HERE / "note.txt").read_text() + str(db.execute("select 1").fetchone())
            """),
            "note.txt": "open",
        },
    ),
    create_case(
        "torch-module-defined-in-a-cell",
        """
        import torch
        from torch import nn
        WIDTH = 4
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
                self.outer.weight = self.inner.weight
                self.register_buffer("half_scale", torch.ones(1, dtype=torch.bfloat16))
            def forward(self, x):
                return self.outer(torch.relu(self.inner(x))) * self.half_scale
        torch.manual_seed(0)
        net = Net().eval()
        """,
        """
        class Model:
            @torch.no_grad()
            def run(self, x: list[float]):
                return [net(torch.tensor(x)), net.outer.weight is net.inner.weight, net.training]
        """,
        args={"x": [1, 2, 3, 4]},
        needs="torch",
    ),
    create_case(
        "hugging-face-pipeline",
        "from transformers import pipeline\n"
        "mood = pipeline('text-classification', 'distilbert/distilbert-base-uncased-finetuned-sst-2-english')",
        create_class_cell("[(r['label'], round(r['score'], 3)) for r in mood(['a fine day', 'a dismal day'])]"),
        needs="transformers",
        model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    create_case(
        "refuse-thread-inside-a-dict",
        "import threading\nparts = {'worker': threading.Thread()}\ndef size():\n    return len(parts)",
        create_class_cell("size()"),
        refuse=["Model.run -> size -> parts", "threading.Thread", "__init__"],
    ),
    create_case(
        "refuse-generic-alias-that-mentions-itself",
        "type Nest[T] = T | list[Nest[T]]",
        "class Model:\n    def run(self, x: Nest[int]): ...",
        refuse=["Model.run", "the alias Nest mentions itself"],
    ),
    create_case(
        "refuse-magic-inside-a-function",
        "def listing():\n    found = !ls\n    return found",
        create_class_cell("listing()"),
        refuse=["Model.run -> listing -> get_ipython"],
    ),
    create_case(
        "refuse-module-edited-since-import",
        "import rates, pathlib\npathlib.Path('rates.py').write_text('def rate():\\n    return 22\\n')",
        create_class_cell("rates.rate()"),
        files={"rates.py": "def rate():\n    return 1\n"},
        refuse=["rates.py", "reload"],
    ),
    create_case(
        "parameter-types-imported-under-type-checking",
        """
        import dataclasses, typing
        if typing.TYPE_CHECKING:
            import numpy as np
            from decimal import Decimal
        @dataclasses.dataclass
        class Row:
            price: Decimal
        """,
        """
        class Model:
            def run(self, x: np.ndarray, row: Row):
                return [(x * 2).tolist(), type(row.price).__name__]
        """,
        args={"x": [1, 2], "row": {"price": "1.5"}},
        expect=[[2, 4], "Decimal"],
    ),
    create_case(
        "parameter-type-imported-under-type-checking-in-a-module",
        "from guarded import Base",
        "class Model(Base): ...",
        files={
            "guarded.py": """
            from typing import TYPE_CHECKING
            if TYPE_CHECKING:
                import numpy as np
            class Base:
                def run(self, x: "np.ndarray"):
                    return x * 2
            """
        },
        args={"x": [1, 2]},
        expect=[2, 4],
    ),
    create_case(
        "user-names-that-shadow-ipython-names",
        """
        from pydantic import BaseModel
        class Out(BaseModel):
            value: int
        In, exit = 2, 3
        def display(value):
            return Out(value=value)
        """,
        create_class_cell("[display(In + exit), Out(value=1)]"),
    ),
    create_case("builtin-open", create_class_cell("open('/dev/null').read()")),
    create_case(
        "chain-of-1000-functions",
        "def f0(depth):\n    return 0",
        *(
            "".join(
                f"def f{n + 1}(depth):\n    return f{n}(depth - 1) if depth else {n}\n"
                for n in range(start, start + 20)
            )
            for start in range(0, 1000, 20)
        ),
        create_class_cell("f1000(100)"),
    ),
    create_case(
        "signal-handler-registered-in-init",
        """
        import signal
        class Model:
            def __init__(self):
                previous_handler = signal.signal(signal.SIGALRM, lambda *_: None)
                signal.signal(signal.SIGALRM, previous_handler)
            def run(self):
                return "loaded"
        """,
        expect="loaded",
    ),
]

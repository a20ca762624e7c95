"""What a script defines behaves alike when it is imported from the module that was written."""

import json
import runpy
import subprocess
import sys
import textwrap
import traceback

import gymnasium
import pytest

from levelfleet.code.names import CodeError
from levelfleet.code.running import load, running
from levelfleet.code.script import Script, origin
from levelfleet.code.snapshot import Snapshot


def submitted(value):
    """What calling its copy returns, and the source of that copy."""
    name = (script := Script()).name(value)
    with running(Snapshot(script.files)):
        return load(name)(), script.files["submitted.py"].decode()


def check(function):
    result, source = submitted(function)
    assert repr(result) == repr(function()), source
    return source


@pytest.fixture
def run(tmp_path):
    """Runs text as train.py, and then `check(f)`."""

    def run(text):
        (path := tmp_path / "train.py").write_text(f"{textwrap.dedent(text)}\nsource = check(f)\n")
        return runpy.run_path(str(path), {"check": check}, "__main__")["source"]

    return run


PROGRAMS = {
    "imports": """
        import os.path, xml.dom.minidom, json as j, email.utils
        from math import sqrt, pi, floor as down
        from collections import abc
        def f():
            import string
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return os.path.join("a", tag), j.dumps(down(sqrt(pi))), abc.Sized, string.digits
    """,
    "mutual recursion": """
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        class Base:
            def child(self): return Child()
        class Child(Base):
            def child(self): return super().child().size + 1
            size = 2
        def f(): return even(7), Base().child().child()
    """,
    "closures of one factory": """
        def scaled(scale, shift=1):
            def apply(x, shift=shift):
                return f"{scale=} {x * scale + shift:>{scale}}", [scale for _ in "a"], (
                    lambda scale: scale)(0)
            return apply
        double, triple, scale = scaled(2), scaled(3, 5), 9
        def f(): return double(1), triple(1), scale
    """,
    "a cell that two closures share": """
        def counter(max):
            def add():
                step = 1
                def inner():
                    nonlocal max, step
                    max, step = max + step, 2
                inner(), inner()
            return add, lambda: max
        (add, get), (_, other) = counter(0), counter(10)
        add()
        def f():
            add()
            return get(), other(), max(1, 2)
    """,
    "classes of one factory": '''
        import collections
        def make(width, base):
            from typing import final
            @final
            class Net(base):
                """One
                two."""
                size = width * 2
                def total(self, extra=width):
                    return width + self.size + extra, super().__len__(), Net.size, """a
                    b"""
            return Net
        A, B = make(1, list), make(2, collections.UserDict)
        def f(): return A().total(), B().total(), isinstance(B(), list), A.__doc__, B.__name__
    ''',
    "names rebound since": """
        import dataclasses, enum, math, typing
        K, act = 1, math.sin
        def g(x=K, *, y=[K,
                         K], act=act): return x, y, act(1), K
        class A:
            k = K
            twice = k * 2
            def m(self, k=K): return k
        class B(A): pass
        @dataclasses.dataclass
        class D:
            k: int = K
            more: list = dataclasses.field(default_factory=lambda: [K])
        class E(enum.Enum):
            ONE = K
            TWO = enum.auto()
        class P(typing.NamedTuple):
            k: int = K
        K, act, old = 2, math.cos, g
        class A: k = 7
        def g(): return "new"
        def f(): return old(), g(), A.k, B.k, B.twice, B().m(), D(), list(E), P()
    """,
    "attributes set later": """
        class A:
            size, gone = 1, 2
            table = {}
            def m(self): return "old"
            class Inner: x = 1
        def m(self): return "new"
        def g(): return g.calls
        A.size, A.extra, A.m, A.table["k"], g.calls = 5, [1], m, A, 3
        A.p = property(lambda self: self.size)
        A.Inner.x = 2
        del A.gone
        def f():
            return A().p, A.extra, A().m(), hasattr(A, "gone"), A.table["k"] is A, g(), A.Inner.x
    """,
    "values that were drawn at random": """
        import random
        class A: coins = random.choice([0, 1])
        def f(a=random.randrange(2), b=random.randrange(2), c=random.randrange(2)):
            return a, b, c, A.coins
    """,
    "lambdas on a line": """
        one, two = (lambda: 1), (lambda: 2)
        many = [lambda i=i: i for i in range(3)] + [lambda k=7: k, lambda k=8: k]
        nested = (lambda a: lambda: (a,
            "é", a))(4)
        inner, given = (lambda: lambda: 5)(), lambda g=lambda: 6: g() + 1
        f = lambda: (one(), two(), [each() for each in many], nested(), inner(), given())
    """,
    "decorators": """
        import contextlib, functools
        KNOWN = []
        def known(thing):
            KNOWN.append(thing)
            thing.number = len(KNOWN)
            return thing
        def times(n):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(*arguments): return n * function(*arguments)
                return wrapper
            return decorate
        @known
        @times(2)
        @functools.lru_cache(maxsize=4)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @contextlib.contextmanager
        def opened(): yield 5
        @known
        @functools.total_ordering
        class A:
            def __lt__(self, other): return True
            @times(3)
            def m(self): return 1
            @functools.cached_property
            def c(self): return 2
            @property
            def p(self): return 3
            @p.setter
            def p(self, value): pass
            @classmethod
            def k(cls): return cls.number
            @staticmethod
            def s(): return 4
        alias, bound = A.s, A.k
        def f():
            with opened() as five:
                return fib(5), five, len(KNOWN), A().m(), A().c, A().p, bound(), alias(), A() > A()
    """,
    "subclasses that register themselves": """
        import abc
        class Base(abc.ABC):
            kinds = {}
            def __init_subclass__(cls, key): Base.kinds[key] = cls
            @abc.abstractmethod
            def m(self): ...
        class A(Base, key="a"):
            def m(self): return 1
        class B(Base, key="b"):
            def m(self): return 2
        def f(): return {key: kind().m() for key, kind in Base.kinds.items()}
    """,
    "annotations": """
        import dataclasses, typing
        from typing import ClassVar, Generic, Optional, TypeVar
        T, Maybe = TypeVar("T"), Optional[list[int]]
        @dataclasses.dataclass
        class Box(Generic[T]):
            count: ClassVar[int] = 1
            item: int = 0
        def g(box: Box, more: Maybe = None) -> "Unknown": return box.item
        def f(): return g(Box(3)), [each.type for each in dataclasses.fields(Box)], Maybe
    """,
    "lazy annotations": """
        from __future__ import annotations
        import dataclasses
        from typing import ClassVar
        @dataclasses.dataclass
        class A:
            count: ClassVar[int] = 1
            other: Unknown | None = None
        def f(x: Unknown = 1): return A(), x
    """,
    "instances": """
        import argparse, collections, dataclasses, enum, functools, types
        @dataclasses.dataclass(frozen=True, slots=True)
        class Args:
            lr: float = 0.1
            def doubled(self): return self.lr * 2
        class Plain:
            def __init__(self, x): self.x, self.me = x, self
        Point = collections.namedtuple("Point", "x y", defaults=[0])
        Mode = enum.Enum("Mode", "A B")
        args, point, mode, plain, NONE = Args(0.5), Point(1), Mode.B, Plain(2), object()
        options = argparse.Namespace(seed=1, inner=types.SimpleNamespace(a=[args]))
        again, by_args = options, {args: 1}
        def g(a, b=NONE): return a, b is NONE
        part = functools.partial(g, [mode])
        def f():
            again.seed += 1
            return (args.doubled(), point, Point(5), plain.me.x, part(), options.seed, by_args,
                    options.inner.a[0] is args)
    """,
    "one value in several places": """
        row = [0]
        grid, alias = [row, row], row
        class A: items = []
        items = A.items
        def f():
            global total
            alias.append(1), items.append(2)
            total = len(row)
            return grid, A.items, total
    """,
    "generators": """
        import random
        import numpy as np
        from random import seed, random as draw
        a, b, c = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)
        a.random(), b.random(), c.rand()
        def f(): return a.random(), b.random(), c.rand(), seed(1), draw()
    """,
    "torch": """
        import torch, torch.nn as nn, torch.nn.functional as F
        from torch import tanh
        device, mse = torch.device("cpu"), nn.MSELoss(reduction="sum")
        generator, mean = torch.Generator().manual_seed(1), torch.rand(3)
        class Net(nn.Module):
            noise = torch.rand(3)
            def __init__(self, act=nn.LeakyReLU(0.3), kind=nn.Linear):
                super().__init__()
                self.act, self.layer = act, kind(3, 3, device=device)
            @torch.no_grad()
            def forward(self, x): return self.act(self.layer(x - mean)) + self.noise
        class Reversed(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return -x
        @torch.no_grad()
        def f():
            torch.manual_seed(0)
            y = Reversed.apply(Net()(torch.rand(3, generator=generator)))
            return mse(F.relu(y), tanh(y)).item(), torch.is_grad_enabled()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_copy_gives_what_the_script_gives(run, name):
    run(PROGRAMS[name])


REFUSED = {
    "f, which uses g, which uses log: this TextIOWrapper cannot be written.*make it inside": """
        with open(__file__) as log: pass
        def g(): return log
        def f(): return g()
    """,
    "f, which uses teacher: this Linear cannot be written.*load any trained weights": """
        import torch
        teacher = torch.nn.Linear(1, 1)
        def f(): return teacher
    """,
    "f, which uses args, which uses args.lock: this lock": """
        import threading, types
        args = types.SimpleNamespace(lock=threading.Lock())
        def f(): return vars(args)
    """,
    "train.py has been edited since f was defined": """
        import pathlib
        def f(): return 1 + 1
        path = pathlib.Path(__file__)
        path.write_text(path.read_text().replace("1 + 1", "1 + 2"))
    """,
    "source of f is not found.*define it in a file": "exec('def f(): pass')",
    "cannot submit g: running its definition again gives something else": """
        import functools
        size = 1
        @functools.lru_cache(size)
        def g(): pass
        size = 2
        def f(): return g.cache_info()
    """,
    "cannot submit A: running its definition again": """
        from dataclasses import dataclass, field
        K = 1
        @dataclass
        class A: k: int = field(default=K)
        K = 2
        def f(): return A()
    """,
    "which uses bag: this Bag cannot be written": """
        class Bag(dict): __getattr__ = dict.__getitem__
        bag = Bag(a=1)
        def f(): return bag.a
    """,
    "holds itself": "loop = []\nloop.append(loop)\ndef f(): return loop",
    r"globals\(\)": "K = 1\ndef f(): return globals()['K']",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_written_is_refused(run, message):
    with pytest.raises(CodeError, match=message):
        run(REFUSED[message])


def test_a_script_that_is_edited_and_run_again_in_one_process(run):
    assert "return 1" in run("def f(): return 1")
    assert "return 22" in run("def f(): return 22")


def test_only_what_the_code_refers_to_is_written(run):
    source = run("""
        import argparse, sys
        TOKEN = "hunter2"
        args = argparse.Namespace(lr=0.5, key=TOKEN, out=sys.stdout)

        def f():
            return args.lr  # as it was written
    """)
    assert source.split("\n")[1:] == [
        "",
        "import argparse",
        "",
        "args = argparse.Namespace()",
        "args.lr = 0.5",
        "",
        "",
        "# From train.py, lines 6-7",
        "def f():",
        "    return args.lr  # as it was written",
        "",
    ]


def test_what_can_be_imported_is_only_named():
    script = Script()
    assert script.name(json.JSONDecoder) == "json.decoder:JSONDecoder"
    assert script.name(check) == f"{__name__}:check"
    assert (script.files, script.imports, script.modules) == ({}, [], {"json", __name__})


def test_definitions_inside_a_function():
    from dataclasses import dataclass

    size = 3

    @dataclass
    class Options:
        width: int = size

    def area():
        assert size > 0
        return Options().width * size

    script = Script()
    names = [script.name(each) for each in (area, lambda: 1, lambda: textwrap.dedent(" a"), area)]
    assert names[0] == names[3] == "submitted:area"
    assert script.modules == {"dataclasses", "textwrap"}
    with running(Snapshot(script.files)):
        assert [load(name)() for name in names] == [9, 1, "a", 9]


def test_a_traceback_leads_back_to_the_script():
    limit = 0

    def divide(pair=(limit,
                     limit)):  # fmt: skip
        return 1 / limit

    name = (script := Script()).name(divide)
    with running(Snapshot(script.files)), pytest.raises(ZeroDivisionError) as caught:
        load(name)()
    source, line = script.files["submitted.py"].decode(), traceback.extract_tb(caught.tb)[-1].lineno
    assert origin(source, line) == ("test_script.py", divide.__code__.co_firstlineno + 2)
    assert origin(source, 1) is origin(source, line + 1) is None
    assert origin(source.partition("\n")[2], line - 1) is None


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


SCRIPT = """
import json, sys
from levelfleet.code.script import Script
script = Script()
assert not script.register("CartPole-v1")
assert not {"torch", "gymnasium", "numpy"} & set(sys.modules)
import gymnasium as gym
from gymnasium.envs.registration import WrapperSpec
from helper import PRIZE, prize

WORDS = {"a", "b", "c", "d", ("e", frozenset("fgh"))}

class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(len(WORDS))
    def __init__(self, start): self.start = start
    def reset(self, *, seed=None, options=None): return self.start, {}
    def step(self, action): return 0, prize() + PRIZE + len(WORDS), False, False, {}

class Doubled(gym.RewardWrapper):
    def reward(self, reward): return 2 * reward

wrappers = (WrapperSpec("Doubled", "__main__:Doubled", {}),)
gym.register("Walk-v0", Walk, kwargs={"start": 3}, max_episode_steps=1,
             additional_wrappers=wrappers)
gym.register("Named-v0", "__main__:Walk", kwargs={"start": 2})
for steps in (5, 6):
    gym.register(f"Short{steps}-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=steps)
for name in ["Pole-v0"]:
    gym.register(id=name, entry_point="gymnasium.envs.classic_control:CartPoleEnv")
ids = "Walk-v0", "Named", "Short5-v0", "Pole-v0", "CartPole-v1", "Ant-v5", "Unknown-v0"
found = [script.register(each) for each in ids]
assert gym.spec("Walk-v0").entry_point is Walk
print(json.dumps([found, script.imports, sorted(script.modules),
                  script.files["submitted.py"].decode()]))
"""


def test_a_real_script_registers_its_envs_with_equal_bytes_every_time(tmp_path, monkeypatch):
    helper = "PRIZE = 1\ndef prize(): return 4\n"
    (tmp_path / "helper.py").write_text(helper)
    (tmp_path / "train.py").write_text(SCRIPT)
    outputs = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        done = python(tmp_path / "train.py")
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    assert outputs[0] == outputs[1]
    found, imports, modules, source = json.loads(outputs[0])
    assert found == [True] * 4 + [False] * 3
    assert modules == ["gymnasium", "helper"]
    files = {"submitted.py": source.encode(), "helper.py": helper.encode()}
    monkeypatch.setattr(gymnasium, "registry", dict(gymnasium.registry))
    for module in (gymnasium.envs, gymnasium.envs.registration):
        monkeypatch.setattr(module, "registry", gymnasium.registry)
    with running(Snapshot(files, imports)):
        env = gymnasium.make("Walk-v0")
        assert (env.reset()[0], *env.step(0)[1:4]) == (3, 20, False, True)
        assert gymnasium.make("Named-v0").reset()[0] == 2
        assert gymnasium.make("Short5-v0").spec.max_episode_steps == 5
        assert "Short6-v0" not in gymnasium.registry


def test_an_env_of_old_gym(tmp_path):
    (tmp_path / "train.py").write_text(
        "import gym\nfrom levelfleet.code.script import Script\n"
        "class Old(gym.Env): pass\n"
        "gym.register('Old-v0', Old, max_episode_steps=7)\n"
        "script = Script()\n"
        "assert script.register('Old-v0') and not script.register('CartPole-v1')\n"
        "exec(script.files['submitted.py'], {'__name__': 'submitted'})\n"
        "print(gym.spec('Old-v0').entry_point, gym.spec('Old-v0').max_episode_steps)\n"
    )
    done = python(tmp_path / "train.py")
    assert done.stdout == "<class 'submitted.Old'> 7\n", done.stderr


@pytest.mark.parametrize("definition", ["def x(): pass", "class x: pass"])
def test_code_with_no_source_gets_advice(definition):
    program = f"from levelfleet.code.script import Script\n{definition}\nScript().name(x)"
    assert "define it in a file, in IPython or in a notebook" in python("-c", program).stderr


NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
from levelfleet.code.script import Script
shell = InteractiveShell.instance()
sources = []
for cell in json.loads(sys.argv[1]) * 2:
    shell.run_cell(cell, store_history=True).raise_error()
    if cell.startswith("def f"):
        (script := Script()).name(shell.user_ns["f"])
        sources.append(script.files["submitted.py"].decode())
print(json.dumps([shell.user_ns["f"](), sources]))
"""
CELLS = [
    "%xmode Minimal\nimport math, enum\nclass Options:\n    size = 1",
    "import os\n%time K = 2\nclass Net:\n    def m(self):\n        return os.fspath('a'), K",
    "class Child(Net, Options): pass\nclass Mode(enum.Enum):\n    A = 1\nfirst = Mode.A",
    "class Net:\n    def m(self): return 'new'\nclass Options:\n    size = 5",
    "class Mode(enum.Enum):\n    B = 2",
    "%%time\nK = 3\ndef timed(): return math.floor(K / 2)",
    "def f():\n    return [*Child().m(), Child.size, Net().m(), Options.size, timed(), first.name]",
]


def test_cells_of_a_real_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = python("-c", NOTEBOOK, json.dumps(CELLS))
    assert done.returncode == 0, done.stdout + done.stderr
    live, (source, again) = json.loads(done.stdout.splitlines()[-1])
    assert source == again
    with running(Snapshot({"submitted.py": source.encode()})):
        assert load("submitted:f")() == live == ["a", 3, 1, "new", 5, 1, "A"]
    lines = source.split("\n")
    assert origin(source, lines.index("        return os.fspath('a'), K") + 1)[1] == 5
    assert origin(source, lines.index("def timed(): return math.floor(K / 2)") + 1) == (
        "cell of timed",
        3,
    )

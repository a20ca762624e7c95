"""Values come back from their source with the same types and the same bits."""

import argparse
import collections
import datetime
import fractions
import http
import logging
import random
import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from levelfleet.code.running import load, running
from levelfleet.code.script import Script
from levelfleet.code.snapshot import Snapshot

KEYS = [
    *(None, True, 0, -(2**70), -0.0, 1e-320, 0.1, float("inf"), complex(0.0, -1.5), ...),
    *("", "a'\"\\\n\u2028é", b"\x00\xff", (), (1,), frozenset({1, "a"}), range(1, 9, 2), int),
    *(Path("a/b"), http.HTTPStatus.OK, re.I | re.M, re.compile("a+", re.I), len, np.tanh),
    *(np.dtype(">i2"), np.dtype([("a", "f4", (2,))]), np.float32, torch.bfloat16, torch.relu),
    *(torch.device("cuda:1"), torch.Size([2, 3]), logging.getLogger("a.b"), logging.getLogger()),
    *(datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2), fractions.Fraction(1, 3)),
]
LEAVES = [
    *KEYS,
    *(float("nan"), slice(1, None), bytearray(b"a"), collections.Counter("aab")),
    spaces.Box(-np.inf, np.array([1, 2], np.float32)),
    spaces.Box(0, 255, (64, 64, 3), np.uint8),
    spaces.Dict([("b", spaces.Discrete(3, start=1)), ("a", spaces.MultiBinary([2, 2]))]),
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
]
DTYPES = "?", "u1", "i8", "f2", "f4", "f8", "c8", ">f4", "U3", "M8[s]"
TENSORS = torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64


def drawn(rng, depth=3):
    shape = rng.choice([(), (0, 3), (2, 3), (30, 10)])
    numbers = np.random.default_rng(rng.getrandbits(32)).uniform(0, 99, shape)
    if not depth or rng.random() < 0.3:
        array = numbers.astype("i8" if (dtype := rng.choice(DTYPES)) == "M8[s]" else dtype)
        array, tensor = np.asarray(array, dtype), torch.tensor(numbers).to(rng.choice(TENSORS))
        return rng.choice([array.T, array[()], tensor.t(), *rng.sample(LEAVES, 4)])
    items = [drawn(rng, depth - 1) for _ in range(rng.randrange(4))]
    keyed = dict(zip(rng.sample(KEYS, len(items)), items, strict=True))
    named = dict(zip(("a", "class", "x-y"), items, strict=False))
    return rng.choice(
        [
            *(items, tuple(items), keyed, set(keyed), collections.deque(items, 5)),
            *(collections.OrderedDict(keyed), collections.defaultdict(list, keyed)),
            *(argparse.Namespace(**named), types.SimpleNamespace(**named)),
        ]
    )


def described(value):
    if isinstance(value, torch.Tensor):
        inner = value.dtype, value.shape, value.double().numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        inner = value.dtype, value.shape, value.tobytes(), value.flags.writeable
    elif isinstance(value, dict):
        inner = [described(each) for each in value.items()], getattr(value, "default_factory", 0)
    elif isinstance(value, list | tuple | collections.deque):
        inner = [described(each) for each in value], getattr(value, "maxlen", None)
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        inner = described(vars(value))
    elif isinstance(value, set | frozenset | logging.Logger):
        inner = value
    else:
        inner = repr(value)
    return type(value), inner


def copy_of(value):
    name = (script := Script()).name(lambda: value)
    with running(Snapshot(script.files)):
        return load(name)()


def test_each_kind_of_value():
    assert described(copy_of(LEAVES)) == described(LEAVES)


@pytest.mark.parametrize("seed", range(10))
def test_nested_values(seed):
    rng = random.Random(seed)
    values = [drawn(rng) for _ in range(30)]
    for copy, value in zip(copy_of(values), values, strict=True):
        assert described(copy) == described(value)

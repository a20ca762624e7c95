from functools import cache

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from levelfleet.core.unroll import BadUnroll, Unroll
from levelfleet.transport.codec import decode_unroll, encode_unroll
from tests.helpers import assert_same_arrays, make_task, roll_out, seeded

ARRAYS = numpy_st.arrays(
    st.sampled_from(["bool", "uint8", "int32", "int64", "float32", "float64"]),
    numpy_st.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
)


@cache
def sample():
    task = make_task({"id": "gym/CartPole-v1", "max_episode_steps": 5})
    return task.layout, roll_out(task)[0]


@seeded
@given(st.dictionaries(st.text(max_size=5), ARRAYS, max_size=3), st.binary(max_size=9))
def test_any_arrays_survive_the_wire(arrays, state):
    arrays = {name: array.T for name, array in arrays.items()}
    received = decode_unroll(encode_unroll(Unroll(1, 2, 2**41, arrays, state), 4, 5), 10**6)
    assert (received.shard, received.sequence, received.version) == (1, 2, 2**41)
    assert received.state == state and received.arrays.keys() == arrays.keys()
    for name, sent in arrays.items():
        got = received.arrays[name]
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


@seeded
@given(st.data())
def test_corrupted_bytes_are_refused_or_harmless(data):
    layout, unroll = sample()
    message = encode_unroll(unroll, 1, 0)
    packed = message.arrays[data.draw(st.sampled_from(sorted(unroll.arrays)))]
    start = data.draw(st.integers(0, len(packed.zstd) - 1))
    stop = start + data.draw(st.sampled_from([0, 1, 2, 10**6]))
    packed.zstd = packed.zstd[:start] + data.draw(st.binary(max_size=2)) + packed.zstd[stop:]
    try:
        received = decode_unroll(message, layout.max_bytes)
    except BadUnroll:
        return
    assert_same_arrays(received.arrays, unroll.arrays)


@pytest.mark.parametrize(
    ("dtype", "shape", "sized"),
    [
        ("uint8", [2**26], True),
        ("uint8", [16], True),
        ("uint8", [16], False),
        ("uint8", [-1], True),
        ("uint8", [0, 2**62, 2**62], True),
        ("uint8", [1] * 40, True),
        ("object", [2], True),
    ],
)
def test_bombs_and_impossible_arrays_are_refused(dtype, shape, sized):
    layout, unroll = sample()
    message = encode_unroll(unroll, 1, 0)
    packed = message.arrays["frames"]
    packed.dtype, packed.shape[:] = dtype, shape
    packed.zstd = zstandard.ZstdCompressor(1, write_content_size=sized).compress(bytes(2**26))
    with pytest.raises(BadUnroll):
        decode_unroll(message, layout.max_bytes)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("actions", lambda array: array + 2),
        ("stacks", lambda array: -array),
        ("final_stacks", lambda array: array[1:]),
        ("rewards", lambda array: array * np.nan),
        ("values", lambda array: array.astype(np.float64)),
        ("first", lambda array: array[:, 1:]),
        ("frames", lambda array: array.sum()),
        ("surprise", lambda array: np.zeros(1)),
    ],
)
def test_an_unroll_that_does_not_fit_its_task_is_refused(name, change):
    layout, unroll = sample()
    with pytest.raises(BadUnroll, match=name):
        layout.check(unroll.arrays | {name: change(unroll.arrays.get(name))})


def test_the_size_limit_admits_an_unroll_that_is_cut_at_every_step():
    task = make_task({"id": "gym/CartPole-v1", "max_episode_steps": 1, "frame_stack": 16})
    assert roll_out(task)[0].arrays["truncated"].all()

"""Weights of any size pass through Redis, and those that do not fit fail their task."""

from contextlib import closing

import numpy as np
import pytest
import redis

from benchmarks.ingest import private_redis
from levelfleet.core.errors import TaskError
from levelfleet.transport.weights import WeightPublisher, open_slot

WEIGHTS = {"layer": np.arange(2_000_000, dtype=np.float32)}


@pytest.fixture
def server():
    with private_redis() as (url, _):
        yield url


def test_weights_may_be_larger_than_redis_lets_one_value_be(server):
    redis.Redis.from_url(server).config_set("proto-max-bulk-len", "1mb")  # and not 512, to be quick
    with closing(WeightPublisher(open_slot(server, "job"), print)) as publisher:
        publisher.publish(7, WEIGHTS)
        version, weights = open_slot(server, "job").get()
    assert version == 7 and np.array_equal(weights["layer"], WEIGHTS["layer"])


def test_a_redis_that_has_no_room_is_not_waited_for(server):
    redis.Redis.from_url(server).config_set("maxmemory", "4mb")
    publisher = WeightPublisher(open_slot(server, "job"), print)
    with closing(publisher), pytest.raises(TaskError, match="no room for two versions of 8 MB"):
        publisher.publish(7, WEIGHTS)

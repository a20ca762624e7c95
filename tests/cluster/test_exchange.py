"""Which unrolls a learner asks for, and which it lets count."""

import pytest

from levelfleet import load_spec
from levelfleet.core.errors import Interrupted
from levelfleet.core.unroll import ShardPosition, Unroll
from levelfleet.training.task import Task
from levelfleet.worker.learner.exchange import Exchange
from tests.cluster.helpers import TINY


class Stream:
    def __init__(self, exchange, name):
        self.exchange, self.grants = exchange, []
        self.send = self.grants.append
        exchange.connect(name, self.send)

    def answer(self, grant, version=None):
        version = grant.weight_version if version is None else version
        state = f"after {grant.shard}/{grant.sequence}".encode()
        self.exchange.receive(self.send, Unroll(grant.shard, grant.sequence, version, {}, state))


def give_up(seconds):
    raise Interrupted


def started(algorithm):
    task = Task(load_spec(TINY | {"algorithm": algorithm, "resources": {"shard_size": 4}}))
    exchange = Exchange(task, lambda version, weights: None, give_up)
    exchange.start([ShardPosition()] * 2)
    exchange.set_roster(["a", "b"])
    exchange.publish(10, {})
    streams = Stream(exchange, "a"), Stream(exchange, "b")
    assert_waits(exchange)
    return exchange, *streams


def assert_waits(exchange):
    with pytest.raises(Interrupted):
        exchange.collect()


def test_a_synchronous_batch_is_in_shard_order_and_duplicates_are_dropped():
    exchange, a, b = started({"name": "ppo", "envs": 8})
    b.answer(b.grants[0])
    b.answer(b.grants[0])
    assert_waits(exchange)
    a.answer(a.grants[0])
    collected = exchange.collect()
    assert [unroll.shard for unroll in collected.unrolls] == [0, 1]
    assert collected.metrics["dropped_unrolls"] == 1
    assert len(a.grants) == len(b.grants) == 1  # nothing is asked for until new weights exist


def test_a_replaced_actor_is_ignored_and_its_shard_moves_with_its_state():
    exchange, a, b = started({"name": "ppo", "envs": 8})
    a.answer(a.grants[0])
    b.answer(b.grants[0])
    exchange.collect()
    exchange.publish(11, {})
    assert_waits(exchange)

    exchange.set_roster(["a"])
    moved = a.grants[-1]
    assert (moved.shard, moved.sequence, moved.open, moved.state) == (1, 1, True, b"after 1/0")
    b.answer(b.grants[-1])
    a.answer(a.grants[-2])
    assert_waits(exchange)
    a.answer(moved)
    assert exchange.collect().metrics["dropped_unrolls"] == 1


def test_asynchronous_unrolls_beyond_the_lag_limit_are_played_again():
    exchange, a, b = started({"name": "appo", "envs": 8, "batch_envs": 4, "max_lag": 2})
    a.answer(a.grants[0], version=7)
    b.answer(b.grants[0], version=8)
    collected = exchange.collect()
    assert [unroll.version for unroll in collected.unrolls] == [8]
    assert collected.metrics["dropped_unrolls"] == 1
    assert [grant.sequence for grant in a.grants] == [0, 1]


def test_a_learner_that_does_not_collect_asks_for_nothing_more():
    exchange, a, _ = started({"name": "appo", "envs": 8, "batch_envs": 4})
    a.answer(a.grants[0])
    exchange.publish(11, {})
    assert len(a.grants) == 1

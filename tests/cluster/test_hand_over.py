"""A real learner's server and a real actor's stream, over gRPC within this process."""

import threading
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from levelfleet.core.errors import Interrupted
from levelfleet.core.unroll import BadUnroll, ShardPosition, Unroll
from levelfleet.training.actor.actor import Actor
from levelfleet.transport.codec import ActorGone, decode_unroll, encode_unroll
from levelfleet.transport.rpc import Credentials, open_channel
from levelfleet.transport.shared_memory import Borrower, Lender
from levelfleet.transport.v1.unrolls_pb2 import Hello
from levelfleet.transport.weights import open_slot
from levelfleet.worker.actor.stream import ActorStream
from levelfleet.worker.learner.exchange import Exchange
from levelfleet.worker.learner.inference import InferenceServer
from levelfleet.worker.learner.server import UnrollServer
from tests.helpers import assert_same_arrays, make_network, make_task, roll_out

CREDENTIALS = Credentials("a-token-of-no-value")
FISH = {"id": "procgen/bigfish", "max_episode_steps": 7, "frame_stack": 2}


@pytest.fixture(scope="module")
def server():
    with closing(UnrollServer("127.0.0.1", CREDENTIALS)) as server:
        yield server


@contextmanager
def connected(server, task, folder, offers=False):
    stopped, lines, slot = threading.Event(), [], open_slot(folder.as_uri(), "weights")

    def check_stop():
        if stopped.is_set():
            raise Interrupted

    def while_waiting(seconds):
        assert thread.is_alive()

    def serve():
        with suppress(Interrupted, ValueError):  # the second is gRPC's, for a closed channel
            stream.serve(channel, CREDENTIALS)

    with ExitStack() as stack:
        inference = InferenceServer(task, torch.device("cpu"), lines.append)
        stack.callback(inference.close)
        exchange = Exchange(task, slot.put, while_waiting, inference if offers else None)
        exchange.start([ShardPosition()] * task.spec.shards)
        exchange.set_roster(["a"])
        exchange.publish(0, make_network(task).weights())
        stack.enter_context(server.serving(1, exchange, lines.append))
        actor = Actor(task, check_stop, log=lambda severity, line: lines.append(line))
        hello = Hello(task=1, actor="a", env_build=task.spec.env.build)
        stream = ActorStream(actor, hello, slot, check_stop, lines.append, 60, nullcontext)
        channel, thread = open_channel(server.address, CREDENTIALS), threading.Thread(target=serve)
        thread.start()
        for step in (thread.join, channel.close, stopped.set):
            stack.callback(step)
        yield SimpleNamespace(exchange=exchange, actor=actor, inference=inference, lines=lines)


@pytest.mark.parametrize("form", ["shared", "raw", "zstd"])
def test_each_hand_over_delivers_the_same_unrolls(server, tmp_path, monkeypatch, form):
    if form == "raw":  # as from another container
        monkeypatch.setattr("levelfleet.worker.learner.server.can_open", lambda place: False)
    if form == "zstd":
        monkeypatch.setattr("levelfleet.worker.actor.stream.machine_id", lambda: "another")
    sent = []

    def spy(message, *rest):
        sent.append(message.arrays["frames"])
        return decode_unroll(message, *rest)

    monkeypatch.setattr("levelfleet.worker.learner.server.decode_unroll", spy)
    task = make_task(FISH)
    expected = roll_out(task, 5)
    with connected(server, task, tmp_path) as ends:
        (kept,) = ends.exchange.collect().unrolls
        kept = kept.arrays["frames"][3:]  # so its memory must not be used again
        for unroll in expected[1:]:
            assert_same_arrays(ends.exchange.collect().unrolls[0].arrays, unroll.arrays)
    assert np.array_equal(kept, expected[0].arrays["frames"][3:])
    assert {frames.WhichOneof("values") for frames in sent} == {form}
    assert form != "shared" or len({frames.shared.name for frames in sent}) in (2, 3)


def test_only_memory_that_an_actor_has_shared_is_opened(tmp_path):
    lender = Lender(shards=1)
    (frames := lender.allocate((2**17,), "uint8")).fill(7)
    message = encode_unroll(Unroll(0, 0, 0, {"frames": frames}), 1, 1, False, lender)
    packed = message.arrays["frames"]
    assert (decode_unroll(message, 2**20, Borrower(1)).arrays["frames"] == 7).all()
    with pytest.raises(BadUnroll):
        decode_unroll(message, 2**20)
    packed.shape[0] += 1
    with pytest.raises(BadUnroll):
        decode_unroll(message, 2**20, Borrower(1))
    with (tmp_path / "other").open("wb") as file, pytest.raises(BadUnroll, match="no memory"):
        packed.shared.descriptor = file.fileno()
        decode_unroll(message, 2**20, Borrower(1))
    packed.shared.descriptor = 2**30
    with pytest.raises(ActorGone):
        decode_unroll(message, 2**20, Borrower(1))


@pytest.mark.parametrize("slowed", ["actor", "learner"])
def test_a_probe_picks_the_quicker_inference_and_the_unrolls_are_the_same(server, tmp_path, slowed):
    task = make_task(FISH, shards=2, network={"name": "mlp", "hidden": 4, "core": "gru"})
    expected = [roll_out(task, shard=shard)[0] for shard in range(2)]
    with connected(server, task, tmp_path, offers=True) as ends:
        side = ends.actor._inference if slowed == "actor" else ends.inference._ready()
        encode = side.policy.encode
        side.policy.encode = lambda stacks: time.sleep(0.15) or encode(stacks)
        unrolls = ends.exchange.collect().unrolls
    (line,) = ends.lines
    assert line.startswith(f"inference runs on the {'learner' if slowed == 'actor' else 'actor'}")
    for ours, theirs in zip(unrolls, expected, strict=True):
        assert ours.remote_inference == (slowed == "actor")
        for name, array in theirs.arrays.items():
            np.testing.assert_allclose(ours.arrays[name], array, atol=1e-5, err_msg=name)


def test_a_step_that_does_not_fit_is_refused_and_the_server_goes_on():
    task = make_task("gym/CartPole-v1")
    with closing(InferenceServer(task, torch.device("cpu"), print)) as inference:
        inference.published = make_network(task).weights()
        step = {"observation": np.zeros((2, 1, 4)), "memory": np.zeros((2, 0), np.float32)}
        step |= {"first": np.ones(2, bool), "noise": np.float32([[9, 0, 0], [0, 9, 0]])}
        with pytest.raises(BadUnroll, match="observation is float64"):
            inference.submit(step).result()
        step["observation"] = np.float32(step["observation"])
        assert inference.submit(step).result()["actions"].tolist() == [0, 1]

"""BatchNorm, dropout and the like in updates, against plain torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.common import plug_ins
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Term
from levelfleet.core.errors import TaskError
from levelfleet.spec.networks import NetworkSpec
from tests.algorithms.test_updates import make_agent, maze_task, maze_unrolls, update
from tests.gpu.test_captured_updates import Pair, assert_alike, graphs, make_trainer
from tests.helpers import assert_same_arrays, one_torch_thread, own_code  # noqa: F401

IDEA = """
import random
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

def normed(shape, drops=0.0, momentum=0.1):
    return nn.Sequential(
        nn.Conv2d(shape[0], 3, 8, stride=8, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True),
        nn.Flatten(), nn.Dropout(drops), nn.LazyLinear(8, bias=False),
        nn.BatchNorm1d(8, momentum=momentum, affine=False), nn.Tanh(),
    )

class Doing(nn.Module):
    def __init__(self, shape, what):
        super().__init__()
        self.what, self.layer = what, nn.Linear(shape[0] * 16, 16)
        self.a, self.b = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(16))
        self.register_buffer("passes", torch.tensor(0))
        if "norm" in what:
            self.norm = nn.BatchNorm1d(16)
    def forward(self, x):
        x = self.layer(F.adaptive_avg_pool2d(x, 4).flatten(1)) * (self.a + self.b)
        return eval(self.what) if self.training else x
"""


class PlugInSpec(NetworkSpec):
    implementation = f"{__name__}:plug_in"
    hidden: int = 8


def plug_in(spec, shape):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8, bias=False), nn.BatchNorm1d(8), nn.Tanh())


@pytest.fixture(autouse=True)
def idea():
    with own_code(idea=IDEA), plug_ins(f"[levelfleet.networks]\nplugged = {__name__}:PlugInSpec"):
        yield


def doing(what):
    return {"name": "idea:Doing", "what": what}


@pytest.mark.parametrize(
    ("network", "is_shared"),
    [
        ("idea:normed", True),
        ({"name": "idea:normed", "momentum": None}, True),
        ("plugged", True),
        (doing("2 * x"), True),
        (doing("x - x.mean(0)"), False),
        (doing("x * self.passes.add_(1).item()"), False),
        (doing("checkpoint(self.norm, x, use_reentrant=False)"), False),
    ],
)
def test_gradients_and_buffers_are_those_of_a_plain_loop(network, is_shared):
    agent, batch = make_agent(maze_task("ppo", network), threads=2), Batch(maze_unrolls())
    engine, plain, rng = agent.engine, deepcopy(agent.network).train(), np.random.default_rng(0)
    assert engine.habits.is_indivisible != is_shared
    engine.load(batch)
    for size in (23, 3, 14):
        observations = rng.choice(batch.observations.ravel(), size)
        observations[1] = observations[0]
        targets = torch.tensor(rng.normal(size=(size, 1)), dtype=torch.float32)

        def loss(indices, features, targets=targets):
            return (features.sin() - targets[indices]).square().sum(), {}

        stacks = torch.tensor(batch.stacks_of(observations))
        plain.zero_grad()
        loss(torch.arange(size), plain.train().encode(stacks))[0].backward()
        engine.backward([Term(observations, loss)], rng)
        ours, theirs = agent.network.encoder, plain.encoder
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            slack = 1e-3 * max(b.grad.abs().max().item(), 0.1)
            torch.testing.assert_close(a.grad, b.grad, rtol=0, atol=slack)
        acting = engine.evaluate(observations), plain.eval().encode(stacks)
        torch.testing.assert_close(*acting, rtol=0, atol=1e-4)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    engine.close()


@pytest.mark.parametrize(
    "network",
    [
        {"name": "idea:normed", "drops": 0.5},
        doing("F.dropout(x, 0.5) + torch.randn_like(x)"),
        doing("x * random.random() * torch.rand(())"),
    ],
)
def test_bits_depend_on_neither_threads_nor_global_generators(network):
    states = []
    for threads in (1, 3):
        torch.manual_seed(threads)
        agent = make_agent(maze_task("ppo", network), threads=threads)
        update(agent, 0), update(agent, 1)
        agent.engine.close()
        states.append(agent.state())
    assert_same_arrays(*states)


@pytest.mark.parametrize("path", ["plain", "recorder"])
def test_each_sample_of_each_step_drops_features_of_its_own(path):
    trainer = make_trainer("ppo", "cpu", path, {"name": "idea:normed", "drops": 0.5})
    agent, masks = trainer.agent, []
    layer, heads = agent.network.encoder[0].module, agent.network.heads
    del layer[5:], layer[1:3]
    agent.engine._micro_batch = 4

    def noting(features):
        masks.extend((features != 0).tolist() if torch.is_grad_enabled() else [])
        return heads(features[..., :8])

    agent.network.heads = noting
    trainer.run(range(2))
    assert len(set(map(tuple, masks))) == len(masks) == 2 * 24
    assert np.mean(masks) == pytest.approx(0.5, abs=0.03)
    assert ("draws random numbers" in "".join(trainer.warnings)) == (path == "recorder")


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_batch_norm_is_captured(name):
    paths = ("recorder", "plain")
    ours, plain = (make_trainer(name, "cpu", path, {"name": "idea:normed"}) for path in paths)
    assert_alike(ours, plain, (ours.run(range(2)), plain.run(range(2))))
    assert graphs(ours) and not ours.warnings


@pytest.mark.parametrize("path", ["", "recorder"])
def test_learners_move_their_buffers_by_the_mean_of_their_moves(path, monkeypatch):
    monkeypatch.setenv("LEVELFLEET_CAPTURE", path)
    shares, barrier = {}, threading.Barrier(2, timeout=60)
    options = {"network": {"name": "idea:normed"}, "learning_rate": 1e-12}
    group = [make_trainer("ppo", "cpu", group=Pair(r, shares, barrier), **options) for r in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda member: member.run(range(2)), group))
    assert_same_arrays(*(member.agent.state() for member in group))
    (alone := make_trainer("ppo", "cpu", **options)).run(range(2))
    ours, theirs = (each.agent.network.encoder[0].module[1] for each in (group[0], alone))
    assert ours.num_batches_tracked == theirs.num_batches_tracked == 4
    torch.testing.assert_close(ours.running_mean, theirs.running_mean)


@pytest.mark.parametrize(
    ("what", "error", "words"),
    [
        ("self.norm(x) if len(x) != 6 else 1 / 0", ZeroDivisionError, "division"),
        ("self.norm(x) if len(x) != 6 else x", TaskError, "set resources.micro_batch"),
    ],
)
def test_a_piece_that_fails_or_strays_leaves_no_other_waiting(what, error, words):
    agent = make_agent(maze_task("ppo", doing(what)), micro_batch=7)
    with pytest.raises(error, match=words):
        update(agent)
    agent.engine.close()

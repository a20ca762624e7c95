"""A loss that compares the samples of a minibatch with each other."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Term
from tests.algorithms.test_updates import make_agent, maze_task, maze_unrolls
from tests.helpers import one_torch_thread  # noqa: F401


@pytest.mark.parametrize("learners", [1, 3])
def test_a_whole_term_sees_all_its_samples_at_once_and_in_order(learners):
    agent, batch = make_agent(maze_task("ppo", "mlp"), threads=2), Batch(maze_unrolls())
    engine, network, calls = agent.engine, agent.network, []
    engine.load(batch)
    observations = np.random.default_rng(0).permutation(batch.observations.ravel())
    stacks = torch.tensor(batch.stacks_of(observations))

    def loss(indices, features):
        calls.append(indices.tolist())
        value = (features @ network.encode(stacks.flip(0)).T).logsumexp(dim=1).mean()
        return value, {"value": value}

    term, parameters = Term(observations, loss, is_whole=True), list(network.encoder.parameters())
    shares = []
    for rank in range(learners):
        engine.group = SimpleNamespace(rank=rank, size=learners)
        shares.append(list(engine.own_share([term], parameters, 0).values()))
    engine.close()
    assert calls == [list(range(len(observations)))] * learners
    plain, _ = loss(torch.arange(1), network.encode(stacks))
    expected = [*torch.autograd.grad(plain, parameters), plain]
    torch.testing.assert_close([sum(each) for each in zip(*shares, strict=True)], expected)

import numpy as np
import pytest
import torch

from levelfleet import load_spec, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine.optimizers import RAdam
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training

POLE = {"id": "gym/CartPole-v1", "max_episode_steps": 14}
PQN = {"name": "pqn", "envs": 4, "rollout": 32, "gamma": 0.9, "gae_lambda": 0.65, "reward_scale": 1}


def test_targets_equal_a_naive_q_lambda():
    training = Training(POLE, PQN)
    training.network.policy.weight.data *= 100
    batch = training.agent.load_batch(training.play(), 0)
    cuts = map(tuple, np.argwhere(batch["truncated"]))
    finals = dict(zip(cuts, batch.final_observations, strict=True))
    assert finals and (batch["first"][:, 1:] & ~batch["truncated"]).any()

    def best(observation):
        stacks = torch.tensor(batch.stacks_of(np.array([observation])))
        return training.network(stacks)[0].max().item()

    expected = np.zeros((4, 32))
    for env in range(4):
        later = best(batch.observations[env, 32])
        for t in reversed(range(32)):
            if (env, t) in finals:
                beyond = best(finals[env, t])
            elif batch["first"][env, t + 1]:
                beyond = 0
            else:
                beyond = 0.65 * later + 0.35 * best(batch.observations[env, t + 1])
            later = expected[env, t] = 1 + 0.9 * beyond
    targets = training.agent.columns(batch, 0.65)["targets"]
    np.testing.assert_allclose(targets, expected, rtol=1e-4, atol=1e-4)


def test_its_loss_is_half_the_squared_error_of_the_action_taken():
    training = Training(POLE, PQN | {"gamma": 0, "epochs": 1, "minibatches": 1})
    training.network.policy.weight.data[:] = 0
    training.network.policy.bias.data = torch.tensor([3.0, -2.0])
    right = Batch(unrolls := training.play())["actions"].mean()
    assert training.learn(unrolls)["q_loss"] == pytest.approx(0.5 * (4 * (1 - right) + 9 * right))


def test_radam_steps_as_torchs_does():
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimizers = RAdam([ours]), torch.optim.RAdam([theirs], 0.1)
    optimizers[0].param_groups[0]["lr"] = torch.tensor(0.1)
    for each in torch.randn(20, 5, generator=torch.Generator().manual_seed(0)):
        ours.grad = theirs.grad = each
        optimizers[0].step(), optimizers[1].step()
        torch.testing.assert_close(ours, theirs)


def test_it_switches_layer_norm_on_where_a_network_has_it():
    for env in ("atari/pong", "procgen/maze", "gym/CartPole-v1"):
        assert load_spec({"env": env, "algorithm": "pqn"}).network.layer_norm
        assert not load_spec({"env": env, "algorithm": "dqn"}).network.layer_norm
    assert load_spec({"env": "atari/pong", "algorithm": "pqn", "network": "hadamax"})


@pytest.mark.slow
def test_its_preset_learns_cartpole(tmp_path):
    spec = {"env": "gym/CartPole-v1", "algorithm": "pqn", "steps": "100k"}
    (score,) = run_serial(spec | {"evaluation": {"episodes": 20}}, tmp_path).scores
    assert score.mean > 200

"""Networks with an LSTM or a GRU."""

import gymnasium
import numpy as np
import pytest
import torch

from levelfleet import BadInput
from levelfleet.algorithms.batch import Batch
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.policies.networks.cores import Core
from levelfleet.policies.playing import play
from tests.helpers import (  # noqa: F401
    assert_same_arrays,
    make_network,
    make_task,
    one_torch_thread,
    roll_out,
)
from tests.toys import Training

PPO = {"envs": 16, "rollout": 10, "minibatches": 2, "epochs": 2, "learning_rate": 1e-2}


@pytest.mark.parametrize(("kind", "size"), [("lstm", 6), ("gru", 3)])
def test_stretches_of_a_rollout_give_the_outputs_of_the_whole(kind, size):
    torch.manual_seed(0)
    core, features, start = Core(kind, 3), torch.randn(4, 12, 3), torch.randn(4, size)
    first = torch.rand(4, 12) < 0.15
    first[0] = torch.arange(12) == 5
    whole, end = core(features, start, first)
    for length in (1, 5):
        memory, stretches = start, []
        for part, flags in zip(features.split(length, 1), first.split(length, 1), strict=True):
            outputs, memory = core(part, memory, flags)
            stretches.append(outputs)
        torch.testing.assert_close((torch.cat(stretches, 1), memory), (whole, end))
    torch.testing.assert_close(whole[:1, 5:], features[:1, 5:] + core.layer(features[:1, 5:])[0])


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_the_learner_recomputes_what_the_actors_saw_and_bootstraps_with_their_memory(critic):
    env = {"id": "gym/CartPole-v1", "max_episode_steps": 7}
    training = Training(
        env, PPO | {"reward": "raw", "diayn": True}, {"core": "lstm", "critic": critic}
    )
    training.play()
    agent, network, batch = training.agent, training.network, Batch(training.play())
    assert batch["memory"].any() and batch["truncated"][:, 3].all()
    agent.engine.load(batch)
    agent.parts = []
    values = agent.samples(batch, 0.9).evaluate(lambda _, features: network.heads(features)[1])
    np.testing.assert_allclose(values, batch["values"], atol=1e-5)

    # The episode that is cut after four more steps, with its last observation as a fifth.
    observations = np.c_[batch.observations[:, :4], batch.final_observations]
    features = network.encode(torch.tensor(batch.stacks_of(observations.ravel()))).view(16, 5, -1)
    context = agent.context(batch) | {"first": torch.zeros(16, 5, dtype=bool)}
    context["skills"] = context["skills"][:, :1]
    beyond = network.heads(network.unroll_core(features, context)[0])[1][:, -1]
    torch.testing.assert_close(agent.rewards_and_discounts(batch)[0][:, 3], 1 + 0.99 * beyond)


@pytest.mark.parametrize(("name", "core"), [("ppo", "lstm"), ("ppg", "gru"), ("impala", "gru")])
def test_a_core_remembers_a_cue(name, core):
    options = {"name": name, "envs": 16, "rollout": 10, "learning_rate": 1e-2}
    options |= {"batch_envs": 16} if name == "impala" else PPO
    training = Training("gym/Cue-v0", options, {"core": core, "hidden": 16}).run(200, until=1)
    policy, spec = training.policy(), training.task.spec.env
    episodes = play(policy, spec, [Start(n, 0) for n in range(40)], PlaySettings(greedy=True))
    assert all(played.raw_return for played, _ in episodes)

    envs = gymnasium.make_vec("Cue-v0", 8, vector_kwargs={"autoreset_mode": "SameStep"})
    frames, ended, total = envs.reset(seed=0)[0], None, 0
    for _ in range(12):
        frames, rewards, ended, *_ = envs.step(policy.act(frames, greedy=True, first=ended))
        total += rewards.sum()
    assert total == 24
    policy.act(frames)
    with pytest.raises(BadInput, match="remembers 8 slots"):
        policy.act(frames[:2])


def test_without_a_core_the_cue_is_lost():
    training = Training("gym/Cue-v0", PPO, {"hidden": 16}).run(60)
    assert np.mean(np.concatenate(training.returns[-10:])) < 0.6


def test_a_shard_takes_its_memory_with_it():
    task = make_task("procgen/maze", network={"name": "mlp", "hidden": 4, "core": "gru"})
    first, second = roll_out(task, 2, make_network(task))
    (moved,) = roll_out(task, 1, make_network(task), position=first.next_position)
    assert np.array_equal(second.arrays["memory"], first.arrays["last_memory"])
    assert_same_arrays(moved.arrays, second.arrays)

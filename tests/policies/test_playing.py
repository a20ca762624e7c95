"""Whole episodes and their replays, against stock simulators."""

import numpy as np
import pytest
import torch

from levelfleet import BadInput, load_replays
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.replays import Replays, dump_replay
from levelfleet.policies.playing import play
from tests.helpers import make_network, make_task, one_torch_thread, policy_of, stock_procgen  # noqa: F401

TASK = make_task({"id": "procgen/starpilot", "frame_stack": 2}, network="mlp")
STARTS = [Start(level, episode) for level in (7, 3, 900001) for episode in range(13)]
HEADER = {"frame_shape": (64, 64, 3), "frame_dtype": "uint8"}


def played(starts, policy=None, env=TASK.spec.env, **settings):
    return [episode for episode, _ in play(policy, env, starts, PlaySettings(**settings))]


def test_every_episode_is_played_once_and_does_not_depend_on_its_neighbours():
    policy = policy_of(TASK, make_network(TASK))
    together = played(STARTS, policy)
    assert [episode[:2] for episode in together] == STARTS
    assert len({episode.length for episode in together[:13]}) > 3
    # So the longest is not cut short, or crowded out.
    longest = max(together, key=lambda episode: episode.length)
    assert played([Start(*longest[:2])], policy) == [longest]
    assert played(STARTS[::-4], policy) == together[::-4]
    assert played(STARTS[:4], policy, seed=1) != together[:4]


def test_a_replay_is_what_stock_procgen_and_the_policy_give(tmp_path):
    network, settings = make_network(TASK), PlaySettings(greedy=True, epsilon=0.3, gamma=0.9)
    recorded = play(policy_of(TASK, network), TASK.spec.env, STARTS[::7], settings, record=True)
    (tmp_path / "part-000000.safetensors").write_bytes(dump_replay(HEADER, recorded))
    replays = load_replays(tmp_path)
    assert replays.levels == [3, 7, 900001]
    for episode, trajectory in zip(replays.episodes, replays, strict=True):
        env, rewards = stock_procgen("starpilot", trajectory.level), []
        policy = policy_of(TASK, network)
        for t, action in enumerate(trajectory.actions):
            frames = env.observe()[1]["rgb"]
            assert np.array_equal(frames[0], trajectory.frames[t])
            assert policy.act(frames, greedy=True) == trajectory.choices[t]
            env.act(np.array([action]))
            rewards.append(env.observe()[0][0])
            assert env.observe()[2][0] == (t == episode.length - 1)
        assert rewards == trajectory.rewards.tolist() and sum(rewards) == episode.raw_return
        assert episode.discounted_return == pytest.approx(np.polyval(rewards[::-1], 0.9))
    strayed = np.concatenate([t.actions != t.choices for t in replays])
    assert strayed.mean() == pytest.approx(0.3 * 14 / 15, abs=0.08)

    batches = list(torch.utils.data.DataLoader(replays.steps(), batch_size=64))
    assert batches[0]["frame"].shape == (64, 64, 64, 3)
    assert torch.cat([b["action"] for b in batches]).tolist() == [
        action for trajectory in replays for action in trajectory.actions
    ]


def test_actions_are_sampled_with_the_policys_probabilities():
    task = make_task({"id": "gym/MountainCar-v0"}, network="mlp")
    network, chances = make_network(task), [0.1, 0.3, 0.6]
    network.policy.weight.data.zero_()
    network.policy.bias.data = torch.tensor(chances).log()
    starts = [Start(UNSEEDED, episode) for episode in range(20)]
    episodes = play(policy_of(task, network), task.spec.env, starts, PlaySettings(), record=True)
    actions = np.concatenate([replay["actions"] for _, replay in episodes])
    assert np.bincount(actions) / len(actions) == pytest.approx(chances, abs=0.025)
    assert len({episode.env_seed for episode, _ in episodes}) == 20


@pytest.mark.slow
def test_atari_episodes_are_whole_unclipped_games_with_a_seed_each():
    env, starts = make_task("atari/space_invaders").spec.env, [Start(5, n) for n in range(5)]
    episodes = played(starts, env=env)
    assert episodes[0].env_seed == 5 and len({episode.env_seed for episode in episodes}) == 5
    # A life lasts under 200 steps, and each kill is worth 5 to 30.
    assert all(episode.length > 250 and episode.raw_return % 5 == 0 for episode in episodes)
    assert played(starts[3:], env=env) == episodes[3:]


def test_damaged_or_missing_replays_are_named(tmp_path):
    with pytest.raises(BadInput, match="holds no replays"):
        load_replays(tmp_path)
    data = dump_replay(HEADER, play(None, TASK.spec.env, STARTS[:1], PlaySettings(), record=True))
    assert len(Replays([data])) == 1 and len(data) < Replays([data])[0].frames.nbytes / 4
    (tmp_path / "part-000000.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(BadInput, match="checksum"):
        load_replays(tmp_path)

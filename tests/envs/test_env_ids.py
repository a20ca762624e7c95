"""Ids that name users' envs, envs of old `gym`, and other libraries' ids."""

from contextlib import closing

import numpy as np
import pytest

from levelfleet.client.serial import run_serial
from levelfleet.core.errors import SpecError
from levelfleet.envs.making import make_camera, make_env
from levelfleet.spec.envs import resolve_env
from levelfleet.spec.job import load_spec, stored_spec
from tests.helpers import own_code

NEW = """
import gymnasium
import numpy as np

class MyEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, Size=3):
        self.observation_space = gymnasium.spaces.Box(0, 1, (6 // Size,))
    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape), {}
    def step(self, action):
        return self.reset()[0], 1, False, False, {}

def make(Size):
    return MyEnv(Size)

def nothing():
    pass

gymnasium.register("My-v0", "idea:MyEnv", max_episode_steps=4)
"""
OLD = """
import gym
import numpy as np

class Walk(gym.Env):
    observation_space = gym.spaces.Dict(
        place=gym.spaces.Box(0, 1, (1,)), side=gym.spaces.Discrete(2)
    )
    action_space = gym.spaces.Discrete(2)
    def __init__(self, limit=9):
        self.limit = limit
    def seed(self, seed):
        self.side = seed % 2
    def reset(self):
        self.time = 0
        return self.look()
    def look(self):
        return {"place": np.random.rand(1), "side": self.side}
    def step(self, action):
        self.time += 1
        late = self.time == self.limit
        return self.look(), 1.0, late or bool(action), {"TimeLimit.truncated": late}
    def render(self, mode="human"):
        return np.ones((8, 8, 3)) if mode == "rgb_array" else None

gym.envs.registration.registry.pop("OldWalk-v0", None)
gym.register("OldWalk-v0", "relic:Walk", max_episode_steps=2)
"""


@pytest.mark.parametrize(
    ("written", "resolved"),
    [
        ("gym/idea:MyEnv", "gym/idea:MyEnv"),
        ("idea:make", "gym/idea:make"),
        ("idea:My-v0", "gym/idea:My-v0"),
        ("gym/my-v0", "gym/My-v0"),
        ("My-v0", "gym/My-v0"),
    ],
)
def test_users_envs_play_and_resolve_again_without_their_code(written, resolved):
    env = {"id": written, "options": {"Size": 2}}
    with own_code(idea=NEW):
        spec = load_spec({"env": env, "evaluation": {}})
        with closing(make_env(spec.env, 1, lambda slot: 0)) as made:
            *_, step = (made.step(np.array([0])) for _ in range(4))
    is_limited = resolved.endswith("-v0")
    assert (spec.env.id, made.frames.shape, step.truncated[0]) == (resolved, (1, 3), is_limited)
    assert stored_spec(spec.to_dict()) == spec and spec.env.is_endless != is_limited


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("gym/idea:Myenv", "did you mean 'idea:MyEnv'"),
        ("gym/idea.py:MyEnv", "name the module and not its file"),
        ("gym/idea:Mine-v0", "unknown Gymnasium env 'Mine-v0'"),
        ("gym/idea:make", "needs the option 'Size'"),
        ("gym/idea:nothing", "must make a gymnasium.Env"),
        ({"id": "idea:MyEnv", "options": {"Size": 0}}, "idea.py:8 in __init__: ZeroDivisionError"),
        ("CoinRun-Platforms", "'procgen/coinrun'.*scores do not compare"),
        ("gym/Random-Mazes", "'procgen/maze'"),
    ],
)
def test_a_wrong_id_says_what_to_do(env, message):
    with own_code(idea=NEW), pytest.raises(SpecError, match=message):
        resolve_env(env)


@pytest.mark.parametrize(
    "env", ["relic:OldWalk-v0", "gym/OldWalk-v0", {"id": "relic:Walk", "options": {"limit": 2}}]
)
def test_an_env_with_four_values_is_seeded_and_its_time_limit_arrives_as_one(env):
    with own_code(relic=OLD):
        spec = resolve_env(env)
        with closing(make_env(spec, 3, [4, 4, 5].__getitem__)) as made:
            first = made.frames
            ending, limit = made.step(np.array([0, 0, 1])), made.step(np.array([0, 0, 0]))
        with closing(make_camera(spec, 0)) as camera:
            assert camera.render().shape == (8, 8, 3)
    assert np.array_equal(first[0], first[1]) and first[:, -1].tolist() == [0, 0, 1]
    assert ending.ended.tolist() == [False, False, True] and not ending.truncated.any()
    assert limit.truncated.tolist() == [True, True, False]


def test_old_gyms_cartpole_plays_as_gymnasiums_does():
    with own_code():
        specs = resolve_env("gym:CartPole-v1"), resolve_env("CartPole-v1")
        old, new = (make_env(spec, 1, lambda slot: 3) for spec in specs)
    assert type(old._group.envs[0].unwrapped).__name__ == "FromOldGym"
    for _ in range(20):
        assert old.step(np.array([1])).ended == new.step(np.array([1])).ended
        assert np.allclose(old.frames, new.frames)


@pytest.mark.slow
def test_ppo_learns_old_gyms_cartpole_from_a_wrapped_reward(tmp_path):
    halved = {"gymnasium.wrappers:ClipReward": {"max_reward": 0.5}}
    spec = {"env": {"id": "gym:CartPole-v1", "wrappers": [halved]}, "steps": 40_000}
    assert run_serial(spec, tmp_path).mean_return > 80  # random play gets 22


@pytest.mark.parametrize(
    ("written", "implied"),
    [
        ("CartPole-v1", {"id": "gym/CartPole-v1", "probed": ""}),
        ("Blackjack-v1", {"id": "gym/Blackjack-v1"}),
        ("BreakoutNoFrameskip-v4", {"id": "atari/breakout", "frame_skip": 4, "life_signal": True}),
        ("Breakout-v4", {"frame_skip": 3, "sticky_actions": 0, "fire_on_life": False}),
        ("ale_py:MsPacman-v0", {"id": "atari/ms_pacman", "sticky_actions": 0.25}),
        ("PongDeterministic-v4", {"frame_skip": 4, "noop_max": 0, "life_signal": False}),
    ],
)
def test_bare_ids(written, implied):
    env = resolve_env(written)
    assert {name: getattr(env, name) for name in implied} == implied

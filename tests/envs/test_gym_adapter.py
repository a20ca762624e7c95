"""What Gymnasium envs return: accepted where it is clear, and else refused by name."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete

from levelfleet import SpecError, gymnasium_env, load_spec, run_serial
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.envs.making import make_env
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env
from tests.helpers import one_torch_thread, stock_procgen  # noqa: F401
from tests.toys import Training
from tests.written_envs import PAIR, SEEN, registered, scripted

NESTED = Dict(place=PAIR, key=Discrete(3))


def first_step(env, slots=2, level=0):
    return make_env(resolve_env(env), slots, lambda slot: level + slot).step(np.zeros(slots, int))


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": np.ones(1)},
        {"reward": [1]},
        {"info": None},
        {"terminated": np.zeros(1, bool), "truncated": None},
        {"observation": [0, 0]},
        {"observation": np.zeros((1, 2))},
    ],
)
def test_what_is_clear_is_accepted(changes):
    step = first_step(scripted(changes))
    assert step.rewards.tolist() == [1, 1] and step.ended.tolist() == [False, False]
    assert step.last_frames.tolist() == [[0, 0], [0, 0]]


def test_a_terminal_observation_need_not_fit():
    assert first_step(scripted({"observation": None, "terminated": True})).ended.all()


FAULTS = [
    ({"reward": np.nan}, {}, "the reward is nan"),
    ({"reward": 1e300}, {}, "the reward is 1e.300"),
    ({"reward": np.ones(2)}, {}, "the reward is .* not one number"),
    ({"reward": None}, {}, "the reward is None"),
    ({"terminated": np.ones(2, bool)}, {}, "terminated is .* not one number"),
    ({"truncated": ...}, {}, "step must return .* not 4 values"),
    ({"info": "done"}, {}, "info is 'done'"),
    ({"observation": np.zeros(3)}, {}, r"the observation has the shape \(3,\), but .* \(2,\)"),
    ({"observation": [0, np.inf]}, {}, "the observation holds NaN or infinity"),
    ({"observation": {"a": 1}}, {}, "the observation is .* not an array of numbers"),
    ({"observation": [0.2, 0.9]}, {"space": Box(0, 255, (2,), np.uint8)}, "the obs.* is uint8"),
    *(
        ({"observation": seen}, {"space": NESTED, "seen": {"place": SEEN, "key": 0}}, words)
        for seen, words in [
            ({"place": [np.nan, 0], "key": 0}, "the observation's place holds NaN"),
            ({"place": SEEN, "key": 3}, "the observation's key is 3, but its space has 0 to 2"),
            ({"place": SEEN}, "the observation's key is missing"),
        ]
    ),
]


@pytest.mark.parametrize(("changes", "options", "words"), FAULTS)
def test_a_fault_is_named_by_the_probe_or_at_the_step_that_has_it(changes, options, words):
    with pytest.raises(SpecError, match=rf"env.id: gym/Written\d+-v0: {words}"):
        resolve_env(scripted(changes, **options))
    env = make_env(resolve_env(name := scripted(changes, since=2, **options)), 2, lambda slot: 0)
    env.step(np.zeros(2, int))
    with pytest.raises(TaskError, match=f"{name}: {words}"):
        env.step(np.zeros(2, int))


def test_a_reset_in_the_old_style_or_one_that_raises_is_refused():
    class Old(gymnasium.Env):
        observation_space, action_space = PAIR, Discrete(2)

        def reset(self, *, seed=None, options=None):
            return SEEN

    class Seedless(Old):
        def reset(self):
            return SEEN, {}

    with pytest.raises(SpecError, match=r"reset must return \(observation, info\)"):
        resolve_env(registered(Old))
    with pytest.raises(SpecError, match=r"first reset raised TypeError.*seed"):
        resolve_env(registered(Seedless))


@pytest.mark.parametrize(("field", "value"), [("reward", np.nan), ("observation", SEEN + np.nan)])
def test_nan_in_training_fails_the_job_and_names_the_env_and_the_field(tmp_path, field, value):
    env = scripted({field: value}, since=5)
    spec = {"env": env, "algorithm": {"envs": 2, "rollout": 8, "minibatches": 1}, "steps": 16}
    status = run_serial(spec, tmp_path)
    assert status.state == "failed" and f"{env}: the {field}" in status.error


@pytest.mark.parametrize(("cap", "length"), [(None, 200), (50, 50), (1000, 1000)])
def test_max_episode_steps_replaces_the_registered_limit(cap, length):
    spec = resolve_env({"id": "gym/MountainCar-v0", "max_episode_steps": cap})
    env = make_env(spec, 1, lambda slot: 0)
    while not (step := env.step(np.ones(1, int))).ended[0]:
        pass
    assert (step.lengths[0], step.truncated[0]) == (length, True)


class Dice(gymnasium.Env):
    """It draws from every source but the one that its seed reaches."""

    observation_space, action_space = PAIR, Discrete(2)

    def __init__(self, draws_when_made=False):
        self.bias = draws_when_made * (np.random.rand() + random.random())

    def reset(self, *, seed=None, options=None):
        self.left = np.random.randint(2, 6) + random.randrange(3)
        return SEEN, {}

    def step(self, action):
        self.left -= 1
        return SEEN, self.bias + np.random.randn() + random.gauss(0, 1), not self.left, False, {}


def test_envs_that_draw_from_global_generators_repeat_and_leave_those_alone():
    def returns(levels, **options):
        spec = resolve_env({"id": name, "options": options})
        played = play(None, spec, [Start(level, 0) for level in levels], PlaySettings())
        return [episode.raw_return for episode, _ in played]

    name, before = registered(Dice), (np.random.get_state()[1].tolist(), random.getstate())
    together = returns(range(40))
    assert before == (np.random.get_state()[1].tolist(), random.getstate())
    assert len(set(together)) == 40 and returns([37, 5]) == [together[37], together[5]]
    biased = returns(range(8), draws_when_made=True)
    np.random.rand(), random.random()
    assert biased == returns(range(8), draws_when_made=True) != together[:8]


class StockMazes(gymnasium.Env):
    """It says nothing at a reset, and the last step of an episode shows the next level."""

    observation_space, action_space = Box(0, 255, (64, 64, 3), np.uint8), Discrete(15)

    def reset(self, *, seed=None, options=None):
        self.game = stock_procgen("maze", 500 + seed % 10)
        return self.game.observe()[1]["rgb"][0], {}

    def step(self, action):
        self.game.act(np.array([action]))
        info = self.game.get_info()[0] | {"level_seed": 1}
        return self.game.observe()[1]["rgb"][0], 0.0, True, False, info


def test_a_step_carries_the_level_that_the_env_reports():
    ours = gymnasium_env("procgen/maze", levels="0-9")
    wanted = [ours.reset(seed=seed)[1]["level"] for seed in (1000, 1001)]
    step = first_step(registered(lambda: gymnasium_env("procgen/maze", levels="0-9")), level=1000)
    assert (step.levels.tolist(), step.reported_levels.tolist()) == ([1000, 1001], wanted)
    assert first_step(registered(StockMazes), level=1003).reported_levels.tolist() == [503, 504]
    for info in ({}, {"level": 0.5}, {"level": "easy"}):
        assert first_step(scripted({"info": info}), level=7).reported_levels.tolist() == [-1, -1]


def test_a_policy_takes_structured_observations_flat_too():
    policy = Training("gym/Blackjack-v1", {"envs": 2, "rollout": 2, "minibatches": 1}).policy()
    flat, stock = gymnasium_env("gym/Blackjack-v1"), gymnasium.make("Blackjack-v1")
    theirs = policy.logits([stock.reset(seed=3)[0]])
    assert np.array_equal(policy.logits(flat.reset(options={"level": 3})[0][None]), theirs)


def test_an_id_that_is_registered_again_is_probed_again():
    name = scripted({})
    assert resolve_env(name).spaces.frame_shape == (2,)
    with pytest.warns(UserWarning, match="Overriding"):
        gymnasium.register(name.removeprefix("gym/"), CartPoleEnv)
    assert resolve_env(name).spaces.frame_shape == (4,)


@pytest.mark.parametrize(("word", "is_slippery"), [("no", False), ("Off", False), ("yes", True)])
def test_a_flag_among_the_options_is_a_flag_however_it_is_spelt(tmp_path, word, is_slippery):
    text = f"env: {{id: gym/FrozenLake-v1, options: {{is_slippery: {word}}}}}"
    (path := tmp_path / "job.yaml").write_text(text)
    assert load_spec(path).env.options == {"is_slippery": is_slippery}

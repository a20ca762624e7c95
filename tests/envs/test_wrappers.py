"""`env.wrappers` change what the agent sees and learns from, and never the score or the level."""

from contextlib import closing
from itertools import count
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from benchmarks.common import plug_ins
from levelfleet import gymnasium_env, run_serial
from levelfleet.code.names import CodeError
from levelfleet.code.running import place_of
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import SpecError
from levelfleet.envs.making import make_camera, make_env
from levelfleet.envs.processes import pool
from levelfleet.envs.procgen import env as procgen
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env, stored_env
from levelfleet.spec.job import load_spec, stored_spec
from tests.envs.test_extending_envs import JOB
from tests.helpers import joined, make_task, own_code, roll_out
from tests.plugin import toy_family

IDEA = """
import os
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import VectorActionWrapper, VectorWrapper
from gymnasium.wrappers import vector

class Shaping(gym.RewardWrapper):
    def __init__(self, env, Bonus=1.0):
        super().__init__(env)
        self.bonus = Bonus
    def reward(self, reward):
        return reward + self.bonus

class Skip(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.env.reset(seed=123)
        observation, *_, info = self.env.step(0)
        return observation, info
    def step(self, action):
        steps = [self.env.step(action) for _ in range(3)]  # even past the end
        return steps[-1][0], -5.0, *steps[-1][2:]

class Sticky(gym.ActionWrapper):
    def action(self, action):
        return int(self.np_random.integers(2)) if np.random.rand() < 0.5 else action

class Right(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = Discrete(2)
    def action(self, action):
        return (7, 8)[action]

def halved(env, declares=True):
    space = Box(0, 255, (32, 32, 3), np.uint8) if declares else None
    return gym.wrappers.TransformObservation(env, lambda frame: frame[::2, ::2], space)

class NoReset(gym.Wrapper):
    def reset(self, **options):
        if not hasattr(self, "first"):
            self.first = self.env.reset(**options)
        return self.first

class Fails(gym.Wrapper):
    def step(self, action):
        if action:
            raise KeyError(os.getpid())
        return self.env.step(action)

def forgets(env):
    Shaping(env)

class Nothing(VectorWrapper):
    def step(self, actions):
        return self.env.step(actions)

class Flip(VectorActionWrapper):
    def actions(self, actions):
        return 1 - actions

def doubled(env):
    return vector.TransformObservation(env, lambda batch: 2 * batch)

class Negated(VectorWrapper):
    def step(self, actions):
        observations, *rest = self.env.step(actions)
        observations *= -1
        return observations, *rest

class Twice(VectorWrapper):
    def step(self, actions):
        self.env.step(actions)
        return self.env.step(actions)

class Cuts(VectorWrapper):
    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return observations, rewards, terminated, ~truncated, info
"""
POLE, VECTOR = "gym/CartPole-v1", "gymnasium.wrappers.vector:"
COINRUN = {"id": "procgen/coinrun", "max_episode_steps": 90}
LIMIT = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 3}}


@pytest.fixture
def idea():
    with own_code(idea=IDEA):
        yield


def opened(written, *wrappers, slots=2, cores=1):
    written = {"id": written} if isinstance(written, str) else written
    spec, levels = resolve_env(written | {"wrappers": list(wrappers)}), count()
    return closing(make_env(spec, slots, lambda slot: next(levels), cores=cores))


def assert_same_game(ours, theirs):
    for name in ("levels", "game_rewards", "ended", "truncated", "completed", "returns", "lengths"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name


@pytest.mark.parametrize("wrapper", ["idea:Shaping", VECTOR + "NormalizeReward", "idea:Nothing"])
@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (COINRUN, 100),
        (POLE, 40),
        pytest.param({"id": "atari/breakout"}, 200, marks=pytest.mark.slow),
        pytest.param("gym/MiniGrid-Empty-5x5-v0", 200, marks=pytest.mark.slow),
    ],
)
def test_the_game_is_the_same_under_wrappers(idea, env, steps, wrapper):
    rng, endings, differs = np.random.default_rng(0), 0, False
    with opened(env) as bare, opened(env, wrapper) as wrapped:
        assert wrapped.spaces == bare.spaces
        for _ in range(steps):
            actions = rng.integers(*(7, 9) if env is COINRUN else (bare.spaces.actions,), size=2)
            theirs, ours = bare.step(actions), wrapped.step(actions)
            assert_same_game(ours, theirs)
            assert np.array_equal(ours.life_lost, theirs.life_lost)
            assert np.array_equal(wrapped.frames, bare.frames)
            cut = theirs.truncated
            assert np.array_equal(ours.last_frames[cut], theirs.last_frames[cut])
            endings += ours.ended.sum()
            differs |= not np.array_equal(ours.rewards, theirs.rewards)
    assert endings and differs == (wrapper != "idea:Nothing")


def test_the_learner_gets_the_wrapped_reward_and_the_true_return(idea):
    env = {"id": POLE, "wrappers": [{"idea:Shaping": {"Bonus": 2}}]}
    (unroll,) = roll_out(make_task(env, rollout=64))
    assert (joined([unroll])["rewards"] == 3).all() and not unroll.state
    returns, lengths = (unroll.arrays[f"episode_{name}"] for name in ("returns", "lengths"))
    assert len(returns) and np.array_equal(returns, lengths)


def test_steps_within_a_step_or_a_reset_count_in_the_score_of_the_scheduled_level(idea):
    stock, steps = gymnasium.make("CartPole-v1"), 1
    stock.reset(seed=0)
    stock.step(0)
    while steps := steps + 1:
        if stock.step(1)[2]:
            break
    with opened(POLE, "idea:Skip", slots=1) as env:
        while not (step := env.step(np.array([1]))).ended[0]:
            assert step.rewards[0] == -5
    assert (step.returns[0], step.lengths[0]) == (steps, -(-(steps - 1) // 3))


def test_changed_spaces_keep_completion_and_an_early_end_starts_the_next_level(idea):
    with opened(COINRUN, "idea:halved", "idea:Right") as env, opened(COINRUN) as bare:
        assert (env.spaces.frame_shape, env.spaces.actions) == ((32, 32, 3), 2)
        completed = 0
        for time in range(120):
            step = env.step(actions := np.full(2, time % 2))
            assert_same_game(step, bare.step(actions + 7))
            completed += step.completed.sum()
        assert completed
    with opened(COINRUN, LIMIT, slots=1) as env:
        *_, step = (env.step(np.array([7])) for _ in range(3))
        assert step.truncated[0] and not step.completed[0] and env.levels[0] == 1
        assert np.array_equal(env.frames[0], procgen.initial_state(resolve_env(COINRUN), 1)[1])


@pytest.mark.parametrize("wrappers", [["idea:Sticky", "idea:Skip"], ["idea:doubled", "idea:Flip"]])
def test_a_camera_repeats_an_episode_and_shows_the_game(idea, wrappers):
    spec = resolve_env({"id": POLE, "wrappers": wrappers})
    episodes = play(None, spec, [Start(n, 0) for n in range(3)], PlaySettings(gamma=1), record=True)
    for played, recorded in episodes:
        with closing(make_camera(spec, played.env_seed)) as camera:
            assert camera.render().shape == (400, 600, 3)
            steps = [camera.step(np.array([action])) for action in recorded["actions"]]
        assert steps[-1].ended[0] and steps[-1].returns[0] == played.raw_return
        assert recorded["rewards"].sum() == played.raw_return == played.discounted_return


def test_a_camera_shows_procgen_itself(idea):
    spec = resolve_env(COINRUN | {"wrappers": ["idea:halved", "idea:Right"]})
    with (
        closing(make_camera(spec, 3)) as ours,
        closing(make_camera(resolve_env(COINRUN), 3)) as bare,
    ):
        ours.step(np.array([1]))
        bare.step(np.array([8]))
        assert np.array_equal(ours.render(), bare.render())


def test_in_training_wrappers_draw_anew_on_a_level_that_repeats(idea):
    env = {"id": POLE, "levels": [5], "wrappers": ["idea:Sticky"]}
    with closing(make_env(resolve_env(env), 1, lambda slot: 5)) as env:
        env.begin_rollout(np.random.default_rng(0), 0)
        first, lengths = env.frames, set()
        for _ in range(150):
            if (step := env.step(np.array([0]))).ended[0]:
                lengths.add(step.lengths[0])
                assert np.array_equal(env.frames, first)
    assert len(lengths) > 2


def test_final_observations_go_through_vector_wrappers(idea):
    short, actions = {"id": POLE, "max_episode_steps": 2}, np.array([0, 1])
    with (
        opened(short) as bare,
        opened(short, "idea:Shaping", "idea:doubled", "idea:Nothing") as doubled,
        opened(short, "idea:Negated") as negated,
    ):
        for _ in range(2):
            before = bare.frames
            steps = [env.step(actions) for env in (bare, doubled, negated)]
        assert steps[1].truncated.all() and (steps[1].rewards == 2).all()
        assert np.array_equal(doubled.frames, 2 * bare.frames)
        assert np.array_equal(steps[1].last_frames, 2 * steps[0].last_frames)
        assert np.array_equal(steps[2].last_frames, -before)


def test_gymnasiums_vector_wrappers_may_change_the_spaces(idea):
    reshape = {VECTOR + "ReshapeObservation": {"shape": [1, 64, 64]}}
    with opened(COINRUN, VECTOR + "GrayscaleObservation", reshape) as env:
        env.step(np.array([0, 0]))
        assert env.frames.shape == (2, 1, 64, 64) and env.spaces.has_images
    with opened("Pendulum-v1", VECTOR + "NormalizeObservation", VECTOR + "ClipAction") as env:
        assert np.isfinite(env.step(np.full((2, 1), 9.0)).rewards).all()
        assert "network.normalize" in env.spec.warnings()[0]


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        (POLE, ["Shapes"], "env.wrappers.0: write each wrapper as"),
        (POLE, ["idea:Shapin"], "did you mean 'idea:Shaping'"),
        (POLE, [{"idea:Shaping": {"bonus": 1}}], "no option 'bonus'; did you mean 'Bonus'"),
        (POLE, ["idea:forgets"], "idea:forgets must return a gymnasium Env, not None"),
        (POLE, ["idea:Nothing", "idea:Shaping"], "list it before the vector wrappers"),
        (POLE, [{"idea:halved": {"declares": False}}], r"idea.py:\d+ in <lambda>: IndexError"),
        (POLE, ["gymnasium.wrappers:ClipAction"], "ClipAction failed a check: .*Box"),
        (POLE, ["idea:Twice"], "one step of its env"),
        (POLE, ["idea:Cuts"], "ends of episodes"),
        (POLE, ["idea:NoReset", LIMIT], "must reset the env under it"),
        (COINRUN, [{"idea:halved": {"declares": False}}], "must set its observation_space"),
    ],
)
def test_a_misuse_is_named(idea, env, wrappers, message):
    with pytest.raises((SpecError, CodeError), match=message), opened(env, *wrappers) as made:
        for _ in range(3):
            made.step(np.array([0, 0]))


def test_processes_run_the_snapshot_and_keep_the_traceback(idea, monkeypatch):
    monkeypatch.setattr(pool, "LEAST_SHARE", 1e-9)
    wrappers = ["idea:Fails", "idea:Skip"]
    with opened(POLE, *wrappers, cores=2) as spread, opened(POLE, *wrappers) as inline:
        for _ in range(8):
            assert_same_game(spread.step(np.array([0, 0])), inline.step(np.array([0, 0])))
            assert np.array_equal(spread.frames, inline.frames)
        with pytest.raises(pool.EnvProcessError) as caught:
            spread.step(np.array([1, 1]))
    assert place_of(caught.value).endswith("in step") and "idea.py" in place_of(caught.value)


def test_a_resolved_spec_needs_no_code_and_checking_opens_no_simulator(monkeypatch):
    monkeypatch.delattr(procgen, "Games")
    shaping = [{"name": "idea:Shaping", "Bonus": 3}]
    written = {
        "env": {"id": "procgen/maze", "wrappers": shaping},
        "phases": [{"at": 10**5, "env": {"wrappers": []}}, {"at": 10**6, "env": {"levels": "0-9"}}],
        "evaluation": {
            "suites": {"same": {}, "bare": {"wrappers": []}, "other": {"wrappers": "idea:Nothing"}}
        },
    }
    with own_code(idea=IDEA):
        spec = load_spec(written)
        assert load_spec({"kind": "experts", "env": written["env"]}).algorithm.name == "ppo"
        with pytest.raises(SpecError, match="cannot rewind"):
            load_spec({"kind": "experts", "env": written["env"], "algorithm": "search"})
        with pytest.raises(SpecError, match="one network cannot play"):
            load_spec(written | {"phases": [{"at": 9, "env": {"wrappers": ["idea:Right"]}}]})
    assert stored_spec(spec.to_dict()) == spec
    assert stored_env(spec.env.fields_but_levels()).spaces == spec.env.spaces
    suites = spec.evaluation.suites
    assert suites["same"].env.wrappers == ({"idea:Shaping": {"Bonus": 3}},)
    assert not (suites["bare"].env.wrappers or spec.phases[1].env.wrappers)
    assert spec.env.stock_simulator is None and suites["bare"].env.stock_simulator
    with pytest.raises(SpecError, match="not run here"):
        stored_spec(written)
    assert resolve_env({"id": POLE, "wrappers": []}).model_dump() == resolve_env(POLE).model_dump()


def test_gymnasium_env_takes_wrappers():
    wrappers = [{gymnasium.wrappers.ClipReward: {"max_reward": 0.5}}, LIMIT]
    with closing(gymnasium_env(POLE, wrappers=wrappers)) as env:
        env.reset(options={"level": 7})
        *_, (_, reward, _, truncated, info) = (env.step(0) for _ in range(3))
    assert (reward, truncated, info["game_reward"], info["level"]) == (0.5, True, 1, 7)


@pytest.mark.slow
def test_a_plug_in_family_keeps_its_normalised_scores(tmp_path):
    wrappers = [
        {"gymnasium.wrappers:ClipReward": {"max_reward": 1}},
        VECTOR + "RecordEpisodeStatistics",
    ]
    spec = JOB | {"env": JOB["env"] | {"wrappers": wrappers}}
    with plug_ins(toy_family.ENTRY_POINTS):
        job = run_serial(spec, tmp_path)
    assert [(s.mean, s.normalised, s.completed) for s in job.scores] == [(10, 1, 1)] * 2
    assert any(Path(job.folder, "videos").iterdir())

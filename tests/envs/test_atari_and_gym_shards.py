import gymnasium
import numpy as np
import pytest
from ale_py import ALEInterface, roms
from ale_py.vector_env import AtariVectorEnv

from levelfleet.core.errors import SpecError
from levelfleet.core.levels import UNSEEDED
from levelfleet.envs.atari.games import ATARI_GAMES
from levelfleet.envs.atari.variant import _Console
from levelfleet.envs.making import make_env
from levelfleet.spec.envs import resolve_env
from tests.helpers import joined, make_task, one_torch_thread, roll_out  # noqa: F401

PROTOCOLS = {
    "noop30": {},
    "machado": {
        "repeat_action_probability": 0.25,
        "noop_max": 0,
        "full_action_space": True,
        "use_fire_reset": False,
    },
}


def stock_atari(slots, **options):
    return AtariVectorEnv(
        "breakout",
        slots,
        num_threads=1,
        stack_num=4,
        autoreset_mode="SameStep",
        reward_clipping=False,
        **options,
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_atari_levels_equal_the_stock_vector_env(protocol):
    task = make_task({"id": "atari/breakout", "protocol": protocol, "levels": [3, 11]}, rollout=160)
    unrolls = roll_out(task, 2)
    ours, stock, episodes = joined(unrolls), stock_atari(1, **PROTOCOLS[protocol]), []
    for slot in range(2):
        for t, action in enumerate(ours["actions"][slot]):
            if ours["first"][slot, t]:
                level, total, length = int(ours["levels"][slot, t]), 0, 0
                (stacks, info), lost = stock.reset(seed=level), False
            assert np.array_equal(ours["seen"][slot, t, ..., 0], stacks[0]), (slot, t)
            lives = info["lives"][0]
            stacks, (reward,), (ended,), _, info = stock.step(np.array([1 if lost else action]))
            total, length = total + reward, length + 1
            lost = protocol == "noop30" and not ended and info["lives"][0] < lives
            assert ours["rewards"][slot, t] == reward
            assert ours["first"][slot, t + 1] == ended
            assert ours["life_lost"][slot, t] == lost
            if ended:
                episodes.append((level, total, length, False))
    assert len(episodes) >= 2 and not ours["truncated"].any()
    assert ours["life_lost"].any() == (protocol == "noop30")
    assert sorted(episode for u in unrolls for episode in u.episodes()) == sorted(episodes)


@pytest.mark.parametrize("cap", [None, 160])
@pytest.mark.slow
def test_unseeded_atari_goes_on_as_the_stock_vector_env_does(cap):
    spec = resolve_env({"id": "atari/breakout", "max_episode_steps": cap, "fire_on_life": False})
    env, stock = make_env(spec, 3, lambda slot: UNSEEDED, seed=5), stock_atari(3)
    stacks, _ = stock.reset(seed=np.random.default_rng(5).integers(2**31 - 1, size=3))
    rng, lengths, endings, cuts = np.random.default_rng(0), np.zeros(3), 0, 0
    for _ in range(400):
        assert np.array_equal(env.frames[..., 0], stacks[:, -1])
        actions = rng.integers(4, size=3)
        step = env.step(actions)
        stacks, rewards, ended, _, _ = stock.step(actions)
        lengths += 1
        cut = (lengths == cap) & ~ended
        assert np.array_equal(step.rewards, rewards)
        assert np.array_equal(step.truncated, cut) and np.array_equal(step.ended, ended | cut)
        if cut.any():
            assert np.array_equal(step.last_frames[cut, ..., 0], stacks[cut, -1])
            stacks[cut] = stock.reset(options={"reset_mask": cut})[0][cut]
        lengths[ended | cut] = 0
        endings, cuts = endings + ended.sum(), cuts + cut.sum()
    assert endings and bool(cuts) == bool(cap)


@pytest.mark.parametrize(("module", "variant"), [("env", {}), ("variant", {"mode": 0})])
def test_ataris_frame_limit_is_a_truncation(monkeypatch, module, variant):
    monkeypatch.setattr(f"levelfleet.envs.atari.{module}.MAX_FRAMES", 80)
    spec = resolve_env({"id": "atari/pong", "noop_max": 0} | variant)
    env = make_env(spec, 1, lambda slot: UNSEEDED)
    steps = [env.step(np.array([0])) for _ in range(25)]
    (last,) = [step for step in steps if step.ended[0]]
    assert last.truncated[0] and last.lengths[0] in (19, 20, 21)


def test_the_list_of_games_is_ale_pys():
    unregistered = {"combat", "joust", "maze_craze", "warlords"}
    assert set(ATARI_GAMES) == set(roms.get_all_rom_ids()) - unregistered


@pytest.mark.parametrize(
    "games", [["breakout", "pong", "skiing"], pytest.param(ATARI_GAMES, marks=pytest.mark.slow)]
)
def test_the_spaces_that_need_no_rom_are_ale_pys(games):
    for game in games:
        ale = ALEInterface()
        ale.loadROM(str(roms.get_rom_path(game)))
        for full, actions in ((False, ale.getMinimalActionSet()), (True, ale.getLegalActionSet())):
            spec = resolve_env({"id": f"atari/{game}", "full_action_space": full})
            assert spec.spaces.actions == len(actions), game
    frames = make_env(spec, 1, lambda slot: 0).frames
    assert (frames.shape[1:], frames.dtype) == (spec.spaces.frame_shape, spec.spaces.frame_dtype)


def test_each_atari_frame_is_sent_once():
    frames = roll_out(make_task("atari/pong", rollout=64))[0].arrays["frames"]
    assert frames.shape[1:] == (84, 84, 1)
    assert len(frames) == 1 + 2 * (4 + 64)  # a blank, and each slot's first stack and steps


@pytest.mark.parametrize(
    ("game", "options"),
    [("breakout", {}), ("space_invaders", {"frame_skip": 1}), ("pong", {"protocol": "machado"})],
)
def test_the_default_variant_is_preprocessed_like_the_vector_env(game, options):
    written = {"id": f"atari/{game}", "noop_max": 0} | options
    plain = make_env(resolve_env(written), 1, lambda slot: 4)
    variant = make_env(resolve_env(written | {"difficulty": 0}), 1, lambda slot: 4)
    assert variant.spaces == plain.spaces and type(variant) is not type(plain)
    for t, actions in enumerate(np.random.default_rng(0).integers(4, size=(260, 1))):
        assert np.abs(variant.frames.astype(int) - plain.frames).max() <= 1, t  # rounding
        ours, theirs = variant.step(actions), plain.step(actions)
        for name in ("rewards", "ended", "truncated", "life_lost"):
            assert getattr(ours, name) == getattr(theirs, name), (name, t)


def test_a_variants_frame_is_the_exact_mean_of_its_screens_pixels():
    screen = np.random.default_rng(0).integers(256, size=(210, 160), dtype=np.uint8)
    sums = screen.repeat(2, 0).repeat(21, 1).reshape(84, 5, 84, 40).sum((1, 3))
    console = _Console(resolve_env({"id": "atari/pong", "difficulty": 1}), 0)
    assert (console._shrink(screen)[..., 0] == np.rint(sums / 200)).all()


@pytest.mark.parametrize(("mode", "difficulty"), [(12, 0), (0, 1)])
def test_mode_and_difficulty_reach_the_console(mode, difficulty):
    written = {"id": "atari/breakout", "noop_max": 0, "fire_on_reset": False}
    env = make_env(resolve_env(written | {"mode": mode, "difficulty": difficulty}), 1, lambda _: 2)
    default = make_env(resolve_env(written), 1, lambda _: 2)
    ale = ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.setInt("random_seed", 2)
    ale.loadROM(str(roms.get_rom_path("breakout")))
    ale.setMode(mode)
    ale.setDifficulty(difficulty)
    ale.reset_game()
    differs = False
    for actions in np.random.default_rng(1).integers(4, size=(1000, 1)):
        step = env.step(actions)
        default.step(actions)
        differs |= np.abs(env.frames.astype(int) - default.frames).max() > 1
        action = ale.getMinimalActionSet()[actions[0]]
        assert step.rewards[0] == sum(ale.act(action) for _ in range(4))
        assert step.ended[0] == ale.game_over()
        if step.ended[0]:
            break
    assert differs and step.ended[0]


@pytest.mark.parametrize(
    ("name", "cap", "kinds"),
    [("MountainCar-v0", None, {True}), ("CartPole-v1", 18, {True, False})],
)
def test_gymnasium_time_limits_keep_the_last_observation(name, cap, kinds):
    env = {"id": f"gym/{name}", "levels": "0-9", "max_episode_steps": cap}
    (unroll,) = roll_out(make_task(env, rollout=210))
    ours, stock = joined([unroll]), gymnasium.make(name, max_episode_steps=cap)
    finals = list(unroll.arrays["frames"][unroll.arrays["final_stacks"]])
    for slot, t in np.ndindex(2, 210):
        if ours["first"][slot, t]:
            seen, _ = stock.reset(seed=int(ours["levels"][slot, t]))
        assert np.array_equal(ours["seen"][slot, t, 0], seen)
        seen, reward, terminated, truncated, _ = stock.step(int(ours["actions"][slot, t]))
        assert ours["rewards"][slot, t] == reward
        assert ours["first"][slot, t + 1] == (terminated or truncated)
        assert ours["truncated"][slot, t] == (truncated and not terminated)
        if truncated and not terminated:
            assert np.array_equal(finals.pop(0)[0], seen)
    assert not finals
    assert set(ours["truncated"][ours["first"][:, 1:]]) == kinds


@pytest.mark.parametrize("name", ["BipedalWalker-v3"])
def test_a_gymnasium_env_that_cannot_be_played_is_refused(name):
    with pytest.raises(SpecError, match=name):
        resolve_env(f"gym/{name}")

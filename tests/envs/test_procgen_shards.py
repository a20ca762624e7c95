import gc
import weakref

import numpy as np
import pytest

from levelfleet.core.levels import MAX_LEVEL
from levelfleet.envs.making import make_env
from levelfleet.envs.procgen.env import initial_state, stock_env
from levelfleet.envs.procgen.games import PROCGEN_GAMES, PROCGEN_MODES, procgen_time_limit
from levelfleet.spec.envs import resolve_env
from levelfleet.training.trials import play_greedily
from tests.helpers import (
    assert_same_arrays,
    joined,
    make_network,
    make_task,
    one_torch_thread,  # noqa: F401
    policy_of,
    roll_out,
    stock_procgen,
)

LEVELS = [0, 7, 123_456, MAX_LEVEL]


def check_against_stock(game, mode="easy", cap=None, rollout=16, stack=1, **options):
    """Replays the recorded actions in stock Procgen, and returns the episodes that ended."""
    env = {"id": f"procgen/{game}", "mode": mode, "max_episode_steps": cap, "frame_stack": stack}
    levels = {} if mode == "exploration" else {"levels": LEVELS}
    task = make_task(env | levels | options, rollout=rollout)
    unrolls = roll_out(task, 2)
    ours, episodes = joined(unrolls), []
    assert ours["first"][:, 0].all()
    for slot in range(2):
        for t, action in enumerate(ours["actions"][slot]):
            if ours["first"][slot, t]:
                level = int(ours["levels"][slot, t])
                assert level in task.spec.env.levels
                stock, total, length = stock_procgen(game, level, mode, **options), 0, 0
                history = [np.zeros((64, 64, 3), np.uint8)] * stack
            history.append(stock.observe()[1]["rgb"][0])
            assert np.array_equal(ours["seen"][slot, t], history[-stack:]), (slot, t)
            assert ours["levels"][slot, t] == stock.get_info()[0]["level_seed"]
            stock.act(np.array([action]))
            (reward,), _, (ended,) = stock.observe()
            total, length = total + float(reward), length + 1
            assert ours["rewards"][slot, t] == reward
            assert ours["first"][slot, t + 1] == (ended or length == cap)
            assert ours["truncated"][slot, t] == (length == cap and not ended)
            if ended or length == cap:
                completed = bool(ended and stock.get_info()[0]["prev_level_complete"])
                episodes.append((level, total, length, completed))
    assert sorted(episode for u in unrolls for episode in u.episodes()) == sorted(episodes)
    return episodes


@pytest.mark.parametrize(
    ("game", "mode"), [(game, mode) for mode, games in PROCGEN_MODES.items() for game in games]
)
def test_every_game_and_mode_equals_stock_procgen(game, mode):
    assert len(check_against_stock(game, mode, cap=13)) >= 4


@pytest.mark.parametrize("game", ["maze", "starpilot"])
def test_a_final_reward_is_credited_to_the_level_that_ended(game):
    episodes = check_against_stock(game, rollout=240, stack=3, cap=200)
    natural = [episode for episode in episodes if episode[2] < 200]
    assert len({level for level, *_ in episodes}) > 1
    assert any(total > 0 for _, total, _, _ in natural)
    assert game != "maze" or all(episode[1::2] == (10, True) for episode in natural)


@pytest.mark.parametrize(
    "option",
    [
        {"center_agent": False},
        {"use_backgrounds": False},
        {"use_monochrome_assets": True},
        {"restrict_themes": True},
        {"paint_vel_info": True},
    ],
    ids=str,
)
def test_visual_options_reach_procgen(option):
    check_against_stock("coinrun", cap=9, rollout=8, **option)


@pytest.mark.parametrize("game", ["coinrun", "maze", "starpilot"])
def test_generated_assets_equal_stock_procgen(game):
    check_against_stock(game, cap=6, rollout=4, use_generated_assets=True)


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_a_saved_shard_goes_on_identically_elsewhere(game):
    task = make_task(
        {"id": f"procgen/{game}", "frame_stack": 2, "max_episode_steps": 50}, rollout=30
    )
    first, *rest = roll_out(task, 3)
    for here, there in zip(rest, roll_out(task, 2, position=first.next_position), strict=True):
        assert here.sequence == there.sequence
        assert_same_arrays(here.arrays, there.arrays)


def test_shards_have_their_own_random_streams():
    task = make_task("procgen/maze", shards=2)
    one, other = (roll_out(task, shard=shard)[0].arrays for shard in range(2))
    assert not np.array_equal(one["levels"], other["levels"])
    assert not np.array_equal(one["actions"], other["actions"])


@pytest.mark.parametrize(
    ("game", "mode"),
    [("maze", "easy"), ("leaper", "easy"), ("heist", "easy"), ("jumper", "memory")],
)
def test_procgens_own_time_limit_is_a_truncation(game, mode):
    env = make_env(resolve_env({"id": f"procgen/{game}", "mode": mode}), 1, lambda slot: 1)
    while not (step := env.step(np.array([4]))).ended[0]:  # action 4 stands still
        pass
    assert step.lengths[0] == procgen_time_limit(game, mode)
    assert step.truncated[0] and not step.completed[0]


def test_a_win_on_the_last_allowed_step_is_a_true_ending():
    def play(cap):
        spec = resolve_env({"id": "procgen/maze", "max_episode_steps": cap})
        env, rng = make_env(spec, 1, lambda slot: level), np.random.default_rng(0)
        while not (step := env.step(rng.integers(9, size=1))).ended[0]:
            pass
        return step

    for level in range(50):  # noqa: B007
        if (free := play(60)).completed[0]:
            break
    capped = play(int(free.lengths[0]))
    assert capped.completed[0] and not capped.truncated[0]


@pytest.mark.parametrize("actions", [[15], [-1], [0, 0]])
def test_bad_actions_never_reach_the_simulator(actions):
    env = make_env(resolve_env("procgen/maze"), 1, lambda slot: 0)
    with pytest.raises(ValueError, match="actions"):
        env.step(np.array(actions))


def test_a_greedy_trial_is_what_the_policy_does_in_stock_procgen():
    task = make_task({"id": "procgen/starpilot", "frame_stack": 2}, network="nature")
    network = make_network(task)
    policy, stock = policy_of(task, network), stock_procgen("starpilot", 3)
    rewards, ended = [], False
    while not ended:
        stock.act(policy.act(stock.observe()[1], greedy=True))
        (reward,), _, (ended,) = stock.observe()
        rewards.append(reward)
    episode = play_greedily(policy, task.spec.env, 3, lambda: None)
    assert (episode.level, episode.raw_return, episode.length) == (3, sum(rewards), len(rewards))


@pytest.mark.timeout(30)
def test_collecting_an_env_while_cffi_holds_its_lock_does_not_hang():
    env = stock_env(make_task("procgen/maze").spec.env, 0)
    with env._ffi._lock:
        env.__del__()
    assert env.closed


def test_an_env_in_a_cycle_is_collected_whatever_the_order_of_its_parts():
    env = stock_env(make_task("procgen/maze").spec.env, 0)
    env.cycle, is_alive = env, weakref.ref(env)
    views = [each for each in gc.get_objects() if type(each) is memoryview]
    holder = [env]
    del env
    gc.collect()  # puts the views before the env in the collector's list
    del views, holder
    gc.collect()
    assert is_alive() is None


def test_opening_new_levels_leaves_nothing_behind():
    spec = make_task("procgen/bigfish").spec.env

    def objects_after(levels):
        for level in levels:
            initial_state(spec, level)
            stock_env(spec, level).close()
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(range(3)) + 100 > objects_after(range(3, 53))

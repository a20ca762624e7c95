"""The field of lava that is seen whole."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from levelfleet import SpecError, load_spec
from levelfleet.envs.gym.lava_map import FLOOR, GOAL, LAVA, LavaMap
from levelfleet.envs.making import make_camera
from tests.lava import FIELDS, cell_in, field, moved, steps_from


@pytest.mark.parametrize("density", [0, 0.4, [0.5, 0.6], 1])
@pytest.mark.parametrize("start", ["edge", "anywhere"])
def test_the_goal_can_always_be_reached(density, start):
    env, shares = LavaMap(density=density, start=start), set()
    for seed in range(40):
        seen, _ = env.reset(seed=seed)
        layout, cell, goal = seen["goal"][..., 0], *map(cell_in, seen.values())
        assert np.array_equal(layout, seen["observation"][..., 0])
        assert (layout.flat[cell], layout.flat[goal]) == (FLOOR, GOAL)
        assert goal in steps_from(layout, cell) and LAVA not in layout[:, [0, -1]]
        assert start == "anywhere" or {cell % 12, goal % 12} == {0, 11}
        others = (LavaMap(density=1).reset(seed=seed)[0]["goal"][..., 0] == LAVA).sum()
        shares.add((layout == LAVA).sum() / others)
    assert np.min(density) - 0.01 < min(shares) < np.min(density) + 0.02
    assert np.max(density) - 0.02 < max(shares) < np.max(density) + 0.01


def test_a_level_has_every_start_and_an_episode_follows_from_its_seed():
    env, starts, layouts = LavaMap(**FIELDS["options"]), set(), set()
    for seed in range(1, 2000, 4):
        seen, info = env.reset(seed=seed)
        starts.add(cell_in(seen["observation"])), layouts.add(seen["goal"].tobytes())
        assert info == {"level": 1}
    layout, goal = seen["goal"][..., 0], cell_in(seen["goal"])
    assert starts == {c for c in range(36) if c != goal and goal in steps_from(layout, c)}
    assert len(layouts) == 1
    fresh = LavaMap(**FIELDS["options"]).reset(seed=seed)[0]
    assert np.array_equal(fresh["observation"], seen["observation"])


@pytest.mark.parametrize("slip", [0, 0.4])
def test_moves_and_endings(slip):
    env, strayed, endings = LavaMap(6, 0.2, slip=slip, max_steps=20), [], set()
    rng = np.random.default_rng(0)
    for seed in range(150):
        seen, ended, length = env.reset(seed=seed)[0], False, 0
        layout = seen["goal"][..., 0]
        while not ended:
            expected = moved(layout, cell_in(seen["observation"]), action := int(rng.integers(4)))
            seen, reward, terminated, truncated, _ = env.step(action)
            cell, ended, length = cell_in(seen["observation"]), terminated or truncated, length + 1
            strayed.append(cell != expected)
            assert np.array_equal(seen["observation"][..., 0], layout)
            assert (reward, terminated) == (layout.flat[cell] == GOAL, layout.flat[cell] != FLOOR)
            assert truncated == (length == 20 and not terminated)
        endings.add(layout.flat[cell])
    assert endings == {FLOOR, GOAL, LAVA}
    assert np.mean(strayed) == pytest.approx(0.75 * slip, rel=0.15)


@pytest.mark.parametrize(
    ("moves", "turns", "steps"),
    [("turn_or_step", [-1, 1, 0], [0, 0, 1]), ("turn_and_step", [-1, 1, 0, 2], [1, 1, 1, 1])],
)
def test_the_forms_that_turn(moves, turns, steps):
    check_env(env := LavaMap(6, 0, start="anywhere", moves=moves), skip_render_check=True)
    for seed in range(24):
        before, action = env.reset(seed=seed)[0]["observation"], seed % len(turns)
        after = env.step(action)[0]["observation"]
        facing = (int(before[..., 1].max()) - 1 + turns[action]) % 4
        ahead = moved(before[..., 0], cell_in(before), [1, 3, 0, 2][facing])
        assert after[..., 1].max() == 1 + facing
        assert cell_in(after) == (ahead if steps[action] else cell_in(before))


def test_it_draws_each_cell_where_it_lies_and_has_keys():
    camera = make_camera(load_spec({"env": FIELDS}).env, 3)
    seen = LavaMap(**FIELDS["options"]).reset(seed=3)[0]["observation"]
    middles = camera.render()[16::32, 16::32].reshape(36, 3)
    assert middles[cell_in(seen)].tolist() == [255, 0, 0]
    assert middles[seen[..., 0].ravel() == GOAL].tolist() == [[0, 255, 0]]
    assert camera.key_bindings()[0] == {"left": 0, "right": 1, "up": 2, "down": 3}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 3), ("density", 2), ("density", [0.5, 0.2]), ("density", [0.1]), ("slip", "a"),
        ("density", "thick"), ("num_levels", -1), ("start", "top"), ("moves", []), ("max_steps", 0),
    ],
)  # fmt: skip
def test_a_bad_option_is_named(name, value):
    with pytest.raises(SpecError, match=f"env.options: .*{name} must be"):
        load_spec({"env": field(**{name: value})})

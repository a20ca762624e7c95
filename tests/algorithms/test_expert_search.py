"""The search that labels states for `expert_iteration`, checked against stock Procgen."""

from collections import deque

import numpy as np
import pytest

from levelfleet import load_spec
from levelfleet.algorithms.expert_iteration.graph import Graphs, LevelGraph
from levelfleet.algorithms.expert_iteration.teacher import Teacher, working_buttons
from levelfleet.core.errors import Interrupted
from levelfleet.envs.procgen.batch import Games
from levelfleet.envs.procgen.blind import BlindGames
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.state import bare, scene_of, surroundings, view_of, with_generators

LEFT, DOWN, REST, UP, RIGHT = 1, 3, 4, 5, 7


def env_of(game):
    return load_spec({"env": f"procgen/{game}"}).env


def teacher_for(game, **options):
    spec = load_spec(
        {"env": f"procgen/{game}", "algorithm": {"name": "expert_iteration"} | options}
    )
    teacher = Teacher(spec.algorithm, spec.env, lambda: None)
    teacher.begin_rollout(spec.env.levels, np.random.default_rng(0))
    return teacher


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_a_blind_game_plays_as_the_stock_one(game):
    stock, blind = Simulator(env_of(game), 7), BlindGames(env_of(game), 7, 1)
    for action in np.random.default_rng(0).integers(15, size=60).repeat(3):
        blind.actions[0] = action
        blind.act()
        blind.wait()
        assert stock.step(action) == (blind.rewards[0], blind.ended[0])
        state = stock.save()
        assert surroundings(blind.get_state(0)) == surroundings(bare(state))
        assert surroundings(bare(state))[1:] == scene_of(state)[1:]
    assert bare(with_generators(bare(state), "1 2 3")) == bare(state)
    # A blind state has all that its frame needs.
    seen, camera = stock.frame.copy(), Games(env_of(game), 0)
    camera.set_state(0, with_generators(blind.get_state(0)))
    assert np.array_equal(camera.frames[0], seen)


@pytest.mark.parametrize("game", ["maze", "heist", "bigfish"])
def test_the_agents_place_is_where_the_frame_changes(game):
    checked = 0
    for action in (LEFT, DOWN, UP, RIGHT):
        stock = Simulator(env_of(game), 2)
        frame, before = stock.frame.copy(), view_of(bare(stock.save()))
        stock.step(action)
        if (after := view_of(bare(stock.save()))) != before:
            changed = np.argwhere((frame != stock.frame).any(axis=2)) + 0.5
            middle = (np.array(before[:2]) + after[:2]) / 2
            assert np.abs(np.median(changed, axis=0) - middle).max() < 2.5
            checked += 1
    assert checked


def test_a_view_that_follows_the_agent_shows_no_moves():
    assert view_of(bare(Simulator(env_of("coinrun"), 0).save()))[2] == 0
    assert view_of(bare(Simulator(env_of("maze"), 0).save()))[2] == pytest.approx(64 / 15)


@pytest.mark.parametrize(
    ("game", "level", "buttons"),
    [
        ("maze", 0, []), ("bigfish", 0, []), ("dodgeball", 0, [9]),
        # On these levels alone, some buttons would seem to do nothing.
        ("caveflyer", 17, [9]), ("starpilot", 47, [9, 10, 11, 12, 13, 14]),
    ],
)  # fmt: skip
def test_only_buttons_that_do_something_are_tried_whatever_the_levels(game, level, buttons):
    env = load_spec({"env": {"id": f"procgen/{game}", "levels": [level]}}).env
    assert working_buttons(env) == buttons


def test_a_stop_ends_the_search_for_a_graph_and_leaves_none_of_it():
    graphs, checks = Graphs(env_of("bigfish"), 50), []

    def check_stop():
        checks.append(True)
        if len(checks) == 10:
            raise Interrupted

    with pytest.raises(Interrupted):
        graphs.of(0, check_stop)
    assert graphs.of(0, check_stop) is graphs.of(0, check_stop) and len(checks) == 60


@pytest.mark.parametrize("level", [1, 3])
def test_mazes_are_labelled_as_a_plain_search_of_the_frames_would(level):
    stock = Simulator(env_of("maze"), level)
    states, after = {scene_of(stock.initial_state)[1:]: stock.initial_state}, {}
    queue = deque(states)
    while queue:
        place = queue.popleft()
        for action in (LEFT, DOWN, UP, RIGHT):
            stock.restore(states[place])
            is_done = stock.step(action)[1]
            after[place, action] = reached = "goal" if is_done else scene_of(stock.save())[1:]
            if not is_done and reached not in states:
                states[reached] = stock.save()
                queue.append(reached)
    distances = {"goal": 0}
    while len(distances) <= len(states):
        for (place, _), reached in after.items():
            if reached in distances:  # a maze is a tree, so the first way is the shortest
                distances.setdefault(place, distances[reached] + 1)

    graph, teacher = LevelGraph(env_of("maze"), level, 1000, lambda: None), teacher_for("maze")
    assert graph.is_quiet and sorted(graph.distances.values()) == sorted(distances.values())
    for place, state in states.items():
        label = teacher.label(graph, bare(state))
        best = label["targets"].argmax()
        assert distances[after[place, best]] == distances[place] - 1
        assert label["targets"][best] > 0.9 and label["targets"].sum() == pytest.approx(1)
        for action in (LEFT, DOWN, UP, RIGHT):
            end = after.get((after[place, action], action), "goal")
            assert label["goes_on"][action] == (end != "goal")
            if end != "goal":
                move = np.array([place[1] - end[1], end[0] - place[0]]) * 64 / 15
                np.testing.assert_allclose(label["moves"][action], move, atol=1e-4)


def follow(game, level, steps, cells=1000):
    stock, teacher, total = Simulator(env_of(game), level), teacher_for(game), 0
    graph = LevelGraph(env_of(game), level, cells, lambda: None)
    for _ in range(steps):
        label = teacher.label(graph, bare(stock.save()))
        assert graph.is_quiet or not label["moves"].any()
        reward, ended = stock.step(label["targets"].argmax() if label["targets"].any() else REST)
        total += reward
        if ended:
            break
    return total


@pytest.mark.parametrize(("game", "level"), [("heist", 0), ("heist", 2), ("jumper", 0)])
def test_following_the_labels_completes_a_level(game, level):
    assert follow(game, level, 200) == 10


def test_playouts_alone_gather_reward():
    assert follow("bigfish", 2, 200, cells=1) >= 4

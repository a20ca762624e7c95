"""The parts of a search, against stock Procgen."""

from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from levelfleet import load_spec
from levelfleet.client.serial import SerialRunner
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.envs.procgen.simulator import Simulator
from levelfleet.envs.procgen.state import scene_of, without_action
from levelfleet.jobs.experts.search.checkpoint import SearchCheckpoint
from levelfleet.jobs.experts.search.distil import distil, observations_along
from levelfleet.jobs.experts.search.polish import PREFERENCE, canonical, polish
from levelfleet.jobs.experts.search.routes import NO_OP, Route, extend
from levelfleet.jobs.experts.search.search import Search
from levelfleet.store.home import Home
from levelfleet.training.task import Task
from levelfleet.training.trials import prove
from tests.helpers import one_torch_thread, stock_procgen  # noqa: F401

LEFT, RIGHT = 1, 7


def level_of(game, number, **fields):
    spec = {"kind": "experts", "env": {"id": f"procgen/{game}", "levels": [number]}} | fields
    task = Task(load_spec(spec), number)
    return task, Simulator(task.spec.env, number)


def found_route(simulator):
    search = Search(simulator, 0, Route())
    while not search.state.best.completed:
        search.play_round()
    return search.state.best


def replay(game, level, actions):
    """Frames, return and completion in stock Procgen, which must end on the last action at most."""
    env, frames, score, ended = stock_procgen(game, level), [], 0.0, [False]
    for action in actions:
        assert not ended[0]
        env.act(np.array([action]))
        reward, views, ended = env.observe()
        frames.append(views["rgb"].tobytes())
        score += reward.item()
    return frames, score, bool(ended[0] and env.get_info()[0]["prev_level_complete"])


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_saved_states_show_the_agent_and_rewinding_changes_nothing(game):
    _, simulator = level_of(game, 3)
    start, ends = scene_of(simulator.initial_state), []
    for action in (LEFT, RIGHT, 3, 5):
        simulator.restore(simulator.initial_state)
        route = extend(simulator, Route(), bytes([action] * 2))
        assert replay(game, 3, route.actions)[0][-1] == simulator.frame.tobytes()
        ends.append(scene_of(simulator.save()))
    assert start.entities > 0 and 0 <= start.x <= 64 and 0 <= start.y <= 64
    assert len({(end.x, end.y) for end in ends}) > 1
    assert ends[0].x <= ends[1].x


def test_states_differ_only_by_what_an_action_did():
    def after(game, action):
        _, simulator = level_of(game, 0)
        simulator.step(action)
        return without_action(simulator.save())

    assert after("maze", NO_OP) == after("maze", 12)
    assert after("plunder", NO_OP) == after("plunder", 5) != after("plunder", LEFT)
    assert after("starpilot", 9) == after("starpilot", 11) != after("starpilot", 10)


@pytest.mark.parametrize(("game", "level"), [("maze", 1), ("ninja", 3), ("miner", 2)])
def test_a_tidied_route_is_shorter_smoother_and_canonical(game, level):
    _, simulator = level_of(game, level)
    found = found_route(simulator)
    polished = polish(simulator, found, 15_000)
    tidy = canonical(simulator, polished)
    frames, score, completed = replay(game, level, tidy.actions)
    assert (frames, score, completed) == replay(game, level, polished.actions)
    assert completed and score == tidy.score >= found.score
    assert len(tidy.actions) < len(found.actions)
    assert len(list(groupby(tidy.actions))) < len(list(groupby(found.actions)))
    assert canonical(simulator, tidy) == tidy
    assert max(tidy.actions) <= 12
    if game != "ninja":
        assert set(tidy.actions) <= set(PREFERENCE[:5])


def test_a_polished_maze_route_is_a_shortest_one():
    _, simulator = level_of("maze", 3)
    route = polish(simulator, found_route(simulator), 40_000)
    frontier, seen, depth = [simulator.initial_state], set(), 0
    while depth := depth + 1:
        states, frontier = frontier, []
        for state, action in ((state, action) for state in states for action in (1, 3, 5, 7)):
            simulator.restore(state)
            if simulator.step(action)[1]:
                assert len(route.actions) == depth
                return
            if (frame := simulator.frame.tobytes()) not in seen:
                seen.add(frame)
                frontier.append(simulator.save())


def test_a_search_goes_on_from_its_checkpoint_as_if_it_had_not_stopped():
    _, simulator = level_of("dodgeball", 2)
    straight = Search(simulator, 5, Route())
    while not (straight.state.dive and straight.state.dived):
        straight.play_round()
    saved = SearchCheckpoint("build", search=straight.state, best=Route(b"\0\x0e", 1.5)).dumps()
    loaded = SearchCheckpoint.loads(saved)
    assert loaded.best == Route(b"\0\x0e", 1.5)
    resumed = Search(simulator, 5, Route(), loaded.search)
    for search in (straight, resumed):
        for _ in range(60):
            search.play_round()
    ends = [SearchCheckpoint("build", search=s.state).dumps() for s in (straight, resumed)]
    assert ends[0] == ends[1] != saved


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("network", ["mlp", "nature"])
def test_a_network_learns_a_route_with_a_margin(network, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    task, simulator = level_of("coinrun", 3, network=network)
    route = canonical(simulator, polish(simulator, found_route(simulator), 5000))
    student = task.new_network()
    assert not prove(task.policy_file(student.weights(), 0), task.spec.env, 3).solved
    stacks = observations_along(simulator, route.actions, 4)
    distil(student.to(device), stacks, route.actions, np.random.default_rng(0))
    proof = prove(task.policy_file(student.weights(), 0), task.spec.env, 3)
    assert proof.solved and proof.actions == route.actions

    with torch.no_grad():  # the same choices, by too thin a margin
        for parameter in student.policy.parameters():
            parameter *= 1e-3
    thin = prove(task.policy_file(student.weights(), 0), task.spec.env, 3)
    assert thin.completed and not thin.solved


@pytest.mark.slow
def test_robustifying_keeps_the_inputs_of_the_distilled_network_across_a_stop(tmp_path):
    options = {"robustify": True, "noise": 0.9, "target": 1, "envs": 2, "refine_steps": 0}
    spec = {
        "kind": "experts",
        "env": {"id": "procgen/coinrun", "levels": [3]},
        "algorithm": options,
    }
    with SerialRunner.open(Home(tmp_path)) as runner:
        job = runner.submit(spec | {"steps": 3000, "resources": {"device": "cpu"}})
        (capped,) = runner.run(job, lambda status: None).experts
        runner.resume(job, {"steps": 3500})
        (expert,) = runner.run(job, lambda status: None).experts
    assert capped.solved and expert.reason.startswith("steps:") and expert.steps > capped.steps
    folder = Path(expert.policy).parent
    (checkpoint,) = folder.glob("checkpoints/*.safetensors")
    distilled = load_file(folder / "initial.safetensors")["input_mean"]
    assert np.array_equal(load_file(checkpoint)["agent/network/input_mean"], distilled)


def test_pooling_is_a_mean_and_may_be_done_ahead():
    task, _ = level_of("maze", 0, network={"center": False})
    network = task.new_network()
    stacks = torch.randint(256, (3, 4, 64, 64, 3), dtype=torch.uint8)
    planes = stacks.permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
    torch.testing.assert_close(network.prepare(stacks), torch.nn.functional.avg_pool2d(planes, 4))
    assert torch.equal(network.prepare(network.shrink(stacks)), network.prepare(stacks))

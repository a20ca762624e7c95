"""`env.id` as a list: what it resolves to, and what is refused."""

import jsonschema
import pytest

from levelfleet import BadInput, SpecError, gymnasium_env, load_spec, spec_schema
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.spec.envs import listed_ids, resolve_env
from levelfleet.spec.job import stored_spec

TWO = ["procgen/heist", "procgen/maze"]
JOB = "j0123456789"


def games(count):
    return [f"procgen/{game}" for game in PROCGEN_GAMES[:count]]


@pytest.mark.parametrize(
    "env", [TWO, TWO[::-1], {"id": TWO}, "procgen/maze+heist", ["Procgen/Maze ", "procgen/heist"]]
)
def test_each_spelling_gives_the_same_job(env):
    spec = load_spec({"env": env, "evaluation": {}})
    assert spec == load_spec({"env": "procgen/coinrun", "evaluation": {}}, {"env.id": TWO})
    assert (spec.env_id, spec.name) == ("procgen/heist+maze", "heist+maze-ppo")
    assert spec.to_dict()["env"]["id"] == TWO and stored_spec(spec.to_dict()) == spec
    assert list(spec.env.per_game) == [resolve_env(each) for each in TWO]
    assert spec.env != resolve_env(TWO[0]) == resolve_env(TWO[:1])


def test_procgen_all_is_the_sixteen():
    spec = load_spec({"env": {"id": "procgen/all", "mode": "hard"}})
    assert list(spec.env.ids) == games(16) == listed_ids(spec.env_id)
    assert (spec.env_id, spec.name, spec.method) == (
        "procgen/all",
        "16-games-ppo",
        "ppo+multi-game",
    )
    assert {(game.mode, str(game.levels)) for game in spec.env.per_game} == {("hard", "0-499")}
    assert (spec.algorithm.envs, spec.resources.shard_size) == (64, 4)
    jsonschema.validate(spec.to_dict(), spec_schema())


@pytest.mark.parametrize("agent", ["ppo", "a2c", "appo", "dqn", "nec", "tree_a2c"])
def test_by_default_any_number_of_games_share_the_envs_evenly(agent):
    for count in range(2, 17):
        spec = load_spec({"env": games(count), "algorithm": agent})
        envs = spec.algorithm.envs
        assert sorted(spec.games_of_envs) == sorted(list(range(count)) * (envs // count))
        assert stored_spec(spec.to_dict()) == spec


def test_a_list_of_atari_games_has_the_full_action_set():
    env = resolve_env(["atari/pong", "atari/breakout"])
    assert env.full_action_space and {game.spaces.actions for game in env.per_game} == {18}


def test_the_games_are_a_part_of_the_recipe():
    envs = (TWO[0], TWO, ["procgen/coinrun", "procgen/maze"], ["procgen/jumper", "procgen/maze"])
    assert len({load_spec({"env": env}).recipe for env in envs}) == 4


def test_in_a_matrix_a_list_is_an_axis_and_a_list_within_it_one_job():
    matrix = {"env.id": [*TWO, TWO, "procgen/all"]}
    jobs = load_spec({"matrix": matrix, "jobs": {"ours": {}}}).children.values()
    assert [(job.env_id, job.name, job.method) for job in jobs] == [
        ("procgen/heist", "ours heist", "ours"),
        ("procgen/maze", "ours maze", "ours"),
        ("procgen/heist+maze", "ours heist+maze", "ours multi-game"),
        ("procgen/all", "ours all", "ours multi-game"),
    ]
    seeds = load_spec({"env": {"id": TWO}, "matrix": {"seed": [0, 1, 2]}}).children.values()
    assert [job.env_id for job in seeds] == ["procgen/heist+maze"] * 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"env": []}, "env.id: must be an id, or a list"),
        ({"env": [TWO]}, "env.id: must be an id, or a list"),
        ({"env": ["procgen/maze", None]}, "env.id: must be an id, or a list"),
        ({"env": ["procgen/maze", "procgen/hiest"]}, "env.id: .* did you mean 'heist'"),
        ({"env": ["procgen/maze", "procgen/Maze"]}, "env.id: lists procgen/maze twice"),
        ({"env": ["procgen/all", "procgen/maze"]}, "env.id: lists procgen/maze twice"),
        ({"env": ["procgen/all"] * 9}, "env.id: lists more than 128"),
        ({"env": ["procgen/maze", "atari/pong"]}, "env.id: .* different families"),
        ({"env": "atari/all"}, "env.id: .* list its games"),
        ({"env": ["atari/pong", "atari/skiing"]}, "env.id: one network cannot play"),
        ({"env": ["ALE/Pong-v5", "ALE/Qbert-v5"]}, "unless both have full_action_space: true"),
        ({"env": ["gym/CartPole-v1", "gym/Acrobot-v1"]}, "env.id: one network cannot play"),
        ({"env": ["procgen-maze-v0", "procgen/heist"]}, "env.levels: .* share their options"),
        ({"env": {"id": "procgen/all", "mode": "memory"}}, "env.mode: bigfish has no memory"),
        ({"env": {"id": TWO, "mode": "exploration"}}, "env.levels: .* share their options"),
        ({"algorithm": {"envs": 7}}, "algorithm.envs: must be a multiple of 2"),
        ({"resources": {"shard_size": 64}}, "resources.shard_size: must divide 32"),
        ({"kind": "experts"}, "env.id: an experts job takes one game; .* matrix"),
        ({"kind": "replays", "policy": "random"}, "env.id: a replays job takes one game"),
        ({"algorithm": "es"}, "env.id: es takes one game"),
        ({"algorithm": "reptile"}, "env.id: reptile takes one game"),
        ({"algorithm": "rllib/ppo"}, "env.id: rllib/ppo takes one game"),
        ({"algorithm": {"pse": {"experts": JOB}}}, "env.id: pse plays pairs of levels in one"),
        ({"phases": [{"at": 9, "env": {"id": TWO[0]}}]}, "phases.0.env.id: .* the same in all"),
        ({"evaluation": {"suites": {"t": {"levels": [7]}}}}, "trained on in procgen/heist"),
        ({"env": "procgen/all", "evaluation": {"episodes": 100}}, "more than the limit"),
    ],
)
def test_what_cannot_work_is_refused(fields, message):
    with pytest.raises(SpecError, match=message):
        load_spec({"env": TWO} | fields)


def test_one_warning_says_in_which_games_nothing_is_held_out():
    suites = {"own": {"levels": "all"}, "mixed": {"id": games(2) + TWO[:1], "levels": "all"}}
    spec = load_spec({"env": {"id": TWO, "levels": "all"}, "evaluation": {"suites": suites}})
    assert [text.partition(",")[0] for text in spec.check_sources(load_spec)] == [
        "evaluation.suites.own: the training levels are unlimited",
        "evaluation.suites.mixed: the training levels of procgen/heist are unlimited",
    ]


def test_experts_are_not_evaluated_on_several_games():
    experts = {"kind": "experts", "env": {"id": TWO[0], "levels": [1]}}
    scores = {"kind": "evaluate", "policy": "$experts", "env": TWO, "cross": True}
    with pytest.raises(SpecError, match="play one game"):
        load_spec({"jobs": {"experts": experts, "scores": scores}})


def test_a_simulator_is_of_one_game():
    with pytest.raises(BadInput, match="procgen/all is several games; choose one"):
        gymnasium_env("procgen/all").reset()

"""Specs of evaluations, curricula and pipelines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from levelfleet import SpecError, load_spec
from levelfleet.core.levels import ALL_LEVELS, LevelSet
from tests.helpers import seeded

JOB = "j0123456789"
MAZE = {"env": {"id": "procgen/maze", "levels": "0-9"}}
EVALUATE = MAZE | {"kind": "evaluate", "policy": JOB}
HARD = MAZE["env"] | {"mode": "hard"}
EXPERTS = MAZE | {"kind": "experts"}
some_levels = st.sets(st.integers(0, 40), min_size=1)


def suite(**fields):
    return MAZE | {"evaluation": {"suites": {"test": fields}}}


def pipeline(**jobs):
    return {"jobs": jobs}


@seeded
@given(some_levels, some_levels)
def test_level_sets_combine_as_sets_do(one, other):
    a, b = LevelSet.parse(one), LevelSet.parse(other)
    assert (set(a | b), set(a & b), set(a - b)) == (one | other, one & other, one - other)
    assert {level for level in range(-1, 42) if level in a} == one
    assert len(ALL_LEVELS - a) == len(ALL_LEVELS) - len(one)


REFUSED = [
    (MAZE | {"kind": "evaluate"}, "policy: this field is required"),
    (EVALUATE | {"policy": "ppo"}, "policy: 'ppo' is not a policy"),
    (EVALUATE | {"policy": "$ppo"}, "names a job of a pipeline"),
    (EVALUATE | {"policy": f"{JOB}@soon"}, "not a finite number"),
    (EVALUATE | {"episodes": 0}, "episodes: must be greater"),
    (EVALUATE | {"episodes": "100k"}, "more than the limit of 200,000 episodes"),
    (EVALUATE | {"epsilon": 2}, "epsilon"),
    (EVALUATE | {"steps": 5}, "steps: unknown key"),
    (EVALUATE | {"kind": "replays", "env": {"id": "procgen/maze", "levels": "all"}}, "name the"),
    (suite(levels="5-20"), "suites.test: levels 5-9 are trained on"),
    (suite(levels="50-60") | {"phases": [{"at": 9, "env": {"levels": "0-50"}}]}, "50-50 are"),
    (suite(mode="extreme"), "suites.test.mode: maze has no extreme mode"),
    (suite(frame_stack=2), "suites.test.frame_stack: must be 1"),
    (suite(id="atari/pong"), "suites.test"),
    (MAZE | {"evaluation": {"suites": {"=1+1": {}}}}, "a suite's name"),
    (MAZE | {"evaluation": {"every": 1}}, "more than 1000 evaluations"),
    (EXPERTS | {"evaluation": {}}, "evaluation: .* for kind: train"),
    (MAZE | {"sampler": "lpr"}, "did you mean 'plr'"),
    ({"env": "atari/pong", "sampler": "plr"}, "plr scores at most"),
    ({"env": "atari/pong", "phases": [{"at": 5, "env": "atari/breakout"}]}, "full_action_space"),
    (MAZE | {"phases": [{"at": 5}, {"at": 5}]}, "phases.1.at: must be later"),
    (MAZE | {"phases": [{"at": 5, "levels": [1]}]}, "phases.0.levels: unknown key"),
    (MAZE | {"algorithm": "ppo_pse"}, "takes one of replays"),
    (MAZE | {"algorithm": "bc"}, "algorithm.replays: this field is required"),
    (pipeline(a=MAZE | {"init_from": "$b"}, b=MAZE | {"init_from": "$a"}), "wait for each other"),
    (pipeline(a=MAZE | {"init_from": "$a"}), "wait for each other"),
    (pipeline(train=MAZE, b=EVALUATE | {"policy": "$trian"}), "did you mean 'train'"),
    (pipeline(a=MAZE | {"seed": -1}), "jobs.a.seed: must be"),
    (pipeline(a=MAZE, b=MAZE | {"algorithm": {"name": "bc", "replays": "$a"}}), "of kind train"),
    (pipeline(a=MAZE, b=EVALUATE | {"policy": "$a", "held_out": True}), "0-9 are trained on"),
    (pipeline(a=MAZE, b=EVALUATE | {"policy": "$a", "env": "atari/pong"}), "does not fit"),
    (pipeline(a=EXPERTS, b=EVALUATE | {"policy": "$a", "env": "procgen/maze"}), "levels 10-199"),
    (pipeline(a=MAZE, b={"kind": "compare", "evaluations": "$a"}), "no evaluation section"),
    (pipeline(a=MAZE, b=EVALUATE | {"policy": "$a@1M"}), "keeps no policy of step 1,000,000"),
    (pipeline(a=EVALUATE, b={"kind": "compare", "evaluations": "$a", "suite": "x"}), "no suite"),
    (pipeline(a=EXPERTS, b=EVALUATE | {"policy": "$a", "env": HARD}), "has env.mode: easy"),
    (pipeline(a=pipeline(b=MAZE)), "the spec of one job"),
    (MAZE | {"matrix": {"seed": 3}}, "lists of values"),
    (MAZE | {"matrix": {"seed": [1, 1]}}, "lists a value twice"),
    (MAZE | {"matrix": {"seed": list(range(30)), "priority": list(range(30))}}, "limit of 500"),
]


@pytest.mark.parametrize(("spec", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_bad_study_is_refused_with_its_cause(spec, words):
    with pytest.raises(SpecError, match=words):
        load_spec(spec)


def test_suites_know_whether_they_are_held_out():
    suites = {
        "train": None,
        "named": {"levels": "train"},
        "hard": {"mode": "hard"},
        "test": {"levels": "all"},
        "mixed": {"levels": "5-20", "held_out": False},
        "explore": {"mode": "exploration"},
    }
    resolved = load_spec(MAZE | {"evaluation": {"suites": suites}}).evaluation.suites
    assert [s.held_out for s in resolved.values()] == [False, False, False, True, False, False]
    assert [s.on_training_levels for s in resolved.values()] == [True] * 3 + [False] * 3


def test_each_phase_builds_on_the_one_before():
    changes = [{"levels": "0-499"}, {"id": "procgen/heist"}, {"mode": "exploration"}]
    changes.append({"mode": "hard"})
    spec = load_spec(MAZE | {"phases": [{"at": 10**n, "env": c} for n, c in enumerate(changes)]})
    assert [(env.game, env.mode, len(env.levels)) for env in spec.envs] == [
        ("maze", "easy", 10),
        ("maze", "easy", 500),
        ("heist", "easy", 500),
        ("heist", "exploration", 1),
        ("heist", "hard", 500),
    ]
    assert [spec.phase_at(steps) for steps in (0, 1, 99, 100)] == [0, 1, 2, 3]


def test_an_atari_protocol_other_than_the_baselines_gets_a_warning():
    assert not load_spec(EVALUATE | {"env": "atari/pong"}).warnings()
    assert "not comparable" in load_spec(EVALUATE | {"env": "ALE/Pong-v5"}).warnings()[0]


def test_a_reference_finds_the_jobs_at_its_own_point_of_the_matrix():
    spec = load_spec(
        {
            "matrix": {"env.id": ["procgen/maze", "procgen/heist"]},
            "jobs": {
                "all": {"kind": "compare", "evaluations": ["$test"]},
                "test": {"kind": "evaluate", "matrix": {"policy": ["$a", "$b@25M"]}},
                "a": {"matrix": {"seed": [0, 1]}},
                "b": {"matrix": {"algorithm.gamma": [0.9]}, "init_from": "$a"},
            },
        }
    )
    jobs = spec.jobs
    assert len(jobs) == 4 + 4 + 8 + 1
    for place, job in enumerate(jobs.values()):
        for reference in job.references():
            assert list(jobs).index(reference.job[1:]) < place
            assert job.kind == "compare" or jobs[reference.job[1:]].env.id == job.env.id
    assert [jobs[f"b.{n}"].seed for n in range(1, 5)] == [0, 1, 0, 1]
    assert all(jobs[f"b.{n}"].init_from == f"$a.{n}" for n in range(1, 5))
    assert len({job.policy for job in jobs.values() if job.kind == "evaluate"}) == 8
    assert len(jobs["all"].evaluations) == 8
    assert (jobs["b.4"].name, jobs["b.4"].method) == ("b heist seed=1 gamma=0.9", "b gamma=0.9")
    assert len({jobs[f"b.{n}"].recipe for n in range(1, 5)} | {jobs["a.1"].recipe}) == 2
    assert load_spec(spec).to_dict() == spec.to_dict()


def test_levels_seen_through_replays_and_earlier_jobs_are_not_held_out():
    jobs = {
        "shown": {"kind": "replays", "policy": "random", "env": MAZE["env"] | {"levels": "20-29"}},
        "clone": MAZE | {"algorithm": {"name": "bc", "replays": "$shown"}},
        "tuned": {"env": MAZE["env"] | {"levels": [40]}, "init_from": "$clone"},
    }
    specs = load_spec({"jobs": jobs}).jobs
    seen = specs["tuned"].trained_levels(lambda job: specs[job[1:]])
    assert str(seen["procgen/maze"]) == "20-29,40"
    jobs["tuned"]["evaluation"] = {"suites": {"test": {"levels": "25-35"}}}
    with pytest.raises(SpecError, match="levels 25-29 are trained on"):
        load_spec({"jobs": jobs})


def test_a_shared_matrix_leaves_alone_what_a_job_says_or_lacks():
    matrix = {"env": ["procgen/maze"], "env.levels": ["0-9"], "algorithm": ["appo"], "steps": [99]}
    jobs = {
        "train": {"env": {"mode": "hard"}, "algorithm": {"gamma": 0.5}},
        "test": {"kind": "evaluate", "policy": "$train", "env": {"levels": "all"}},
    }
    train, test = load_spec({"matrix": matrix, "jobs": jobs}).jobs.values()
    assert (train.env.mode, len(train.env.levels), train.steps) == ("hard", 10, 99)
    assert (train.algorithm.name, train.algorithm.gamma, test.env.levels) == (
        "appo",
        0.5,
        ALL_LEVELS,
    )
    with pytest.raises(SpecError, match="did you mean 'seed'"):
        load_spec({"matrix": matrix | {"sead": [1]}, "jobs": jobs})


def test_a_sweeps_methods_are_those_that_its_jobs_would_have():
    sweep = MAZE | {"sampler": "plr", "matrix": {"seed": [0, 1], "env.mode": ["easy", "hard"]}}
    assert {job.method for job in load_spec(sweep).jobs.values()} == {"ppo+plr"}
    assert {job.method for job in load_spec(sweep | {"name": "mine"}).jobs.values()} == {"mine"}


def test_replays_take_the_env_and_the_levels_of_their_experts():
    def envs(source, own=None, **top):
        replays = {"kind": "replays", "policy": "$source", "env": own}
        spec = load_spec({"jobs": {"source": source, "replays": replays}} | top)
        assert load_spec(spec) == spec
        return [job.env for job in spec.jobs.values() if job.kind == "replays"]

    hard = {"id": "procgen/maze", "mode": "hard", "levels": "300-303", "use_backgrounds": False}
    experts = {"kind": "experts", "env": hard}
    assert envs(experts) == envs(experts, "procgen/maze") == [load_spec({"env": hard}).env]
    assert envs({"env": hard}) == envs(experts)
    ((some,), (trained,)) = envs(experts, {"levels": [301]}), envs({"env": hard}, "procgen/maze")
    assert (some.mode, list(some.levels), trained.mode) == ("hard", [301], "easy")
    games = {"env.id": ["procgen/maze", "procgen/heist"]}
    found = envs({"kind": "experts", "env": {"levels": "7-8"}}, matrix=games)
    assert [(env.id, str(env.levels)) for env in found] == [(g, "7-8") for g in games["env.id"]]
    with pytest.raises(SpecError, match="no expert for levels 5"):
        envs(experts, {"levels": [5]})

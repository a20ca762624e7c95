"""What a comparison sets side by side, what it refuses, and what its intervals include."""

import io
import json

import numpy as np
import pandas
import pytest

from levelfleet import BadInput, Comparison, load_spec, open_job, run_serial
from levelfleet.client.comparing import compare_jobs
from levelfleet.core.versions import build_of
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.exporting.results import Summary
from levelfleet.jobs.compare import statistics
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import Run, read_run
from levelfleet.jobs.evaluate.summaries import scores_of
from tests.commands import succeeds

MAZE = {"id": "procgen/maze", "levels": "all"}
HEIST = {"id": "procgen/heist", "levels": "all"}
PONG = {"id": "atari/pong"}


def run(method, seed, returns, env=MAZE, *, held_out=True, first=1000, levels=None, **others):
    """Read from the files of an evaluate job with these returns, one on each level by default."""
    job = f"{method}-{seed}-{env['id']}"
    spec = {"kind": "evaluate", "env": env, "policy": f"j{hash(job) % 16**10:010x}"}
    spec = load_spec(spec | others.get("spec", {}))
    levels = levels or range(first, first + len(returns))
    fields = {"steps": others.get("steps", 5), "suite": "main", "held_out": held_out}
    rows = [
        fields | {"level": level, "episode": n, "return": float(value)}
        | {"discounted_return": 0.0, "completed": True}
        for n, (level, value) in enumerate(zip(levels, returns, strict=True))
    ]  # fmt: skip
    scores = scores_of(rows, {"main": spec.env}, spec.env)
    pandas.DataFrame(rows).to_parquet(table := io.BytesIO())
    files = {
        "summary.json": Summary(job, method, seed, others.get("recipe", method), scores).dumps(),
        "spec.json": json.dumps(spec.to_dict()).encode(),
        "episodes.parquet": table.getvalue(),
        "versions.json": json.dumps({others.get("build", "procgen"): "0.10.7"}).encode(),
    }
    return read_run(job, files.get, others.get("suite"), others.get("name"))


def seeds(method, means, env=MAZE, **others):
    return [run(method, n, [mean, mean], env, **others) for n, mean in enumerate(means)]


def test_a_comparison_has_intervals_over_seeds_and_none_for_one_seed():
    found = compare([*seeds("a", [6, 8]), *seeds("b", [7])], "rliable")
    a, b = found.methods
    assert (a.mean.low, a.mean.value, a.mean.high) == pytest.approx((0.2, 0.4, 0.6))
    assert (a.returns["procgen/maze"].value, a.improves_on["b"].value) == (7, 0.5)
    assert b.iqm.low is None and found.warnings == ["b has one seed, so it gets no interval"]
    assert Comparison.loads(found.dumps()) == found


def test_equal_scores_claim_no_certainty():
    (method,) = compare(seeds("a", [10, 10, 10])).methods
    assert (method.mean.value, method.mean.low, method.mean.high) == (1, None, None)


NAMED = MAZE | {"levels": "1000-1001"}


@pytest.mark.parametrize(
    ("env", "other", "words"),
    [
        (NAMED, {"held_out": False}, "has split held_out, and job b-0-procgen/maze has train"),
        (NAMED, {"env": MAZE | {"levels": "5-6"}, "first": 5}, "has levels 1000-1001, .* has 5-6"),
        (NAMED, {"env": MAZE}, "has levels 1000-1001, .* has all"),
        (MAZE, {"env": MAZE | {"use_backgrounds": False}}, "env.use_backgrounds True"),
        (MAZE, {"env": MAZE | {"max_episode_steps": 50}}, "env.max_episode_steps None"),
        (MAZE, {"env": MAZE | {"mode": "hard"}}, "1 on procgen/maze, 0 on procgen/maze hard"),
        (MAZE, {"build": "procgen-mirror"}, "the build procgen, .* has procgen-mirror"),
        (PONG, {"env": PONG | {"protocol": "machado"}}, "env.fire_on_life True"),
        (PONG, {"env": PONG | {"difficulty": 1}}, "env.difficulty None"),
    ],
)
def test_scores_from_different_tests_are_refused(env, other, words):
    with pytest.raises(BadInput, match=words):
        compare([run("a", 0, [5, 6], env), run("b", 0, [9, 10], **{"env": env} | other)])


def test_what_leaves_the_test_as_it_is_may_differ_between_methods():
    stacked = run("b", 0, [7, 8], MAZE | {"frame_stack": 2}, first=5000, spec={"greedy": True})
    assert compare([run("a", 0, [5, 6]), stacked]).methods[1].improves_on["a"].value == 1
    baseline = run("random", None, [5, 6], NAMED, spec={"policy": "random"})
    found = compare([run("a", 0, [7, 8], NAMED, held_out=False), baseline])
    assert "these are scores on training levels: procgen/maze" in found.warnings


@pytest.mark.parametrize(
    "other", [{"recipe": "x"}, {"steps": 9}, {"spec": {"greedy": True}}, {"spec": {"epsilon": 0.5}}]
)
def test_runs_that_are_not_seeds_of_one_method_are_pooled_only_under_a_given_name(other):
    with pytest.raises(BadInput, match="not seeds of one method"):
        compare([run("a", 0, [6]), run("a", 1, [8], **other)])
    found = compare([run("a", 0, [6], name="mine"), run("a", 1, [8], name="mine", **other)])
    assert found.methods[0].seeds == 2 and "differ in more than" in found.warnings[0]


def test_a_table_with_holes_or_repeats_and_unknown_names_are_refused():
    first, second = seeds("a", [6, 8])
    with pytest.raises(BadInput, match="same training seed"):
        compare([first, first])
    with pytest.raises(BadInput, match="1 on procgen/heist, 2 on procgen/maze"):
        compare([first, second, run("a", 0, [5], HEIST)])
    with pytest.raises(BadInput, match="no suite 'test'; it has main"):
        run("a", 0, [5], suite="test")
    with pytest.raises(BadInput, match="did you mean 'rliable'"):
        compare([first], "reliable")


def test_raw_returns_give_no_optimality_gap_and_no_aggregate_over_games():
    raw = MAZE | {"mode": "memory"}
    runs = [*seeds("a", [20, 22], raw), *seeds("b", [500, 480], raw)]
    a, b = compare(runs).methods
    assert (a.iqm.value, b.mean.value, a.optimality_gap, b.optimality_gap) == (21, 490, None, None)
    found = compare([*runs, *seeds("a", [7, 8], HEIST), *seeds("b", [1, 2], HEIST)])
    a = found.methods[0]
    assert (a.iqm, a.mean, a.optimality_gap, a.improves_on["b"].value) == (None, None, None, 0.5)
    assert [each.value for each in a.returns.values()] == [7.5, 21]
    assert Comparison.loads(found.dumps()) == found


def test_training_scores_on_one_game_and_held_out_ones_on_another_make_no_aggregate():
    (method,) = compare([run("a", 0, [6]), run("a", 0, [9], HEIST, held_out=False)]).methods
    assert (method.iqm, method.mean, method.optimality_gap) == (None, None, None)


def test_repeated_layouts_are_named_beside_held_out_figures():
    (note,) = compare(seeds("a", [6, 8])).notes
    assert "procgen/maze repeats layouts" in note
    assert not compare(seeds("a", [6, 8], held_out=False)).notes
    assert not compare(seeds("a", [6, 8], HEIST)).notes


def reach(estimate):
    return (estimate.high - estimate.low) / 2


def test_seeds_that_agree_still_have_the_error_of_their_levels():
    returns = [0, 10] * 50
    runs = [run("a", seed, returns) for seed in range(3)]
    (method,) = compare(runs).methods
    error = np.std(returns, ddof=1) / 10
    assert reach(method.returns["procgen/maze"]) == pytest.approx(2.02 * error, rel=0.02)
    assert reach(method.mean) == pytest.approx(2.02 * error / 5, rel=0.02)
    assert reach(compare(runs, "rliable").methods[0].mean) == 0
    levels = [*range(100)] * 4
    (again,) = compare([run("a", seed, returns * 4, levels=levels) for seed in range(3)]).methods
    assert reach(again.mean) == pytest.approx(reach(method.mean))


def test_intervals_hold_the_truth_when_three_seeds_share_their_test_levels(monkeypatch):
    estimate, rng = statistics.estimate, np.random.default_rng(0)
    monkeypatch.setattr(statistics, "estimate", lambda *a, **k: estimate(*a, **k, repetitions=300))
    model, held = vars(run("a", 0, [0])), {"calibrated": [], "rliable": []}
    for _ in range(400):
        hardness, runs = rng.random(50), []
        for seed in range(3):
            returns = 10.0 * (hardness < rng.normal(0.2, 0.02))
            score = type(model["score"])(**vars(model["score"]) | {"mean": returns.mean()})
            effects = dict(enumerate((returns - returns.mean()) / 50))
            own = {"seed": seed, "policy": seed, "score": score, "level_effects": effects}
            runs.append(Run(**model | own))
        for interval, results in held.items():
            found = compare(runs, interval).methods[0].returns["procgen/maze"]
            results.append(found.low <= 2 <= found.high)
    assert np.mean(held["calibrated"]) >= 0.93 and np.mean(held["rliable"]) < 0.5


def test_a_comparison_from_the_first_release_opens_as_rliables():
    stored = json.loads(compare(seeds("a", [6, 8]), "rliable").dumps())
    del stored["interval"], stored["notes"]
    found = Comparison.loads(json.dumps(stored))
    assert (found.interval, found.methods[0].mean.high) == ("rliable", pytest.approx(0.6))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its jobs by name."""
    env = {"id": "procgen/maze", "levels": "0-2", "max_episode_steps": 30}
    train = {"env": env, "network": "nature", "algorithm": {"envs": 2, "rollout": 4}, "steps": 8}
    train["algorithm"]["minibatches"] = 1
    jobs = {
        "both": train | {"matrix": {"seed": [0, 1]}, "evaluation": {"sample": 3}},
        "seen": train | {"evaluation": {"suites": {"train": None}}},
        "random": {"kind": "evaluate", "policy": "random", "env": env | {"levels": "all"}},
        "table": {"kind": "compare", "evaluations": ["$both", "$random"], "interval": "rliable"},
    }
    jobs["random"]["sample"] = 4
    status = run_serial({"jobs": jobs}, tmp_path_factory.mktemp("home"))
    return {job.name: job for job in status.jobs}


def test_a_real_training_score_is_not_ranked_against_a_held_out_one(study):
    jobs = [(None, open_job(study[name].folder)) for name in ("both seed=0", "seen")]
    with pytest.raises(BadInput, match=r"has split held_out, and job \w+ has train"):
        compare_jobs(jobs, None, "calibrated")
    assert [m.method for m in compare_jobs(jobs, "train", "calibrated").methods] == ["both", "seen"]


def test_a_compare_job_and_the_command_agree_and_show_the_note(study, tmp_path):
    folders = [study[name].folder for name in ("both seed=0", "both seed=1", "random")]
    printed = json.loads(succeeds("compare", *folders, "--interval", "rliable", "--json"))
    assert (
        Comparison.loads(json.dumps(printed | {"format_version": 1})) == study["table"].comparison
    )
    assert "repeats layouts" in succeeds("compare", *folders)
    for name in ("report.html", "report.svg"):
        text = open_job(study["table"].folder).report(tmp_path / name).read_text()
        assert "repeats layouts" in text and "rliable" in text


def test_an_evaluate_job_records_its_build(study):
    run = read_run("random", open_job(study["random"].folder).read, None)
    assert run.test["the build"] == build_of(ProcgenSpec.libraries).split()[0]

"""What a comparison sets side by side, what it refuses, and what its intervals include."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

import levelfleet
from levelfleet import BadInput, Comparison, open_job, run_serial
from levelfleet.client.comparing import compare_jobs
from levelfleet.core.versions import build_of
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.exporting import tables
from levelfleet.jobs.compare import statistics
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import Run, read_runs
from tests.commands import refusal, succeeds
from tests.runs import HEIST, MAZE, PONG, run, seeds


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


STICKY = {"gymnasium.wrappers:StickyAction": {"repeat_action_probability": 0.25}}
STICKIER = {"gymnasium.wrappers:StickyAction": {"repeat_action_probability": 0.5}}
SHAPED = {"gymnasium.wrappers:ClipReward": {"max_reward": 1}}


def wrapped(method, trained, tested, seed=0):
    env = {"id": "gym/CartPole-v1", "wrappers": tested}
    return run(method, seed, [5, 6], env, trained_wrappers=trained)


def test_a_wrapper_that_only_a_test_has_must_be_in_every_test():
    for other in ([], [STICKIER]):
        with pytest.raises(BadInput, match=r"different tests.*StickyAction.* on, .* has off"):
            compare([wrapped("a", [], [STICKY]), wrapped("b", other, other)])
    found = compare([wrapped("a", [], [STICKY]), wrapped("b", [STICKY], [STICKY])])
    assert not any("wrapper" in warning for warning in found.warnings)


def test_a_wrapper_from_training_is_a_part_of_the_method_and_is_named():
    found = compare([wrapped("a", [], [STICKY]), wrapped("b", [SHAPED], [SHAPED, STICKY])])
    assert any("from training" in text and "ClipReward" in text for text in found.warnings)
    with pytest.raises(BadInput, match=r"not seeds of one method.*env.wrappers"):
        compare([wrapped("a", [SHAPED], [SHAPED]), wrapped("a", [SHAPED], [], seed=1)])


def test_real_jobs_know_which_wrappers_they_were_trained_under(tmp_path):
    env, suites = {"id": "CartPole-v1", "wrappers": [SHAPED]}, {"own": None}
    suites["sticky"] = {"wrappers": [SHAPED, STICKY]}
    train = {"env": env, "algorithm": {"envs": 2, "rollout": 64}, "steps": 128}
    test = {"kind": "evaluate", "policy": "$train", "env": env | suites["sticky"], "episodes": 1}
    jobs = {"train": train | {"evaluation": {"suites": suites, "episodes": 1}}, "test": test}
    train, test = (open_job(job.folder) for job in run_serial({"jobs": jobs}, tmp_path).jobs)
    for job, suite, count in ((train, "own", 0), (train, "sticky", 1), (test, None, 1)):
        found = read_runs(job.id, job.read, suite)[0]
        assert found.test_wrappers == found.wrappers[1:] and len(found.test_wrappers) == count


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
    monkeypatch.setattr(statistics, "performance_profile", lambda *arguments: None)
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
    for name in ("interval", "notes", "splits", "training", "is_normalised"):
        del stored[name]
    del stored["methods"][0]["iqm_over_steps"], stored["methods"][0]["profile"]
    found = Comparison.loads(json.dumps(stored))
    assert (found.interval, found.methods[0].mean.high) == ("rliable", pytest.approx(0.6))
    assert "| maze | 7.00 [6.00, 8.00] |" in tables.markdown(found)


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
        assert "repeats layouts" in text and "rliable" in text and "Performance profiles" in text


def test_tables_come_from_jobs_a_pipeline_or_a_compare_job(study, tmp_path):
    table, home = study["table"], Path(study["table"].folder).parents[1]
    runs = [study[name].id for name in ("both seed=0", "both seed=1", "random")]
    alone = shutil.copytree(table.folder, tmp_path / "elsewhere" / "table")
    for name, jobs in {"runs": [*runs, "--interval", "rliable"], "job": [alone]}.items():
        outs = [f"--out={tmp_path / name}.{extension}" for extension in ("tex", "md", "csv")]
        succeeds("compare", *jobs, *outs, "--home", home)
    for extension in ("tex", "md", "csv"):
        assert len({path.read_text() for path in tmp_path.glob(f"*.{extension}")}) == 1
    assert "| both train | both held-out | random train |" in (tmp_path / "job.md").read_text()
    again = levelfleet.compare(table.id, interval="calibrated", home=home)
    assert again == levelfleet.compare(runs, home=home) != table.comparison
    assert ".tex, .md" in refusal("compare", "j0000000000", "--out", tmp_path / "table.doc")


def test_a_pipelines_csv_holds_its_comparison(study, tmp_path):
    table = study["table"]
    pipeline = open_job(Path(table.folder).with_name(table.pipeline))
    rows = pandas.read_csv(pipeline.report(tmp_path / "report.csv")).query("kind == 'compare'")
    rows = rows.set_index(["method", "split", "statistic"])["value"]
    both, training = table.comparison.methods[0], table.comparison.training[0]
    assert rows["both", "held_out", "iqm"] == pytest.approx(both.iqm.value)
    assert rows["both", "train", "return"] == pytest.approx(training.returns["procgen/maze"].value)
    assert rows["both", "held_out", "improves_on random"] == both.improves_on["random"].value
    assert rows.notna().all()


def test_an_evaluate_job_records_its_build(study):
    (run,) = read_runs("random", open_job(study["random"].folder).read, None)
    assert run.test["the build"] == build_of(ProcgenSpec.libraries).split()[0]

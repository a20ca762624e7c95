"""A search finds the best values, stops poor trials, and keeps its levels out of every test."""

import json
import math
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from levelfleet import (
    BadInput,
    JobFolder,
    SpecError,
    Trial,
    fork_job,
    import_job,
    load_policy,
    load_runs,
    load_spec,
    open_job,
    run_serial,
)
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.deleting import delete_jobs
from levelfleet.core.levels import MAX_LEVEL, LevelSet
from levelfleet.core.records import Ending
from levelfleet.jobs.tune.progress import Search
from levelfleet.jobs.tune.study import Study
from levelfleet.store.home import Home
from tests.cluster.helpers import weights, write_spec
from tests.commands import refusal, succeeds

RATE = "algorithm.learning_rate"
POLE = {
    "env": {"id": "gym/CartPole-v1", "levels": "0-99", "max_episode_steps": 30},
    "algorithm": {"name": "ppo", "envs": 2, "rollout": 16, "epochs": 1, "minibatches": 1},
    "network": {"name": "mlp", "hidden": 8},
    "resources": {"device": "cpu", "threads": 1},
    "steps": 128,
}
SEARCH = POLE | {
    "kind": "tune",
    "search": {f"{RATE}.start": {"low": 1e-3, "high": 0.3, "log": True}},
    "algorithm": POLE["algorithm"] | {"learning_rate": {"start": 1e-3, "end": 0}},
    "trials": 5,
    "checks": 3,
    "parallel": 1,
    "validation": {"levels": "100-103"},
}
MAZE = {"kind": "tune", "env": "procgen/maze", "search": {RATE: [1e-3, 1e-4]}}
IDEA = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, shape, width=2):
        assert width != 5, "five is unlucky"
        super().__init__(shape[-1], width)

    def forward(self, x):
        return super().forward(x.flatten(1))
"""


@pytest.fixture
def runner(tmp_path):
    with SerialRunner.open(Home(tmp_path / "home")) as opened:
        yield opened


def run(runner, job, **options):
    return runner.run(job, lambda status: None, **options)


def outcome(status):
    return [replace(trial, job=None) for trial in status.trials]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("search")


@pytest.fixture(scope="module")
def search(home):
    return run_serial(SEARCH | {"name": "<b>search"}, home)


def test_poor_trials_stop_early_and_the_best_has_the_whole_budget(search):
    assert (search.state, search.tasks, search.tasks_done) == ("succeeded", 5, 5)
    assert {trial.state for trial in search.trials} == {"complete", "pruned"}
    jobs = {job.id: job for job in search.jobs}
    for trial in search.trials:
        assert trial.checks == [32, 64, 128][: len(trial.scores)]
        assert trial.steps == trial.checks[-1] == jobs[trial.job].steps
        assert (trial.state == "complete") == (trial.steps == 128)
        assert [(s.split, s.mean) for s in jobs[trial.job].scores] == [
            ("validation", score) for score in trial.scores
        ]
    assert search.steps == sum(trial.steps for trial in search.trials) < search.budget == 5 * 128
    assert search.mean_return == max(trial.score for trial in search.trials)


def test_the_best_spec_runs_anywhere_and_gives_the_best_trials_bits(tmp_path):
    env = POLE["env"] | {"id": "procgen/bigfish"}
    small = {"env": env, "network": POLE["network"] | {"pool": 4}, "trials": 1, "checks": 2}
    search = run_serial(SEARCH | small, tmp_path / "one home")
    assert load_spec(Path(search.best_spec)).seed == 0  # and so it does not share their luck
    again = run_serial(load_spec(Path(search.best_spec), {"seed": 1000}), tmp_path)
    (best,) = (job for job in search.jobs if job.id == search.best_trial.job)
    assert weights(again.policy) == weights(best.policy)  # though that one stopped at each check
    for policy in (again.policy, best.policy):
        assert load_policy(policy).metadata["trained_levels"] == {"procgen/bigfish": "0-103"}
    test = {"kind": "evaluate", "policy": again.policy, "env": env | {"levels": "103-104"}}
    assert [each.held_out for each in run_serial(test, tmp_path).results] == [False, True]
    with pytest.raises(SpecError, match="103-103 are trained on, or were tuned on"):
        load_spec(Path(search.best_spec), {"evaluation.suites.test.levels": "103-104"})


def test_trials_are_shown_everywhere(search, home, tmp_path):
    best, job = search.best_trial, JobFolder(search.folder)
    job.download(tmp_path / "copy")
    copy = JobFolder(tmp_path / "copy")
    assert Path(copy.status().best_spec).read_text() == Path(search.best_spec).read_text()
    frame = copy.trials()
    assert frame[f"{RATE}.start"].tolist() == [t.values[f"{RATE}.start"] for t in search.trials]
    assert frame[frame["best"]]["trial"].tolist() == [best.number]
    assert len(job.member(best.job).trials()) == 0
    assert f"trial {best.number}, with {RATE}.start=" in succeeds("status", job.id, "--home", home)
    document = json.loads(succeeds("status", job.id, "--home", home, "--json"))
    assert [each["best"] for each in document["trials"]] == frame["best"].tolist()
    assert "take no test" in refusal("compare", job.id, "--home", home)
    assert "are no test" in refusal("compare", best.job, "--home", home)
    assert load_runs(home=home).empty and len(load_runs(job)) == 5
    assert f" {search.method} " in succeeds("jobs", "--home", home)
    page = copy.report(tmp_path / "report.html").read_text()
    assert f"The best is trial {best.number}" in page and "<b>search" not in page
    assert page.count('class="badge pruned"') == (frame["state"] == "pruned").sum()


def run_one_task(runner, job):
    with patch.object(runner.lifecycle, "end", wraps=runner.lifecycle.end) as end:
        run(runner, job, should_stop=lambda: end.called)


class Killed(BaseException):
    pass


def test_a_search_is_the_same_after_cancels_an_import_and_kills(search, tmp_path):
    kills = 0
    with SerialRunner.open(Home(tmp_path / "home")) as runner:
        job = runner.submit(SEARCH)
        for _ in range(5):  # before a trial's training, its validation and its verdict
            attempt = runner.lifecycle.start(runner._next_task(runner.lifecycle.job(job)))
            runner.lifecycle.cancel(job)
            runner.lifecycle.end(attempt, Ending("stopped"))
            assert runner.status(job).state == "cancelled"
            runner.resume(job, {})
            run_one_task(runner, job)
        runner.lifecycle.cancel(job)
        JobFolder(runner.status(job).folder).download(tmp_path / "copy", checkpoints=True)
    job = import_job(tmp_path / "copy", home=tmp_path / "other", new_id=True).id
    with SerialRunner.open(Home(tmp_path / "other")) as runner:
        runner.resume(job, {})
    while True:
        with SerialRunner.open(Home(tmp_path / "other")) as runner:
            end, spared = runner.lifecycle._end, iter(range(5, -1, -1))

            def dying(*arguments, end=end, spared=spared, store=runner.lifecycle.store):
                with store.transaction():  # its files are written, and its rows are lost
                    end(*arguments)
                    if not next(spared):
                        raise Killed

            runner.lifecycle._end = dying
            try:
                status = run(runner, job)
                break
            except Killed:
                kills += 1
    assert kills > 2 and outcome(status) == outcome(search)


def test_a_job_that_is_imported_before_it_has_its_values_still_takes_them(runner, tmp_path):
    later = POLE | {"algorithm": SEARCH["algorithm"], "tuned_by": "$search"}
    jobs = {"search": SEARCH | {"trials": 1}, "tuned": later}
    pipeline = runner.lifecycle.job(runner.submit({"jobs": jobs}))
    search, tuned = pipeline.children()
    (values,) = (trial.values for trial in run(runner, search.id).trials)
    runner.lifecycle.start(runner._next_task(tuned))
    open_job(pipeline.id, runner.lifecycle.store.home).download(tmp_path / "copy")
    import_job(tmp_path / "copy", home=tmp_path / "other")
    with SerialRunner.open(Home(tmp_path / "other")) as other:
        other.resume(pipeline.id, {})
        assert run(other, pipeline.id).state == "succeeded"
        spec = other.lifecycle.job(tuned.id).spec
    assert not spec.tuned_by and spec.algorithm.learning_rate.start == values[f"{RATE}.start"]


def test_a_run_with_the_seed_and_game_of_its_search_is_warned_of(runner):
    tuned = POLE | {"algorithm": SEARCH["algorithm"], "tuned_by": "$a", "steps": 32}
    search = SEARCH | {"trials": 1, "steps": 32, "seed": 1}
    jobs = {"a": search, "b": tuned | {"matrix": {"seed": [0, 1]}}}
    _, *runs = run(runner, runner.submit({"jobs": jobs})).jobs
    assert ["best trial's luck" in str(job.warnings) for job in runs] == [False, True]


def test_a_tuned_job_is_the_method_that_its_search_tuned():
    search = MAZE | {"matrix": {"algorithm": ["ppo", "appo"], "steps": ["1M"], "trials": [3]}}
    tuned = {"env": "procgen/heist", "algorithm": "ppo", "tuned_by": "$a", "steps": "2M"}
    jobs = load_spec({"jobs": {"a": search, "b": tuned | {"matrix": {"seed": [1]}}}}).jobs
    for name, job in (("ppo", jobs["b.1"]), ("appo", jobs["b.2"])):
        assert name in job.method.split() and (job.algorithm.name, job.steps) == (name, 2 * 10**6)


def test_a_range_of_time_limits_is_in_minutes():
    spec = load_spec(MAZE | {"search": {"time_limit": {"low": "1m", "high": "1h", "step": "1m"}}})
    found = spec.search["time_limit"]
    assert (found.low, found.high, found.step) == (60, 3600, 60)


def test_a_search_goes_on_with_more_trials_and_no_other_change(runner):
    first = run(runner, runner.submit(SEARCH | {"trials": 1, "checks": 1}))
    with pytest.raises(BadInput, match=r"raise what stopped it: trials \(1\)"):
        runner.resume(first.id, {})
    with pytest.raises(SpecError, match="steps: cannot change"):
        runner.resume(first.id, {"steps": 256})
    runner.resume(first.id, {"trials": 2})
    second = run(runner, first.id)
    assert second.trials[0] == first.trials[0] and second.tasks_done == 2


def test_diverged_and_refused_trials_leave_the_search_to_the_others(runner):
    status = run(runner, runner.submit(SEARCH | {"search": {RATE: [1e30, 1e-3, -1]}, "checks": 1}))
    states = {trial.values[RATE]: trial for trial in status.trials}
    assert (status.state, status.best_trial) == ("succeeded", states[1e-3])
    assert states[-1].state == "refused" and "negative" in states[-1].error
    assert states[1e30].state == "failed" and "NaN" in states[1e30].error
    assert any("with -1 may be refused" in warning for warning in status.warnings)
    assert any("no other values are left" in warning for warning in status.warnings)


def test_a_search_fails_if_no_trial_ends_and_so_does_a_job_that_needs_it(runner):
    jobs = {"a": SEARCH | {"search": {RATE: [1e30]}}, "b": POLE | {"tuned_by": "$a"}}
    search, tuned = run(runner, runner.submit({"jobs": jobs})).jobs
    assert search.state == tuned.state == "failed" and "no trial got to its end" in search.error


def test_a_later_job_takes_the_options_of_users_code(runner, tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    own = {"network": "idea:Net", "steps": 32}
    space = {"network.width": [5, 3], "algorithm.envs": [6]}
    jobs = {
        "search": SEARCH | own | {"search": space},
        "tuned": POLE | own | {"tuned_by": "$search", "matrix": {"env.id": ["gym/Acrobot-v1"]}},
    }
    path = write_spec(tmp_path, {"jobs": jobs})
    pipeline = runner.submit(load_spec(path))
    runner.lifecycle.cancel(pipeline)
    runner.resume(pipeline, {})
    search, tuned = (status := run(runner, pipeline)).jobs
    assert status.state == "succeeded" and status.steps == search.steps + tuned.steps == 2 * 96
    assert "five is unlucky" in next(t.error for t in search.trials if t.state == "refused")
    stored = JobFolder(tuned.folder).read("spec.json")
    for spec in (json.loads(stored), load_spec(Path(search.best_spec)).to_dict()):
        assert spec["network"]["width"] == 3 and spec["resources"]["shard_size"] == 3
        assert spec["tuned_on"] == [{"game": "gym/CartPole-v1", "levels": "100-103"}]
    assert load_runs(home=tmp_path / "home")["job"].tolist() == [tuned.id]
    assert "idea" not in sys.modules
    assert len(succeeds("jobs", "--home", tmp_path / "home").splitlines()[1:]) == 1
    JobFolder(status.folder).download(tmp_path / "copy")
    copy = import_job(tmp_path / "copy", home=tmp_path / "other")
    assert copy.trials()["best"].sum() == 1 and set(copy.metrics()["job"]) == {tuned.id}
    delete_jobs(runner.lifecycle.store, [pipeline])
    assert not runner.lifecycle.store.jobs("NOT deleted")


def simulated(spec, curves, rng):
    """The trials of a search whose trainings end in any order. `curves` has each one's scores."""
    search = Search()
    while True:
        search = search.judged(spec)
        while search.has_room(spec):
            search.trials.append(Trial(len(search.trials) + 1, {}, "running"))
        if not (running := [trial for trial in search.trials if trial.state == "running"]):
            return search.trials
        assert len(running) <= spec.parallel
        trial = rng.choice(running)
        scores = curves[trial.number - 1][: len(trial.scores) + 1]
        state = "complete" if len(scores) == spec.checks else "waiting"
        changes = {"state": state, "scores": scores, "training_returns": [0] * len(scores)}
        search.trials[trial.number - 1] = replace(trial, **changes)


@pytest.mark.parametrize("count", [1, 2, 11, 16, 40])
def test_halving_is_that_of_a_naive_version_in_whatever_order_trials_end(count):
    spec, rng = load_spec(MAZE | {"trials": count}), random.Random(count)
    for _ in range(10):
        curves = [[check + rng.randrange(4) / 4 for check in range(4)] for _ in range(count)]
        left, reached = list(range(count)), [1] * count
        for check in range(3):
            left = sorted(left, key=lambda n: (-curves[n][check], n))[: math.ceil(len(left) / 2)]
            reached = [checks + (n in left) for n, checks in enumerate(reached)]
        trials = simulated(spec, curves, rng)
        assert len(trials) == count and {t.state for t in trials} <= {"complete", "pruned"}
        assert count > 16 or [len(trial.scores) for trial in trials] == reached


def test_no_check_comes_before_an_agent_learns():
    spec = load_spec(MAZE | {"env": "gym/CartPole-v1", "algorithm": "dqn", "steps": 4096})
    assert spec.checks_of(spec)[0] < spec.algorithm.steps_before_learning <= spec.next_stop(spec, 0)


def test_a_fork_of_a_pruned_trial_trains_to_its_end(search, home, tmp_path):
    pruned = next(trial for trial in search.trials if trial.state == "pruned")
    fork = fork_job(pruned.job, {"stop_at": None}, home=shutil.copytree(home, tmp_path / "home"))
    with SerialRunner.open(Home(tmp_path / "home")) as runner:
        assert run(runner, fork.id).scores[-1].steps == 128


def test_of_equal_scores_the_lower_training_return_stops():
    trials = [Trial(n, {}, "waiting", scores=[9.7], training_returns=[n]) for n in (1, 2)]
    judged = Search(trials).judged(load_spec(MAZE | {"trials": 2}))
    assert [trial.state for trial in judged.trials] == ["pruned", "running"]


def test_a_pruned_trial_goes_on_if_the_complete_ones_end_below_it():
    spec = load_spec(MAZE | {"trials": 2, "checks": 2})
    for final, state in ((3, "complete"), (6, "pruned")):
        assert simulated(spec, [[9, final], [5, 7]], random.Random(0))[1].state == state


def test_proposals_close_in_on_the_best_and_leave_what_diverges():
    spec, trials = load_spec(MAZE | {"search": {RATE: {"low": 0, "high": 1}}}), []
    for number in range(1, 31):
        rate = (values := Study(spec, trials).propose())[RATE]
        state = "failed" if rate > 0.5 else "complete"
        trials.append(Trial(number, values, state, scores=[-abs(rate - 0.2)]))
    assert sum(abs(trial.values[RATE] - 0.2) < 0.1 for trial in trials[15:]) > 6  # 3 by chance


def test_default_validation_levels_are_apart_and_leave_the_tests_sample_alone():
    from levelfleet.jobs.evaluate.planning import levels_to_play

    spec = load_spec(MAZE | {"evaluation": {"suites": {"a": {"levels": [MAX_LEVEL]}}}})
    assert spec.validation.levels == LevelSet.parse(range(MAX_LEVEL - 200, MAX_LEVEL))
    seen = spec.env.levels, spec.trained_levels(load_spec)[spec.env.id]
    all_levels = LevelSet.parse("all")
    plain, tuned = (levels_to_play(spec.env, all_levels, each, spec.evaluation, 0) for each in seen)
    assert plain == tuned and not set(tuned) & set(spec.validation.levels)
    assert len(load_spec(MAZE | {"env": "atari/pong"}).validation.levels) == 20


def test_trials_take_the_same_test_whatever_they_change_of_the_env():
    from levelfleet.jobs.train.tuned import as_written, resolve_with

    spec = load_spec(MAZE | {"search": {"env.mode": ["hard"], "env.frame_stack": [2]}})
    values = {"env.mode": "hard", "env.frame_stack": 2}
    trial = resolve_with(spec.trial_fields(as_written(spec)), values)
    (suite,) = trial.evaluation.suites.values()
    assert (trial.env.mode, str(trial.env.levels)) == ("hard", "0-499")
    assert (suite.env.mode, suite.env.frame_stack) == ("easy", 2)


def test_a_search_on_several_games_keeps_the_levels_of_each_out():
    games = ["procgen/heist", "procgen/maze"]
    spec = load_spec(MAZE | {"env": games, "validation": {"levels": "200-209"}})
    assert spec.trained_levels(load_spec) == dict.fromkeys(games, LevelSet.parse("0-209"))


def test_a_resolved_spec_reads_back_and_takes_changes():
    from levelfleet.jobs.train.tuned import as_written

    space = {"algorithm": {"gamma": {"low": 0, "high": 1}, "rollout": {"low": 1e1, "high": "1k"}}}
    spec = load_spec(MAZE | {"search": space}, ["search.algorithm.gamma.low=0.5"])
    assert [(each.low, each.whole) for each in spec.search.values()] == [(0.5, False), (10, True)]
    assert load_spec(yaml.safe_load(yaml.safe_dump(spec.to_dict()))) == spec
    written = as_written(load_spec(spec, {"steps": "1M"}))
    assert written["steps"] == 10**6 and "algorithm" not in written


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"search": None}, "search: must map"),
        ({"search": {"algorithm.lr": [1]}}, "all 1 trials.*did you mean 'learning_rate'"),
        ({"search": {"algorithm.gamma": {"low": 2, "high": 3}}}, "refused; algorithm.gamma"),
        ({"search": {"algoritm.gamma": [1]}}, "did you mean 'algorithm'"),
        ({"search": {"lr": [1]}}, "did you mean 'algorithm.learning_rate'"),
        ({"search": {RATE: {"values": [1]}}}, "values: unknown key; give a list of choices"),
        ({"kind": None}, "search: unknown key; it needs kind: tune"),
        ({"matrix": {RATE: [0.1, 0.2]}}, f"the matrix sets {RATE} too"),
        ({"search": {"sampler": ["plr"]}, "matrix": {"sampler": ["uniform"]}}, "sampler.name too"),
        ({"search": {RATE: 0.1}}, "give a list of choices"),
        ({"search": {RATE: [0.1, 0.1]}}, "twice"),
        ({"search": {RATE: {"min": 0, "max": 1}}}, "min: unknown key"),
        ({"search": {RATE: {"low": 1, "high": 0}}}, "high: must be above"),
        ({"search": {RATE: {"low": 0, "high": 1, "log": True}}}, "low: must be above 0"),
        ({"search": {"algorithm.epochs": {"low": 1, "high": 2.5}}}, "takes whole numbers"),
        ({"search": {"seed": [1, 2]}}, "use a matrix"),
        ({"search": {"env.id": ["procgen/heist"]}}, "use a matrix"),
        ({"validation": {"levels": "150-250"}}, "150-199 are trained on"),
        ({"validation": {"levels": "all"}}, "name levels"),
        ({"validation": {"levels": [900]}, "phases": [{"at": 9, "env": {"levels": [900]}}]}, "900"),
        (
            {"validation": {"levels": [300]}, "evaluation": {"suites": {"a": {"levels": [300]}}}},
            "played by the suite a",
        ),
        ({"stop_at": 5}, "is for kind: train"),
    ],
)
def test_a_wrong_search_is_refused(changes, words):
    with pytest.raises(SpecError, match=words):
        load_spec(MAZE | changes)


@pytest.mark.parametrize(
    ("tuned", "words"),
    [
        ({"algorithm": "dqn"}, "b.tuned_by: its values do not fit"),
        ({"evaluation": {"suites": {"test": {"levels": "300-400"}}}}, "300-309 are trained on, or"),
        ({"matrix": {"algorithm.clip_range": [0.2, 0.3]}}, "would replace the matrix's"),
        ({"kind": "experts"}, "tuned_by: as written, this is for kind: train"),
    ],
)
def test_a_job_that_cannot_use_a_search_is_refused_before_it(tuned, words):
    search = MAZE | {"search": {"algorithm.clip_range": [0.1]}, "validation": {"levels": "300-309"}}
    with pytest.raises(SpecError, match=words):
        load_spec({"jobs": {"a": search, "b": {"env": "procgen/maze", "tuned_by": "$a"} | tuned}})


def test_only_a_worker_imports_optuna(tmp_path):
    program = f"""
import sys
from levelfleet import Client, load_spec
import levelfleet.jobs.tune.kind
load_spec({MAZE!r})
assert not {{"optuna", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)

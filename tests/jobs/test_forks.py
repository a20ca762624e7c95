"""A fork goes on as its parent did, and `init_from` starts from any policy that is kept."""

import json
import shutil
from pathlib import Path

import pytest

from levelfleet import BadInput, JobFolder, fork_job, load_policy, open_job, run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator.deleting import delete_jobs, remove
from levelfleet.coordinator.forking import spec_of_fork
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.spec.job import load_spec
from levelfleet.store.home import Home
from levelfleet.store.inputs import spec_of_upload, store_upload
from levelfleet.training.task import Task
from tests.cluster.helpers import outcome_in
from tests.commands import attempt, refusal, succeeds
from tests.helpers import AGENTS, assert_same_arrays
from tests.ideas import SPEC, UPDATE, versions_run, write_idea

ENV = {"id": "procgen/maze", "levels": "0-2", "max_episode_steps": 6}
PPO = {"envs": 2, "rollout": 8, "epochs": 1, "minibatches": 1}
PLAIN = {
    "name": "maze",
    "env": ENV,
    "algorithm": PPO | {"learning_rate": {"start": 1e-2, "end": 0}},
    "network": {"name": "mlp", "hidden": 4, "layers": 1, "pool": 8},
    "resources": {"device": "cpu", "threads": 1},
    "steps": 96,
    "milestones": [30],
}
SCORED = PLAIN | {"evaluation": {"every": 48, "sample": 1}, "milestones": [32, 64]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with SerialRunner.open(Home(home := tmp_path_factory.mktemp("parent"))) as runner:
        return home, train(runner, SCORED).id


@pytest.fixture
def home(stored, tmp_path):
    return shutil.copytree(stored[0], tmp_path / "home")


@pytest.fixture
def runner(home):
    with SerialRunner.open(Home(home)) as opened:
        yield opened


@pytest.fixture
def parent(stored, runner):
    return runner.status(stored[1])


def run(runner, job_id):
    status = runner.run(job_id, lambda status: None)
    assert status.state == "succeeded", status.error
    return status


def train(runner, spec):
    return run(runner, runner.submit(spec))


def fork(runner, job, steps=None, changes=None):
    spec = spec_of_fork(runner.lifecycle.job(job.id), changes or {})
    return runner.status(runner.lifecycle.fork(job.id, steps, spec))


def policy(job):
    return Path(job.policy).read_bytes()


def weights_in(path):
    return POLICY_FORMAT.loads(Path(path).read_bytes())[1]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("steps", [32, None])
def test_an_unchanged_fork_ends_as_its_parent_did(runner, parent, steps):
    before = contents(parent.folder)
    queued, at = fork(runner, parent, steps), steps or 96
    assert queued.steps == at and queued.forked_from == f"{parent.id}@{at}"
    assert queued.scores == [score for score in parent.scores if score.steps <= at]
    assert load_policy(queued.policy).metadata["steps"] == at
    assert JobFolder(queued.folder).metrics()["steps"].max() == at

    ended = run(runner, queued.id)
    assert policy(ended) == policy(parent) and ended.scores == parent.scores
    assert outcome_in(ended.folder)[1] == outcome_in(parent.folder)[1]
    assert JobFolder(ended.folder).results().equals(JobFolder(parent.folder).results())
    assert not ended.changes and not ended.warnings and contents(parent.folder) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": PPO | {"overlap": True, "rnd": {}}, "sampler": "plr"},
        {"env": ENV | {"id": ["procgen/maze", "procgen/heist"]}},
        {"phases": [{"at": 64, "env": {"levels": "5-6"}}], "algorithm": PPO | {"name": "daac"}},
    ],
)
def test_a_milestone_holds_the_state_of_parts_samplers_games_and_phases(runner, changes):
    parent = train(runner, PLAIN | changes)
    assert policy(run(runner, fork(runner, parent, 30).id)) == policy(parent)


def test_a_fork_takes_the_experience_of_a_stop_and_says_when_there_is_none(runner):
    ppg = PLAIN | {"algorithm": PPO | {"name": "ppg", "policy_updates": 4, "aux_epochs": 1}}
    whole, half = train(runner, ppg), train(runner, ppg | {"steps": 48})
    assert_same_arrays(
        weights_in(run(runner, fork(runner, half, None, {"steps": 96}).id).policy),
        weights_in(whole.policy),
    )
    assert "saves experience only at a stop" in fork(runner, whole, 32).warnings[0]


def test_changes_hold_from_the_fork_and_its_recipe_tells(runner, parent):
    def recipe(job):
        return json.loads(Path(job.folder, "summary.json").read_text())["recipe"]

    steep = run(runner, fork(runner, parent, 32, {"algorithm.entropy": 0.5}).id)
    assert steep.changes == ["algorithm.entropy from 0.01 to 0.5 at step 32"]
    seeds = [run(runner, fork(runner, parent, 32, {"seed": seed}).id) for seed in (1, 2)]
    assert [job.name for job in (steep, *seeds)] == ["maze-fork", "maze-fork-2", "maze-fork-3"]
    assert len({outcome_in(job.folder)[1][-1][-1] for job in (parent, steep, *seeds)}) == 4
    assert recipe(parent) != recipe(seeds[0]) == recipe(seeds[1]) != recipe(steep)

    runner.resume(steep.id, {"steps": 112, "algorithm.entropy": 0.1})
    again = fork(runner, run(runner, steep.id), 32)
    assert "algorithm.entropy from 0.5 to 0.1 at step 32" in again.changes
    assert any("entropy from 0.5 to 0.1 at step 96" in warning for warning in again.warnings)


def test_a_fork_can_go_on_in_a_new_phase(runner, parent):
    phases = {"phases": [{"at": 32, "env": {"levels": "8-9"}}]}
    ended = run(runner, fork(runner, parent, 32, phases).id)
    assert load_policy(ended.policy).metadata["trained_levels"] == {"procgen/maze": "0-2,8-9"}


@pytest.mark.parametrize(
    ("steps", "changes", "message"),
    [
        (1000, {}, "no checkpoint of step 1,008; those kept are 32, 64, 96$"),
        (48, {}, r"those kept are 32, 64, 96\. There is only a policy.* init_from: j\w+@48"),
        (32, {"network.hidden": 8}, "^network.hidden: cannot change"),
        (32, {"env.levels": "0-9"}, "^env.levels: cannot change"),
        (32, {"algorithm.envs": 4}, "^algorithm.envs: cannot change"),
        (32, {"code": "idea.py"}, "^code: "),
        (32, {"algorithm.entrpy": 1}, "algorithm.entrpy"),
        (64, {"stop_at": 16}, "^stop_at: must be at least the 64"),
        (None, {"seed": 1}, "^seed: would have no effect, as training ends at step 96"),
        (None, {"algorithm.entropy": 0.5}, "^algorithm.entropy: would have no .* raise steps"),
        (96, {"steps": 32}, "^steps: must be at least the 96"),
        (
            96,
            {"phases": [{"at": 32, "env": {"levels": "8-9"}}]},
            "^phases: only those from step 96",
        ),
    ],
)
def test_what_cannot_be_forked_is_refused_and_leaves_nothing(
    runner, parent, steps, changes, message
):
    with pytest.raises(BadInput, match=message):
        fork(runner, parent, steps, changes)
    assert [job.id for job in runner.lifecycle.store.jobs("1")] == [parent.id]
    assert [path.name for path in Path(parent.folder).parent.iterdir()] == [parent.id]


def test_a_damaged_checkpoint_is_named(runner, parent):
    runner.lifecycle.job(parent.id).task_folder().checkpoint(32).write_bytes(b"half")
    with pytest.raises(BadInput, match=r"checkpoint of step 32 of job .* not a whole"):
        fork(runner, parent, 32)


def test_a_fork_outlives_its_ancestors_and_knows_their_levels(runner, parent):
    tuned = train(runner, PLAIN | {"env": ENV | {"levels": [7]}, "init_from": parent.id})
    expected, queued = policy(tuned), fork(runner, tuned, 32)
    for job in (tuned, parent):
        remove(runner.lifecycle.store.home, delete_jobs(runner.lifecycle.store, [job.id]))
    ended = run(runner, queued.id)
    assert policy(ended) == expected
    test = {"kind": "evaluate", "env": ENV | {"levels": [1]}, "policy": ended.id, "held_out": True}
    with pytest.raises(BadInput, match="levels 1-1 are trained on"):
        runner.submit(test)


def test_a_fork_of_a_running_job_makes_the_scores_that_were_still_to_come(runner, parent):
    def stop(status):
        reached.append(status.steps)

    reached, job_id = [0], runner.submit(SCORED)
    stopped = runner.run(job_id, stop, lambda: reached[-1] >= 48)
    assert not stopped.done and not stopped.scores
    assert run(runner, fork(runner, stopped, 32).id).scores == parent.scores


def test_a_fork_keeps_its_parents_code(runner, tmp_path):
    parent = train(runner, write_idea(tmp_path / "idea", 1, SPEC | {"milestones": [UPDATE]}))
    write_idea(tmp_path / "idea", 2)
    queued = fork(runner, parent, UPDATE)
    remove(runner.lifecycle.store.home, delete_jobs(runner.lifecycle.store, [parent.id]))
    assert versions_run(JobFolder(run(runner, queued.id).folder)) == {1}


def test_without_the_envs_state_forks_warn_and_retrace_only_each_other(runner):
    pole = PLAIN | {"env": "gym/CartPole-v1", "network": {"name": "mlp", "hidden": 4}}
    parent = train(runner, pole | {"steps": 48})
    one, other = (run(runner, fork(runner, parent, 32).id) for _ in range(2))
    assert policy(one) == policy(other) != policy(parent)
    assert len(one.warnings) == 1 and "will not end with its parent's weights" in one.warnings[0]

    assert not fork(runner, parent, None, {"steps": 64}).warnings  # a resume would do the same
    runner.resume(parent.id, {"steps": 64})
    assert fork(runner, parent).warnings == one.warnings  # it may be past its checkpoint by now


def test_a_fork_that_does_not_train_is_scored_by_its_own_evaluation(runner, parent):
    ended = run(runner, fork(runner, parent, None, {"evaluation.sample": 2}).id)
    assert {(s.steps, s.episodes) for s in ended.scores} == {(32, 1), (48, 1), (64, 1), (96, 2)}


def test_a_fork_says_if_stop_at_holds_it_back(runner, parent):
    [warning] = fork(runner, parent, 32, {"stop_at": 32}).warnings
    assert "--set stop_at=null" in warning


def test_the_newest_policy_is_offered_in_place_of_a_pruned_checkpoint(home):
    job = run_serial(PLAIN | {"steps": 48}, home)
    open_job(job.id, home).prune(yes=True)
    with pytest.raises(BadInput, match=f"48, as it was pruned; .* init_from: {job.id} starts"):
        fork_job(job.id, home=home)
    heir = run_serial(PLAIN | {"steps": 16, "milestones": [], "init_from": f"{job.id}@48"}, home)
    assert Path(heir.folder, "initial.safetensors").read_bytes() == policy(job)


def test_experts_fork_level_by_level_and_other_kinds_do_not(runner):
    experts = PLAIN | {"kind": "experts", "algorithm": PPO | {"name": "ppo"}, "steps": 16}
    parent, whole = (train(runner, experts | {"steps": steps}) for steps in (16, 32))
    ended = run(runner, fork(runner, parent, None, {"steps": 32}).id)
    assert ended.forked_from == parent.id and ended.steps == whole.steps
    for ours, theirs in zip(ended.experts, whole.experts, strict=True):
        assert_same_arrays(weights_in(ours.policy), weights_in(theirs.policy))
    with pytest.raises(BadInput, match="has experts"):
        fork(runner, parent, 16)
    with pytest.raises(BadInput, match="of kind evaluate; only train and experts"):
        fork(runner, train(runner, {"kind": "evaluate", "env": ENV, "policy": "random"}))


def test_the_command_needs_no_cluster(stored, home):
    outcome = attempt("fork", "maze@32", "--set", "name=a@b", "--home", home)
    job_id = outcome.out.strip()
    assert f"run --resume {job_id}" in outcome.err
    assert fork_job("a@b", home=home).status().forked_from == f"{job_id}@32"
    shown = succeeds("run", "--serial", "--resume", job_id, "--home", home)
    assert f"{stored[1]}@32" in shown
    assert policy(open_job(job_id, home).status()) == policy(open_job("maze", home).status())
    for source, message in {"maze@0": "above 0", "maze@x": "the step", "no@3": "no job"}.items():
        assert message in refusal("fork", source, "--home", home)


def test_init_from_takes_a_step_or_a_file_with_the_levels_that_it_has_seen(
    runner, parent, tmp_path
):
    kept = runner.lifecycle.job(parent.id).task_folder().kept_policy(48)
    file = shutil.copy(kept, tmp_path / "Mine.safetensors")
    spec = PLAIN | {"env": ENV | {"levels": [7]}, "steps": 16}
    jobs = [train(runner, spec | {"init_from": source}) for source in ("maze@40", str(file))]
    assert policy(jobs[0]) != policy(train(runner, spec | {"init_from": parent.id}))
    assert_same_arrays(*(weights_in(job.policy) for job in jobs))
    for job in jobs:
        assert Path(job.folder, "initial.safetensors").read_bytes() == kept.read_bytes()
        assert load_policy(job.policy).metadata["trained_levels"] == {"procgen/maze": "0-2,7"}

    seen = {"suites": {"test": {"env": {"levels": [1]}, "held_out": True}}}
    experts = {"kind": "experts", "algorithm": PPO | {"name": "ppo"}}
    for changes, message in [
        ({"evaluation": seen}, "levels 1-1 are trained on"),
        (
            {"network": PLAIN["network"] | {"hidden": 8}},
            "init_from: that file has network.hidden: 4",
        ),
        ({"init_from": f"{parent.id}@500"}, "init_from: .* those kept are 32, 48, 64, 96"),
        ({"init_from": "random"}, "init_from: 'random' is not a policy"),
        ({"init_from": "none.safetensors"}, "init_from: there is no file"),
        (experts, "init_from: as written, this is for kind: train"),
    ]:
        with pytest.raises(BadInput, match=message):
            runner.submit(spec | {"init_from": str(file)} | changes)


def test_a_pipeline_starts_a_job_from_anothers_milestone(runner):
    def study(steps):
        return {"jobs": {"first": PLAIN | {"steps": 48}, "next": PLAIN | {"init_from": steps}}}

    with pytest.raises(BadInput, match="keeps no policy of step 16"):
        runner.submit(study("$first@16"))
    started = Path(train(runner, study("$first@30")).jobs[1].folder, "initial.safetensors")
    assert load_policy(started).metadata["steps"] == 32


@pytest.mark.parametrize("name", sorted(AGENTS.keys() - {"bc", "search"} | {"ppo_diayn"}))
def test_the_policy_file_of_each_agent_fits_a_job_like_its_own(tmp_path, name):
    spec = load_spec({"env": "gym/CartPole-v1", "algorithm": name})
    upload = store_upload(tmp_path, Task(spec).policy_file({}, 1))
    started = load_spec(spec, {"init_from": upload})
    assert started.check_sources(lambda source: spec_of_upload(tmp_path, source)) == []

"""Tags, renaming, and what `jobs` shows. Work is counted, so that large homes stay quick."""

import json
import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from levelfleet import (
    BadInput,
    SpecError,
    fork_job,
    import_job,
    list_jobs,
    load_spec,
    open_job,
    run_serial,
)
from levelfleet.client.serial import SerialRunner
from levelfleet.coordinator import views
from levelfleet.coordinator.bulletin import Bulletin, read_bulletin
from levelfleet.coordinator.deleting import delete_jobs, finish_removing
from levelfleet.core.settings import Settings
from levelfleet.store.home import Home
from levelfleet.store.jobs import Store
from levelfleet.web.live.contents import overview
from levelfleet.web.rendering import render
from tests.commands import attempt, refusal, succeeds
from tests.fleet import EXPERTS, Cluster
from tests.store.test_naming import QUICK


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    home = tmp_path_factory.mktemp("listed")
    run_serial(QUICK | {"name": "lone", "method": "ours", "tags": ["paper", "v1"]}, home)
    play = {"kind": "evaluate", "env": QUICK["env"], "episodes": 1}
    run_serial(play | {"name": "scored", "policy": "lone"}, home)
    sweep = {
        "name": "sweep",
        "tags": "paper",
        "matrix": {"env.id": ["gym/CartPole-v1", "gym/Acrobot-v1"]},
    }
    run_serial(QUICK | sweep, home)
    with SerialRunner.open(Home(home)) as runner:
        jobs = {"base": QUICK, "test": play | {"policy": "$base", "tags": "late"}}
        runner.submit({"name": "waiting", "jobs": jobs})
    return home


@pytest.fixture
def home(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "home")


def shown(home, *flags):
    header, *rows = succeeds("jobs", "--home", home, *flags).splitlines()
    return [row[header.index("NAME") :] for row in rows]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", "lone;scored;sweep;waiting"),
        ("--state queued --unfold", "waiting;base;test"),
        ("--state queued,failed", "waiting"),
        ("--tag paper --unfold", "lone;sweep;sweep CartPole-v1;sweep Acrobot-v1"),
        ("--tag paper --tag v1", "lone"),
        ("--tag late", "test"),
        ("--game acrobot-v1", "sweep Acrobot-v1"),
        ("--game gym/Acrobot-v1 --game CartPole-v1 --tag paper", "lone;sweep"),
        ("--method ours", "lone;scored"),
        ("--method base", "waiting"),
        ("--game maze", ""),
    ],
)
def test_a_pipeline_that_fits_the_filters_as_a_whole_is_one_row(stored, flags, names):
    assert ";".join(shown(stored, *flags.split())) == names


def test_json_and_python_list_every_job_that_fits(stored):
    listed = json.loads(succeeds("jobs", "--home", stored, "--json"))
    assert [job["id"] for job in listed] == [job.id for job in list_jobs(stored)]
    assert len(listed) == 8 and not {"jobs", "scores"} & listed[0].keys()
    lone, scored = list_jobs(stored, method="ours", state=["succeeded"], game="CartPole-v1")
    assert lone.tags == ["paper", "v1"] and lone.games == ["gym/CartPole-v1"]
    assert scored.method == json.loads(Path(scored.folder, "summary.json").read_text())["method"]
    with pytest.raises(BadInput, match="did you mean 'cancelled'"):
        list_jobs(stored, state="canceled")


def test_a_row_has_dates_and_sums_up_a_pipeline(stored):
    outcome, (sweep, *_) = attempt("jobs", "--home", stored), list_jobs(stored, method="sweep")
    (row,) = (line for line in outcome.out.splitlines() if sweep.id in line)
    for moment in (sweep.submitted_at, sweep.finished_at):
        assert time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) in row
    assert "2 games" in row and " 2/2 " in row and "no cluster is running" in outcome.err


def test_a_home_with_no_jobs_is_listed_and_not_made(tmp_path):
    assert json.loads(succeeds("jobs", "--json", "--home", home := tmp_path / "new")) == []
    assert "there are no jobs" in refusal("tag", "j0123456789", "a", "--home", home)
    assert not home.exists()


def test_labels_outlast_a_resume_and_travel_with_the_folder(home):
    succeeds("rename", "lone", "final run", "--home", home)
    assert "paper, v2" in succeeds("tag", "final run", "v2", "--remove", "v1", "--home", home)
    (job,) = list_jobs(home, tag="v2")
    in_folder = open_job(job.folder).status()
    assert (
        (in_folder.name, in_folder.tags) == (job.name, job.tags) == ("final run", ["paper", "v2"])
    )
    resume = ("run", "--serial", "--home", home, "--json", "--resume", job.id, "--set")
    resumed = json.loads(succeeds(*resume, "steps=32"))
    assert (resumed["name"], resumed["tags"]) == (job.name, job.tags)
    assert json.loads(succeeds(*resume, "steps=48", "--set", "tags=[v3]"))["tags"] == ["v3"]
    assert list_jobs(home, tag="v3")[0].steps == 48

    open_job("sweep Acrobot-v1", home).rename("swing")
    assert open_job(open_job("sweep", home).path).status().jobs[1].name == "swing"


def test_bad_labels_change_nothing(home):
    before = list_jobs(home)
    for words, *arguments in (
        ("one word", "tag", "lone", "fine", "two words"),
        ("no tag 'v9'", "tag", "lone", "fine", "--remove", "v9"),
        ("1 to 200", "rename", "lone", ""),
        ("one line", "rename", "lone", "a\nb"),
    ):
        assert words in refusal(*arguments, "--home", home)
    with pytest.raises(BadInput, match="opened as a folder"):
        open_job(before[0].folder).delete()
    with pytest.raises(SpecError, match="tags: must be text"):
        load_spec(QUICK | {"tags": {"a": 1}})
    assert list_jobs(home) == before


def test_several_jobs_are_deleted_together_or_not_at_all(home):
    assert "cancel it first" in refusal("delete", "lone", "waiting", "--home", home)
    succeeds("delete", "sweep Acrobot-v1", "sweep", "scored", "--home", home)
    assert shown(home) == ["lone", "waiting"] and len(list((home / "jobs").iterdir())) == 4


def test_kept_summaries_say_what_the_records_do_in_a_moved_home(home):
    kept = list_jobs(home)
    with closing(Store(home)) as store:
        assert store.run("DELETE FROM summaries").rowcount == 5
    assert list_jobs(home) == kept and kept[0].policy.startswith(str(home))


def test_jobs_of_the_last_release_have_their_methods_and_games():
    home = Path(__file__).parents[1] / "data/home-store-3"
    (job,) = list_jobs(home, method="ppo+diayn", game="pendulum-v1")
    assert job.name == "pendulum" and job.tags == []
    with closing(Store(home, read_only=True)) as store:
        assert [each["name"] for each in store.job(job.id).waiting_users()] == ["table"]


def test_the_work_of_listing_and_deleting_does_not_grow_with_ended_jobs(tmp_path, monkeypatch):
    cluster, spec, ids = Cluster(tmp_path), load_spec(QUICK), []
    lifecycle, store = cluster.lifecycle, cluster.lifecycle.store

    def add(count):
        with store.transaction():
            for _ in range(count):
                ids.append(lifecycle.submit(spec, request_id=str(len(ids))))
                lifecycle.cancel(ids[-1])

    def instructions():
        counted = []
        store._db.set_progress_handler(lambda: counted.append(1), 1)
        delete_jobs(store, [store.find(ids.pop()[:9]).id])
        cluster.scheduler.tick()
        store.per_level_jobs()
        store._db.set_progress_handler(None, 1)
        return len(counted)

    lifecycle.cancel(experts := lifecycle.submit(load_spec(EXPERTS)))
    assert [row["id"] for row in store.per_level_jobs()] == [experts]
    ids.append(experts)
    add(4)
    few = instructions()
    add(110)
    assert instructions() < few + 50

    def forbidden(*arguments):
        raise AssertionError("an ended job was looked at")

    with monkeypatch.context() as patch:
        patch.setattr(views, "_summary", forbidden)
        patch.setattr(os, "scandir", forbidden)
        patch.setattr(Home, "foreign_owner", lambda home: None)
        assert len(list_jobs(tmp_path)) == len(ids) == 113
        Bulletin(store, Settings()).publish(dict)
        pages = [overview(store, cluster.scheduler, {"ended": n}) for n in ("x", "2", "99")]
    assert list(read_bulletin(Home(tmp_path))[0]) == ids
    assert [job.id for page in pages[:2] for job in page["ended"].jobs] == ids[::-1]
    first, *others = (render("overview.html", dashboard=None, **page) for page in pages)
    assert 'href="?ended=2"' in first and all("101 to 113 of 113" in page for page in others)


def test_a_job_on_several_games_fits_each(tmp_path):
    lifecycle = Cluster(tmp_path).lifecycle
    every, two = (
        lifecycle.submit(load_spec({"env": {"id": games}}))
        for games in ("procgen/all", ["procgen/heist", "procgen/maze"])
    )
    for game, ids in (("maze", [every, two]), ("procgen/miner", [every]), ("procgen/all", [every])):
        assert [job.id for job in list_jobs(tmp_path, game=game)] == ids


def test_trials_go_by_the_present_tags_of_their_search_and_its_pipeline(tmp_path):
    search = {"kind": "tune", "search": {"algorithm.entropy": [0, 0.1]}, "trials": 1, "checks": 1}
    search |= {"name": "search", "tags": "scratch", "validation": {"sample": 1}}
    run_serial({"name": "study", "tags": "paper", "jobs": {"search": QUICK | search}}, tmp_path)
    assert shown(tmp_path, "--tag", "paper", "--unfold") == ["study", "search", "search trial 1"]
    open_job("search", tmp_path).tag(remove="scratch")
    assert not shown(tmp_path, "--tag", "scratch")


def test_forks_and_imports_have_the_labels_of_today(home, tmp_path):
    open_job("lone", home).tag("v2", remove="v1")
    fork = fork_job("lone@16", {"steps": 32}, home=home).status()
    assert fork.tags == ["paper", "v2"] and not any("tags" in change for change in fork.changes)
    (job := open_job("scored", home)).rename("kept")
    job.tag("gift")
    job.download(tmp_path / "copy")
    import_job(tmp_path / "copy", home=tmp_path / "other")
    assert [each.name for each in list_jobs(tmp_path / "other", tag="gift", method="ours")] == [
        "kept"
    ]


def test_no_file_of_a_deleted_job_stays_even_after_a_crash(home):
    open_job("sweep", home).delete()
    finish_removing()
    assert not list(home.glob("trash/*"))
    open_job("scored", home).path.rename(home / "trash/cut-short")
    with SerialRunner.open(Home(home)):
        finish_removing()
    assert not list(home.glob("trash/*"))

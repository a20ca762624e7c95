"""However a task ends, its job says so: it neither fails for a signal nor stays running."""

import json
import math
import os
import signal
from types import SimpleNamespace

import pytest

from levelfleet import list_jobs, load_spec, run_serial
from levelfleet.client import serial
from levelfleet.core.episodes import EpisodeResult
from levelfleet.core.records import Ending
from levelfleet.jobs.compare.kind import Compare
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.transport.v1 import workers_pb2
from levelfleet.worker.remote_records import RemoteRecords
from tests.commands import attempt, succeeds
from tests.conftest import MAZES
from tests.fleet import Cluster, node
from tests.jobs.test_resuming import POLE

RANDOM_PLAY = {"kind": "evaluate", "env": MAZES | {"max_episode_steps": 5}, "policy": "random"}
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FILMED = {"env": RANDOM_PLAY["env"], "evaluation": {"sample": 1, "video": True}}
SPECS = {
    "evaluate": ("play", RANDOM_PLAY),
    "replays": ("play", RANDOM_PLAY | {"kind": "replays"}),
    "train": ("train", POLE),
    "suite": ("play", POLE),
    "video": ("film", POLE | FILMED),
    "experts": ("search", {"kind": "experts", "env": MAZES | {"levels": [0]}, "steps": 1}),
    "pipeline": ("compare", {"jobs": {
        "a": POLE, "b": POLE | {"seed": 1},
        "both": {"kind": "compare", "evaluations": ["$a", "$b"]},
    }}),
}  # fmt: skip


@pytest.fixture
def interfere(monkeypatch):
    """Calls an action once, just as a serial run takes up a task of some stage."""
    handlers, perform = {number: signal.getsignal(number) for number in SIGNALS}, serial._order_here

    def install(stage, action):
        def performing(attempt, *others):
            if attempt.stage == stage:
                monkeypatch.setattr(serial, "_order_here", perform)
                action()
            return perform(attempt, *others)

        monkeypatch.setattr(serial, "_order_here", performing)

    yield install
    for number, handler in handlers.items():
        signal.signal(number, handler)


def run_command(folder, spec):
    (path := folder / "job.json").write_text(json.dumps(spec))
    return attempt("run", path, "--serial", "--json", "--home", folder / "home")


@pytest.mark.parametrize(
    ("kind", "number"),
    [(kind, signal.SIGTERM) for kind in SPECS]
    + [(kind, signal.SIGINT) for kind in ("evaluate", "replays")],
)
def test_a_signal_stops_a_serial_job_and_it_goes_on_later(tmp_path, interfere, kind, number):
    stage, spec = SPECS[kind]
    interfere(stage, lambda: os.kill(os.getpid(), number))
    outcome = run_command(tmp_path, spec)
    job = json.loads(outcome.out)
    assert outcome.status == 128 + number and job["error"] is None
    states = {member["state"] for member in job.get("jobs", [job])} - {"succeeded"}
    assert states == {"cancelled" if number == signal.SIGINT else "queued"}
    again = succeeds(
        "run", "--resume", job["id"], "--serial", "--json", "--home", tmp_path / "home"
    )
    assert json.loads(again)["state"] == "succeeded"


def test_a_signal_that_also_kills_an_envs_process_fails_no_job(tmp_path, interfere):
    def signal_all():
        os.kill(os.getpid(), signal.SIGTERM)
        raise RuntimeError("env process 7 was killed by signal 15")

    interfere("play", signal_all)
    outcome = run_command(tmp_path, RANDOM_PLAY)
    assert (outcome.status, json.loads(outcome.out)["state"]) == (143, "queued")


def test_ctrl_c_in_python_cancels_a_serial_job(tmp_path, interfere):
    interfere("play", lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        run_serial(RANDOM_PLAY, tmp_path)
    assert [(job.state, job.error) for job in list_jobs(tmp_path)] == [("cancelled", None)]


def finish(cluster, group, raw_return=1.0):
    starts = PlayPlan.loads(group.attempt.plan).starts
    episodes = [
        EpisodeResult(*start, start.level, raw_return, raw_return, 5, False) for start in starts
    ]
    cluster.scheduler.conclude(group, group.leader, Ending("finished", episodes=episodes))


def broken(*arguments, **options):
    raise ZeroDivisionError("nobody foresaw this")


@pytest.mark.parametrize("raw_return", [math.nan, math.inf])
def test_a_return_that_is_not_finite_fails_the_job(tmp_path, raw_return):
    cluster = Cluster(tmp_path)
    finish(cluster, *cluster.run(RANDOM_PLAY, node("one")), raw_return)
    assert cluster.state == "failed" and not cluster.groups()
    assert f"seed 0 sum to {raw_return}" in cluster.lifecycle.job(cluster.job)["error"]


def test_any_error_in_scoring_fails_the_job_and_resuming_mends_it(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("levelfleet.jobs.evaluate.results.scores_of", broken)
        finish(cluster, *cluster.run(RANDOM_PLAY, node("one")))
    assert cluster.state == "failed" and not cluster.groups()
    assert "ZeroDivisionError: nobody foresaw" in cluster.lifecycle.job(cluster.job)["error"]
    cluster.lifecycle.resume(cluster.job, cluster.lifecycle.job(cluster.job).spec)
    finish(cluster, *cluster.groups())
    summary = json.loads((tmp_path / "jobs" / cluster.job / "summary.json").read_text())
    assert cluster.state == "succeeded" and summary["scores"][0]["episodes"] == 3


def test_an_error_in_planning_a_job_does_not_hold_up_the_one_it_awaited(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    (group,) = cluster.run(RANDOM_PLAY, node("one"))
    held = cluster.lifecycle.submit(load_spec({"kind": "compare", "evaluations": [cluster.job]}))
    monkeypatch.setattr(Compare, "plan", broken)
    finish(cluster, group)
    assert (cluster.state, cluster.lifecycle.job(held)["state"]) == ("succeeded", "failed")


def test_a_damaged_summary_does_not_keep_a_job_from_ending(tmp_path):
    cluster = Cluster(tmp_path)
    (group,) = cluster.run(RANDOM_PLAY, node("one"))
    (tmp_path / "jobs" / cluster.job / "summary.json").write_text("{")
    cluster.scheduler.conclude(group, group.leader, Ending("hopeless", "no libGL"))
    assert (cluster.state, cluster.lifecycle.job(cluster.job)["error"]) == ("failed", "no libGL")


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (Ending("hopeless", "no file caf\udce9"), "no file caf\\udce9"),
        (
            Ending("finished", episodes=[EpisodeResult(2**70, 0, 0, 1, 1, 1, True)]),
            "cannot store its",
        ),
    ],
)
def test_a_worker_reports_an_ending_that_no_message_can_hold(monkeypatch, ending, error):
    monkeypatch.setattr(
        "levelfleet.worker.remote_records.time", SimpleNamespace(sleep=lambda seconds: None)
    )
    sent = []
    stub = SimpleNamespace(End=lambda request, **options: sent.append(request))
    link = RemoteRecords(
        stub, SimpleNamespace(metadata=()), workers_pb2.Assignment(), lambda: False
    )
    link.end("actor", ending)
    (request,) = sent
    assert request.outcome == "hopeless" and request.error.startswith(error)

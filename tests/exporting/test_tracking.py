import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from levelfleet import run_serial
from levelfleet.client.serial import SerialRunner
from levelfleet.core.formats.metrics import MetricsFile
from levelfleet.exporting.tensorboard import Events
from levelfleet.store.home import Home
from tests.cluster.helpers import metrics
from tests.helpers import seeded

POLE = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 32}, "steps": 256}
CLEANRL = (
    "charts/episodic_return", "charts/episodic_length", "charts/learning_rate", "charts/SPS",
    "losses/value_loss", "losses/policy_loss", "losses/entropy", "losses/approx_kl",
    "losses/clipfrac", "losses/explained_variance",
)  # fmt: skip


def curve(board, tag):
    return [(event.step, event.value) for event in board.Reload().Scalars(tag)]


def test_tensorboard_reads_cleanrls_names_and_our_values(finished):
    board = EventAccumulator(f"{finished.train.folder}/tensorboard")
    assert set(CLEANRL) <= set(board.Reload().Tags()["scalars"])
    rows = [(row["steps"], pytest.approx(row["entropy"])) for row in metrics(finished.train)]
    assert curve(board, "losses/entropy") == rows
    scores = EventAccumulator(f"{finished.train.folder}/tensorboard/evaluation")
    held_out = [(s.steps, s.mean) for s in finished.train.scores if s.split == "held_out"]
    assert curve(scores, "eval/test/held_out/episodic_return") == held_out
    experts = EventAccumulator(f"{finished.experts.folder}/tensorboard")
    assert curve(experts, "charts/levels_solved")[-1] == (finished.experts.steps, 3)


def test_curves_stay_monotonic_when_steps_are_trained_again(tmp_path):
    job = run_serial(POLE | {"milestones": [128]}, tmp_path)
    watching = EventAccumulator(f"{job.folder}/tensorboard")
    assert len(curve(watching, "losses/entropy")) == 4
    max(Path(job.folder, "checkpoints").iterdir()).write_bytes(b"lost")
    with SerialRunner.open(Home(tmp_path)) as runner:
        runner.resume(job.id, {"steps": 384})
        runner.run(job.id, lambda status: None)
    for board in (watching, EventAccumulator(f"{job.folder}/tensorboard")):
        assert [step for step, _ in curve(board, "losses/entropy")] == [*range(64, 385, 64)]


@seeded
@given(st.integers(0, 400), st.integers(0, 6))
def test_an_event_file_that_is_cut_anywhere_goes_on(tmp_path_factory, size, steps):
    events = Events(folder := tmp_path_factory.mktemp("events"))
    events.append((step, 0.0, {"a": step}) for step in range(1, 7))
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:size])
    events.rewind(steps)
    events.append([(9, 0.0, {"a": 9})])
    *kept, last = curve(EventAccumulator(str(folder)), "a")
    assert last == (9, 9) and kept == [(step, step) for step in range(1, len(kept) + 1)]
    assert len(kept) == steps if size == 400 else len(kept) <= steps


@pytest.mark.parametrize("count", [0, 1, 40, 5000])
def test_a_sample_of_metrics_is_ordered_bounded_and_has_both_ends(tmp_path, count):
    (file := MetricsFile(tmp_path)).append({"steps": n, "x": n / 7} for n in range(1, count + 1))
    steps = [row["steps"] for row in file.sample(50)]
    assert steps == sorted(set(steps)) and min(count, 25) <= len(steps) <= 110
    assert steps[:1] + steps[-1:] == ([1, count] if count else [])
    assert [row["steps"] for row in file.after(count - 200)] == [*range(1, count + 1)][-200:]


def wandb_history(home, job_id):
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for path in sorted(Path(home, "wandb", job_id).rglob("offline-run-*/*.wandb")):
        data = path.read_bytes()
        assert len(data) < 2**15  # one block, so that no record is cut in two
        place = 7
        while place < len(data):
            end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
            if items := Record.FromString(data[place + 7 : end]).history.item:
                rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
            place = end
    return rows


def test_wandb_gets_each_step_once_and_is_off_by_default(finished, tmp_path):
    assert not (finished.home / "wandb").exists()
    job = run_serial(POLE | {"steps": 128, "wandb": {"mode": "offline"}}, tmp_path)
    with SerialRunner.open(Home(tmp_path)) as runner:
        runner.resume(job.id, {"steps": 256})
        job = runner.run(job.id, lambda status: None)
    sent = [(row["global_step"], row["losses/entropy"]) for row in wandb_history(tmp_path, job.id)]
    assert sent == [(row["steps"], row["entropy"]) for row in metrics(job)] and len(sent) == 4


@pytest.mark.parametrize(
    ("code", "words"),
    [("raise ImportError", "not installed"), ("import time; time.sleep(99)", "unsent data")],
)
def test_a_failure_of_wandb_is_only_a_warning(tmp_path, monkeypatch, code, words):
    (tmp_path / "wandb.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("LEVELFLEET_STOP_TIMEOUT", "60" if "Error" in code else "0.5")
    job = run_serial(POLE | {"wandb": {"mode": "offline"}}, tmp_path / "home")
    with SerialRunner.open(Home(tmp_path / "home")) as runner:
        status = runner.status(job.id)
    assert status.state == "succeeded" and words in " ".join(status.warnings)

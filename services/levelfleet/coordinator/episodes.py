"""The episodes that tasks have played: kept in the store, and written out with their scores."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from levelfleet.coordinator.attempt import Attempt
from levelfleet.core.episodes import MAX_ENDLESS_STEPS, EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.files import atomic_writer, write_atomically
from levelfleet.core.formats.layout import (
    EPISODES_STEM,
    SCORES_NAMES,
    SUMMARY_NAME,
    TENSORBOARD_FOLDER,
)
from levelfleet.core.formats.results import Summary
from levelfleet.core.records import Ending
from levelfleet.exporting.metric_names import tagged_scores
from levelfleet.exporting.tensorboard import Events
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.spec import EvaluateSpec, PlaySpec
from levelfleet.jobs.evaluate.summaries import scores_of
from levelfleet.spec.envs import stored_env
from levelfleet.spec.references import RANDOM
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.history import History
from levelfleet.store.inputs import policy_header

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

_COLUMNS = {
    "suite": "string", "steps": "int64", "expert": "int64", "level": "int64", "episode": "int64",
    "env_seed": "int64", "held_out": "bool", "return": "float64", "discounted_return": "float64",
    "length": "int64", "completed": "bool",
}  # fmt: skip
_BYTES_PER_EPISODE = 200
# A policy's episodes count only once all are in, as those that come first are the short ones.
_WHOLE = """
    SELECT * FROM episodes WHERE job_id = ?1 AND steps NOT IN (
        SELECT policy_steps FROM tasks WHERE job_id = ?1 AND stage = 'play' AND state != 'succeeded'
    ) ORDER BY steps, suite, expert, level, episode
"""


def record_episodes(lifecycle: "Lifecycle", attempt: Attempt, ending: Ending) -> None:
    """For a task that has just succeeded."""
    plan, store = PlayPlan.loads(attempt.plan), lifecycle.store
    if [played[:2] for played in ending.episodes] != plan.starts:
        raise BadInput("these are not the episodes that the task was to play")
    steps = store.one("SELECT policy_steps FROM tasks WHERE id = ?", attempt.task_id)[0]
    _check(lifecycle, attempt, plan, ending.episodes)
    for level, episode, env_seed, *results, reported, held_out in ending.episodes:
        level = level if reported < 0 else reported
        origin = plan.suite, steps, plan.expert, level, episode, env_seed, held_out
        columns = {f'"{name}"': v for name, v in zip(_COLUMNS, (*origin, *results), strict=True)}
        store.insert("episodes", job_id=attempt.job_id, **columns)
    store.update("tasks", attempt.task_id, steps=sum(played.length for played in ending.episodes))
    sql = """SELECT 1 FROM tasks WHERE job_id = ? AND stage = 'play' AND policy_steps = ?
             AND state IN ('queued', 'running', 'failed', 'cancelled')"""
    if not store.one(sql, attempt.job_id, steps):
        write_results(lifecycle, attempt.job_id)


def _check(
    lifecycle: "Lifecycle", attempt: Attempt, plan: PlayPlan, episodes: Sequence[EpisodeResult]
) -> None:
    """Refuses returns that cannot be scored, and warns of what the plan did not foresee."""
    if odd := next(
        (e for e in episodes if not math.isfinite(e.discounted_return + e.raw_return)), None
    ):
        raise BadInput(
            f"the rewards of an episode with seed {odd.env_seed} sum to {odd.raw_return}"
        )
    env = stored_env(plan.env)
    if seen := [e.reported_level for e in episodes if e.level in plan.held_out and not e.held_out]:
        if isinstance(attempt.spec, EvaluateSpec) and attempt.spec.held_out:
            raise BadInput(f"held_out: {env.id} played level {seen[0]}, which is not held out")
        text = f"{env.id} says that new seeds play training levels, so they are not held out"
        lifecycle.warn(attempt.job_id, [text])
    if env.is_endless and any(e.length >= MAX_ENDLESS_STEPS for e in episodes):
        text = (
            f"{env.id} has no time limit, so episodes were cut at {MAX_ENDLESS_STEPS:,} steps; "
            "env.max_episode_steps sets another"
        )
        lifecycle.warn(attempt.job_id, [text])


def write_results(lifecycle: "Lifecycle", job_id: str) -> None:
    """Makes the files say what the store does."""
    spec, folder = lifecycle.spec(job_id), lifecycle.jobs_folder / job_id
    assert isinstance(spec, TrainingSpec | PlaySpec)
    events = folder / TENSORBOARD_FOLDER / "evaluation"
    if not (rows := lifecycle.store.run(_WHOLE, job_id).fetchall()):
        for name in SCORES_NAMES:
            (folder / name).unlink(missing_ok=True)
        return Events(events).rewind(-1)
    lifecycle.folder(job_id, None).check_room(_BYTES_PER_EPISODE * len(rows))
    _write_tables(folder, rows)
    sql = """SELECT plan, MAX(id) FROM tasks WHERE job_id = ? AND stage = 'play'
             GROUP BY json_extract(plan, '$.suite')"""
    plans = [PlayPlan.loads(text) for text, _ in lifecycle.store.run(sql, job_id)]
    scores = scores_of(rows, {p.suite: stored_env(p.env) for p in plans}, spec.env)
    if isinstance(spec, TrainingSpec):
        training = lifecycle.store.one(
            "SELECT * FROM tasks WHERE job_id = ? AND plan ISNULL", job_id
        )
        is_final = training["state"] == "succeeded" and scores[-1].steps == training["steps"]
        recipe = History(folder).recipe(spec)
        summary = Summary(job_id, spec.method, spec.seed, recipe, scores, is_final)
    else:
        sql = "SELECT plan FROM tasks WHERE job_id = ? ORDER BY json_extract(plan, '$.policy') = ''"
        plan = PlayPlan.loads(lifecycle.store.one(sql, job_id)[0])  # some levels may lack an expert
        header = policy_header(folder / plan.policy) if plan.policy else {}
        method = str(header.get("method") or header.get("algorithm", RANDOM))
        method += f"+adapt{plan.settings.adapt}" if plan.settings.adapt else ""
        summary = Summary(job_id, method, header.get("seed"), header.get("recipe"), scores)
    write_atomically(folder / SUMMARY_NAME, summary.dumps())
    points = [(steps, time.time(), values) for steps, values in tagged_scores(scores).items()]
    Events(events).write(points)


def _write_tables(folder: Path, rows: list[Any]) -> None:
    import pyarrow  # slow to import, and most coordinators never need it
    import pyarrow.csv
    import pyarrow.parquet

    columns = {n: pyarrow.array([row[n] for row in rows]).cast(t) for n, t in _COLUMNS.items()}
    table = pyarrow.table(columns)
    with atomic_writer(folder / f"{EPISODES_STEM}.parquet") as file:
        pyarrow.parquet.write_table(table, file)
    with atomic_writer(folder / f"{EPISODES_STEM}.csv") as file:
        pyarrow.csv.write_csv(table, file)

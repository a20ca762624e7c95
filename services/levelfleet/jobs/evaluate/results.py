"""The episodes that tasks have played: kept in the store, and written out with their scores."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from levelfleet.core.episodes import MAX_ENDLESS_STEPS, EpisodeResult
from levelfleet.core.errors import BadInput
from levelfleet.core.files import atomic_writer, write_atomically
from levelfleet.core.layout import (
    EPISODES_CSV_NAME,
    EPISODES_NAME,
    SCORES_NAMES,
    SUMMARY_NAME,
    TENSORBOARD_FOLDER,
)
from levelfleet.core.records import Ending
from levelfleet.exporting.metric_names import tagged_scores
from levelfleet.exporting.results import Score, Summary
from levelfleet.exporting.tensorboard import Events
from levelfleet.jobs.attempt import Attempt
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.summaries import scores_of
from levelfleet.spec.envs import EnvSpec, stored_env
from levelfleet.store.disk import check_room
from levelfleet.store.episodes import COLUMNS
from levelfleet.store.jobs import StoredJob

_BYTES_PER_EPISODE = 200
_UNFINISHED = ("queued", "running", "failed", "cancelled")


def record_episodes(attempt: Attempt, ending: Ending, is_strict: bool = False) -> bool:
    """For a task that has just succeeded. Returns whether its policy's episodes are all in.

    With `is_strict`, an episode that turns out not to be held out fails the task.
    """
    job, plan = attempt.job, PlayPlan.loads(attempt.plan)
    if [result[:2] for result in ending.episodes] != plan.starts:
        raise BadInput("these are not the episodes that the task was to play")
    _check(job, plan, ending.episodes, is_strict)
    steps, game = job.tasks.first(id=attempt.task_id)["policy_steps"], plan.env["id"]
    for level, episode, env_seed, *results, reported, held_out in ending.episodes:
        level = level if reported < 0 else reported
        job.episodes.add(
            plan.suite, steps, plan.expert, level, episode, env_seed, held_out, *results, game
        )
    job.tasks.update(attempt.task_id, steps=sum(result.length for result in ending.episodes))
    return not any(job.tasks.first(state=s, stage="play", policy_steps=steps) for s in _UNFINISHED)


def _check(
    job: StoredJob, plan: PlayPlan, episodes: Sequence[EpisodeResult], is_strict: bool
) -> None:
    """Refuses returns that cannot be scored, and warns of what the plan did not foresee."""
    for e in episodes:
        if not math.isfinite(e.discounted_return + e.raw_return):
            raise BadInput(
                f"the rewards of an episode with seed {e.env_seed} sum to {e.raw_return}"
            )
    env = stored_env(plan.env)
    if seen := [e.reported_level for e in episodes if e.level in plan.held_out and not e.held_out]:
        if is_strict:
            raise BadInput(f"held_out: {env.id} played level {seen[0]}, which is not held out")
        job.warn(f"{env.id} says that new seeds play training levels, so they are not held out")
    if env.is_endless and any(e.length >= MAX_ENDLESS_STEPS for e in episodes):
        job.warn(
            f"{env.id} has no time limit, so episodes were cut at {MAX_ENDLESS_STEPS:,} steps; "
            "env.max_episode_steps sets another"
        )


def write_results(
    job: StoredJob,
    suites: dict[str, EnvSpec],
    env: EnvSpec,
    summarise: Callable[[list[Score]], Summary],
) -> None:
    """Makes the files say what the store does."""
    events = Events(job.folder / TENSORBOARD_FOLDER / "evaluation")
    if not (rows := job.episodes.complete()):
        for name in SCORES_NAMES:
            (job.folder / name).unlink(missing_ok=True)
        return events.rewind(-1)
    check_room(job.folder, _BYTES_PER_EPISODE * len(rows))
    _write_tables(job.folder, rows)
    scores = scores_of(rows, suites, env)
    write_atomically(job.folder / SUMMARY_NAME, summarise(scores).dumps())
    events.write([(steps, time.time(), values) for steps, values in tagged_scores(scores).items()])


def adopt_episodes(job: StoredJob, suites: dict[str, EnvSpec]) -> list[int]:
    """Puts those of an imported job's folder into the store. Returns their policies' steps."""
    if not (path := job.folder / EPISODES_NAME).exists():
        if (job.folder / SUMMARY_NAME).exists():
            raise BadInput(f"it has scores, but its {EPISODES_NAME} is missing")
        return []
    import pyarrow.parquet

    try:
        schema = pyarrow.schema(list(COLUMNS.items()))
        rows = pyarrow.parquet.read_table(path, schema=schema, use_threads=False).to_pylist()
    except (OSError, pyarrow.ArrowException):
        raise BadInput(f"its {EPISODES_NAME} is damaged") from None
    for row in rows:
        row["env"] = row["env"] or suites[row["suite"]].id  # the first release had no such column
        job.episodes.add(*row.values())
    return sorted({row["steps"] for row in rows})


def stored_scores(job: StoredJob) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError):
        return list(map(asdict, Summary.loads((job.folder / SUMMARY_NAME).read_bytes()).scores))
    return []


def _write_tables(folder: Path, rows: list[Any]) -> None:
    import pyarrow  # slow to import, and most coordinators never need it
    import pyarrow.csv
    import pyarrow.parquet

    columns = {n: pyarrow.array([row[n] for row in rows]).cast(t) for n, t in COLUMNS.items()}
    table = pyarrow.table(columns)
    with atomic_writer(folder / EPISODES_NAME) as file:
        pyarrow.parquet.write_table(table, file)
    with atomic_writer(folder / EPISODES_CSV_NAME) as file:
        pyarrow.csv.write_csv(table, file)

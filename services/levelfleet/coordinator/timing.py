"""How long a job has run, and how long it still will."""

import math
import time

from levelfleet.jobs.attempt import Attempt
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.jobs import StoredJob


class Stopwatches:
    """A job's watch runs while any task of it, or of its jobs, does.

    Time is stored as it passes, so the hours between a crash and the next start count for nothing.
    """

    def __init__(self) -> None:
        self._running: dict[str, tuple[set[int], float]] = {}
        """By job: those tasks, and when the watch was last read."""

    def read(self, attempt: Attempt, is_running: bool) -> None:
        now, job_id = time.monotonic(), attempt.job.id
        while job_id:
            job = StoredJob(attempt.job.store, job_id)
            tasks, since = self._running.pop(job_id, (set(), now))
            job.update(seconds_run=job["seconds_run"] + now - since)
            tasks = tasks | {attempt.task_id} if is_running else tasks - {attempt.task_id}
            if tasks:
                self._running[job_id] = tasks, now
            job_id = job["pipeline_id"]


def seconds_left(job: StoredJob, steps_per_second: float, workers: int) -> float | None:
    """Of a job that is training. None while there is nothing to go by."""
    if not isinstance(spec := job.spec, TrainingSpec):
        return None
    done, left, steps_of_left, cpu, cpu_of_left = job.tasks.spending()
    if not (left and cpu):
        return None
    # CPU seconds a second. Levels that were reused have spent theirs in another job, and much of
    # the first minute goes on starting workers.
    seconds = max(job["seconds_run"], 1e-3)
    pace = min(max(cpu, workers / 2 * min(seconds, 60)) / seconds, workers)
    ends = [math.inf]
    if steps_per_second:
        ends.append((left * spec.last_step - steps_of_left) / steps_per_second)
    if spec.time_limit:
        ends.append((left * spec.time_limit - cpu_of_left) / pace)
    if spec.is_per_level and spec.stop_when_solved and spec.env.has_levels:
        if not done:  # the caps say little, as most levels stop far short of them
            return None
        # Easy levels end first, so the work on open ones counts towards a level's cost, and a level
        # that has held out for long is taken to need as long again.
        ends.append(max(left * cpu / done, cpu_of_left) / pace)
    return max(min(ends), 0) if len(ends) > 1 else None

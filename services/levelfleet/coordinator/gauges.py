"""The fleet's figures, as Ray's metrics. Labels never hold a job's id, name or level, so their sets
are bounded however many jobs come and go."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from ray.util.metrics import Gauge

from levelfleet.coordinator.scheduling.pool import ROLES
from levelfleet.coordinator.scheduling.scheduler import Scheduler
from levelfleet.store.jobs import Store

_BY_WORK = ("env", "algorithm")
_GAUGES: dict[str, tuple[str, tuple[str, ...], Callable[[list[float]], float]]] = {
    "steps_per_second": ("Steps trained on or searched", _BY_WORK, sum),
    "policy_lag": ("Updates between the weights that acted and that learned", _BY_WORK, fmean),
    "queued_unrolls": ("Unrolls that wait for a learner", _BY_WORK, sum),
    "mean_return": ("Of the last 100 episodes; for a search, the best", _BY_WORK, fmean),
    "levels_solved": ("Of all the experts jobs in this home", ("env",), sum),
    "tasks": ("Of the jobs that have not ended", ("state",), sum),
    "restarts": ("Workers lost since the coordinator started", ("role",), sum),
}
_Values = defaultdict[tuple[str, ...], list[float]]


class Gauges:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store, self._scheduler = store, scheduler
        self._gauges = {
            name: Gauge(f"levelfleet_{name}", description, labels)
            for name, (description, labels, _) in _GAUGES.items()
        }
        self._solved: dict[tuple[str, float], int] = {}
        """By job and the time at which it ended."""

    def publish(self) -> None:
        for (name, *labels), values in self._read().items():
            _, keys, combine = _GAUGES[name]
            self._gauges[name].set(combine(values), dict(zip(keys, labels, strict=True)))

    def _read(self) -> _Values:
        found: _Values = defaultdict(list)
        for group in self._scheduler.groups.values():
            if not (attempt := group.attempt).plan:
                work = attempt.training.env_id, attempt.training.algorithm.name
                row = attempt.newest | {"steps_per_second": attempt.steps_per_second}
                if "best_return" in row:
                    row["mean_return"] = row["best_return"]
                for name in row.keys() & _GAUGES.keys():
                    series = name, *work
                    found[series].append(row[name])
        for role in ROLES:
            found["restarts", role].append(self._scheduler.pool.losses[role])
        for state in ("queued", "running"):
            found["tasks", state].append(self._store.count_open_tasks(state))
        for job_id, env, ended_at in self._store.per_level_jobs():
            if not ended_at or (job_id, ended_at) not in self._solved:
                self._solved[job_id, ended_at] = self._store.job(job_id).tasks.count(solved=True)
            found["levels_solved", env].append(self._solved[job_id, ended_at])
        return found

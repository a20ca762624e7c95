"""Where a job's time goes, from the timings in its newest metrics."""

from collections import Counter

from levelfleet.coordinator.ledger import Ledger
from levelfleet.errors import BadInput
from levelfleet.spec import TrainingSpec
from levelfleet.transport.v1 import jobs_pb2

_TASKS, _UPDATES = 20, 50
# Actors of an asynchronous job work while the learner does, so it should hardly wait at all.
_TOLERABLE_WAIT = {"synchronous": 0.5, "asynchronous": 0.15}
_ADVICE = {
    "learner": "give the learner more cores or a GPU, or raise resources.learners",
    "environment": "add actors, with more algorithm.envs or a smaller resources.shard_size",
    "inference": "add actors, or give them a GPU with resources.actor_device",
}


def profile_job(ledger: Ledger, job_id: str) -> jobs_pb2.Profile:
    spec, rows = ledger.spec(job_id), _timed_rows(ledger, job_id)
    assert isinstance(spec, TrainingSpec)
    total: Counter[str] = Counter()
    for row in rows:
        total.update(row)
    spent = {name.removesuffix("_seconds"): value for name, value in total.items()}
    learner = {
        "updating": spent["update"],
        "waiting for actors": spent["wait"] - spent["publish"],
        "building batches": spent["batch"],
        "publishing weights": spent["publish"],
        "keeping records": total["seconds"] - spent["wait"] - spent["batch"] - spent["update"],
    }
    actors = {
        "inference": spent["inference"],
        "environment": spent["env"],
        "choosing and recording": spent["rollout"] - spent["inference"] - spent["env"],
        "compression": spent["compress"] + spent["decompress"],
    }
    steps = len(rows) * spec.algorithm.steps_per_update
    mode = "asynchronous" if spec.algorithm.lag_limit else "synchronous"
    is_starved = learner["waiting for actors"] > _TOLERABLE_WAIT[mode] * total["seconds"]
    slowest = max("inference", "environment", key=actors.__getitem__)
    return jobs_pb2.Profile(
        updates=len(rows),
        steps_per_second=steps / total["seconds"],
        bottleneck="actors" if is_starved else "learner",
        advice=_ADVICE[slowest if is_starved else "learner"],
        phases=[
            jobs_pb2.Phase(
                side=side,
                name=name,
                microseconds_per_step=1e6 * seconds / steps,
                share=seconds / (sum(phases.values()) or 1),
            )
            for side, phases in (("learner", learner), ("actors", actors))
            for name, seconds in phases.items()
        ],
    )


def _timed_rows(ledger: Ledger, job_id: str) -> list[dict[str, float]]:
    sql = """SELECT level FROM tasks WHERE job_id = ? AND stage = 'train' AND steps > 0
             ORDER BY id DESC LIMIT ?"""
    rows = []
    for (level,) in ledger.store.run(sql, job_id, _TASKS):
        newest = ledger.folder(job_id, level).metrics.newest(_UPDATES)
        timed = [row for row in newest if "update_seconds" in row]
        rows += timed[1:] or timed  # a task's first update includes its start
    if not rows:
        raise BadInput(f"job {job_id} has made no update yet; a profile is of actors and a learner")
    return rows

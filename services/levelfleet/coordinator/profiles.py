"""Where a job's time goes, from the timings in its newest metrics."""

import json
from collections import Counter
from contextlib import suppress

from levelfleet.coordinator.scheduling.actor_seats import acts_on_gpu
from levelfleet.core.errors import BadInput
from levelfleet.core.layout import VERSIONS_NAME
from levelfleet.jobs.train.pairings import obstacle_to_overlap
from levelfleet.spec.stages import TRAIN
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.jobs import StoredJob
from levelfleet.transport.v1 import jobs_pb2

_TASKS, _UPDATES = 20, 50
# Where actors work while the learner does, it should hardly wait at all.
_TOLERABLE_WAIT = {"in turns": 0.5, "at once": 0.15}
_WORTH_OVERLAPPING = 0.2
_MORE_CORES = "give the job more cores, here or through `levelfleet join`"
_ADVICE = {
    ("learner", "cpu"): "give the learner a GPU or more cores, or raise resources.learners",
    ("learner", "gpu"): "use a smaller network or fewer epochs, or more GPUs (resources.learners)",
    ("environment", "cpu"): _MORE_CORES,
    ("environment", "gpu"): _MORE_CORES,
    ("inference", "cpu"): "let the actors use a GPU (resources.actor_device), or add actors with "
    "more cores and a smaller resources.shard_size",
    ("inference", "gpu"): "raise algorithm.envs, since a larger batch takes a GPU little longer",
}


def profile_job(job: StoredJob) -> jobs_pb2.Profile:
    spec, rows = job.spec, _timed_rows(job)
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
    mode = "at once" if spec.algorithm.lag_limit or spec.algorithm.overlap else "in turns"
    is_starved = learner["waiting for actors"] > _TOLERABLE_WAIT[mode] * total["seconds"]
    slowest = max("inference", "environment", key=actors.__getitem__)
    on_gpu = _trains_on_gpu(job)
    if is_starved:
        advice = _ADVICE[slowest, "gpu" if acts_on_gpu(spec, on_gpu) else "cpu"]
    else:
        advice = _ADVICE["learner", "gpu" if on_gpu else "cpu"]
    # Without a GPU, both sides would want the same cores.
    hidden = min(learner["waiting for actors"], learner["updating"]) / total["seconds"]
    may_overlap = mode == "in turns" and not obstacle_to_overlap(spec)
    if on_gpu and may_overlap and hidden > _WORTH_OVERLAPPING:
        advice = f"set algorithm.overlap: true, so that actors play during updates; or {advice}"
    return jobs_pb2.Profile(
        updates=len(rows),
        steps_per_second=steps / total["seconds"],
        bottleneck="actors" if is_starved else "learner",
        advice=advice,
        phases=[
            jobs_pb2.Phase(
                side=side,
                name=name,
                microseconds_per_step=1e6 * seconds / steps,
                share=seconds / (sum(timers.values()) or 1),
            )
            for side, timers in (("learner", learner), ("actors", actors))
            for name, seconds in timers.items()
        ],
    )


def _trains_on_gpu(job: StoredJob) -> bool:
    with suppress(OSError, ValueError):
        versions = json.loads((job.folder / VERSIONS_NAME).read_text())
        return versions.get("device") == "cuda"
    return False


def _timed_rows(job: StoredJob) -> list[dict[str, float]]:
    rows = []
    for task in job.tasks.newest_started(TRAIN, _TASKS):
        newest = job.task_folder(task["level"]).metrics.newest(_UPDATES)
        timed = [row for row in newest if "update_seconds" in row]
        rows += timed[1:] or timed  # a task's first update includes its start
    if not rows:
        raise BadInput(f"job {job.id} has made no update yet; a profile is of actors and a learner")
    return rows

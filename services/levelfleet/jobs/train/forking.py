"""What a fork of a train job takes from its parent, and what it cannot."""

from collections.abc import Iterator

from levelfleet.core.errors import BadInput, SpecError
from levelfleet.core.files import write_atomically
from levelfleet.core.formats.policy import CHECKPOINT_FORMAT
from levelfleet.core.formats.tensors import Arrays, DamagedFile, under
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import TaskFolder
from levelfleet.store.history import History
from levelfleet.store.inputs import policy_at
from levelfleet.store.jobs import StoredJob

_MOST_LISTED = 20
_OF_TRAINING = ("algorithm", "sampler", "seed")
_OF_THE_ROW = ("id", "job_id", "stage", "state", "error", "failures", "not_before")


def fork_training(job: StoredJob, parent: StoredJob, wanted: int | None) -> int:
    """Gives the job its tasks and files, as the parent's were at a checkpoint. Returns the step."""
    spec, before, source, folder = job.spec, parent.spec, parent.task_folder(), job.task_folder()
    assert isinstance(spec, TrainingSpec) and isinstance(before, TrainingSpec)
    if not wanted and source.is_pruned(last := parent.tasks.first(plan=None)["checkpoint_steps"]):
        wanted = last  # a milestone must not pass for its newest checkpoint
    steps = _checkpoint_at(parent.id, source, wanted and before.algorithm.budget(wanted))
    try:
        header, arrays = CHECKPOINT_FORMAT.loads(source.checkpoint(steps).read_bytes())
    except DamagedFile as error:
        raise BadInput(f"the checkpoint of step {steps:,} of job {parent.id} is {error}") from None
    _check(spec, before, steps, header["env_build"])

    has_experience = header.get("experience_of") == source.attempt_of_experience()
    folder.copy_until(source, steps, has_experience)
    write_atomically(folder.policy, policy_at(source, steps, spec.algorithm.steps_per_update))
    job.tasks.add(
        spec.first_stage,
        **dict.fromkeys(("steps", "furthest_steps", "checkpoint_steps"), steps),
        attempt=folder.attempt_of_experience(),
        has_policy=True,
        mean_return=next((row.get("mean_return") for row in folder.metrics.newest(1)), None),
        cpu_seconds=header["cpu_seconds"],
    )
    # Its final scores must come from the evaluation that its spec names.
    scored = steps - (spec.last_step == steps and spec.evaluation != before.evaluation)
    for task in parent.tasks.where():
        if task["policy_steps"] is not None and task["policy_steps"] <= scored:
            state = "succeeded" if task["state"] == "succeeded" else "queued"
            columns = {name: v for name, v in dict(task).items() if name not in _OF_THE_ROW}
            job.tasks.add(task["stage"], state=state, **columns)
    job.episodes.copy_from(parent.id, scored)
    job.warn(*_differences(parent, spec, steps, arrays, has_experience))
    return steps


def _checkpoint_at(job_id: str, folder: TaskFolder, steps: int | None) -> int:
    kept = folder.checkpoint_steps()
    if kept and (steps is None or steps in kept):
        return steps or kept[0]
    listed = ", ".join(map(str, kept[:_MOST_LISTED][::-1]))
    listed = f"{len(kept)} in all, and last {listed}" if len(kept) > _MOST_LISTED else listed
    problem = f"job {job_id} has no checkpoint"
    problem += f" of step {steps:,}" if kept else ""
    problem += ", as it was pruned" if steps and folder.is_pruned(steps) else ""
    problem += f"; those kept are {listed}" if kept else ""
    is_newest = not steps or folder.is_pruned(steps)
    if steps in folder.kept_policy_steps() or (is_newest and folder.policy.exists()):
        policy = job_id if is_newest else f"{job_id}@{steps}"
        problem += (
            ". There is only a policy, without the optimiser and the envs' state; a new job with "
            f"init_from: {policy} starts from it"
        )
    raise BadInput(problem)


def _check(spec: TrainingSpec, before: TrainingSpec, steps: int, build: str) -> None:
    if build != spec.env.build:
        raise BadInput(f"it was trained on {build}, and cannot go on with {spec.env.build}")
    if spec.last_step < steps:
        field = "steps" if spec.budget < steps else "stop_at"
        raise SpecError(f"{field}: must be at least the {steps:,} that the fork starts from")
    if spec.last_step == steps and (change := before.first_difference(spec, _OF_TRAINING)):
        raise SpecError(
            f"{change[0]}: would have no effect, as training ends at step {steps:,}; fork an "
            f"earlier step, or raise {'steps' if spec.budget == steps else 'stop_at'}"
        )
    ours, theirs = ([p for p in each.phases if p.at < steps] for each in (spec, before))
    if ours != theirs:
        raise SpecError(f"phases: only those from step {steps:,} on can change, come or go")


def _differences(
    parent: StoredJob, spec: TrainingSpec, steps: int, arrays: Arrays, has_experience: bool
) -> Iterator[str]:
    """Why the fork will not go on quite as its parent did."""
    for change in (c for c in History(parent.folder).felt(spec) if c.steps > steps):
        yield f"fork: its parent changed {change}; here the new value holds from step {steps:,}"
    if spec.last_step == steps:
        if steps < spec.budget:
            yield "fork: it trains no further than its stop_at; to go on, --set stop_at=null"
        return
    if parent.has_ended and not parent.task_folder().metrics.after(steps):
        return  # the parent would go on in the same way
    if not any(state.size for state in under("shards", arrays).values()):
        yield (
            "fork: the checkpoint has no state of the envs, so new episodes begin, and even an "
            "unchanged fork will not end with its parent's weights"
        )
    if spec.algorithm.kept_steps(spec.env.frame_stack) and not has_experience:
        yield f"fork: {spec.algorithm.name} saves experience only at a stop, so it gathers anew"

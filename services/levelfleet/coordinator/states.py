"""A job's state and error, as they follow from those of its tasks or its children."""

from typing import Any

from levelfleet.store.jobs import ENDED, StoredJob

_PRECEDENCE = ("running", "queued", "cancelled", "failed", "succeeded")


def derived_state(job: StoredJob) -> tuple[str, str | None]:
    if children := job.child_rows():
        if not job.tasks.count():
            return _of_children(children, has_started=bool(job["started_at"]))
        # It has started them itself, and judges their failures itself.
        if job.tasks.first(state="queued") or any(c["state"] not in ENDED for c in children):
            return "running", None
    if not (task := next(filter(None, (job.tasks.first(state=s) for s in _PRECEDENCE)), None)):
        return "succeeded", None
    error = task["error"]
    if error and task["level"] is not None:
        counts = f"{job.tasks.count(state='failed')} of {job.tasks.count()} levels failed"
        error = f"{counts}; level {task['level']}: {error}"
    return task["state"], error


def _of_children(children: list[Any], has_started: bool) -> tuple[str, str | None]:
    state = min((child["state"] for child in children), key=_PRECEDENCE.index)
    if state == "queued" and has_started:
        return "running", None  # between two of its jobs
    if state != "failed":
        return state, None
    first, *others = (child for child in children if child["state"] == "failed")
    counts = f"{1 + len(others)} of {len(children)} jobs failed"
    return state, f"{counts}; {first['name']} ({first['id']}): {first['error']}"

"""A job's state and error, as they follow from those of its parts."""

from typing import Any

from levelfleet.store.database import Store

_PRECEDENCE = ("running", "queued", "cancelled", "failed", "succeeded")


def state_of_tasks(store: Store, job: Any) -> tuple[str, str | None]:
    find = "SELECT * FROM tasks WHERE job_id = ? AND state = ? LIMIT 1"
    task = next(filter(None, (store.one(find, job["id"], state) for state in _PRECEDENCE)))
    error = task["error"]
    if error and task["level"] is not None:
        count = "SELECT SUM(state = 'failed'), COUNT(*) FROM tasks WHERE job_id = ?"
        failed, levels = store.one(count, job["id"])
        error = f"{failed} of {levels} levels failed; level {task['level']}: {error}"
    return task["state"], error


def state_of_members(members: list[Any], pipeline: Any) -> tuple[str, str | None]:
    state = min((member["state"] for member in members), key=_PRECEDENCE.index)
    if state == "queued" and pipeline["started_at"]:
        return "running", None  # between two of its jobs
    if state != "failed":
        return state, None
    first, *others = (member for member in members if member["state"] == "failed")
    counts = f"{1 + len(others)} of {len(members)} jobs failed"
    return state, f"{counts}; {first['name']} ({first['id']}): {first['error']}"

"""Makes a job that goes on from another's checkpoint, and needs nothing of it afterwards."""

import json
from collections.abc import Mapping
from itertools import count
from typing import Any

from levelfleet.core.files import write_json
from levelfleet.core.formats.changes import changes_between
from levelfleet.core.layout import CODE_NAME, DIFF_NAME, INPUTS_FOLDER, SPEC_NAME, VERSIONS_NAME
from levelfleet.jobs.kind import kind_for
from levelfleet.spec.base import MAX_NAME_LENGTH, JobSpec
from levelfleet.spec.code import without_probes
from levelfleet.spec.job import amend
from levelfleet.store.folders import files_in, share
from levelfleet.store.history import History
from levelfleet.store.jobs import StoredJob
from levelfleet.store.origin import Origin, require_trust


def spec_of_fork(parent: StoredJob, changes: Mapping[str, Any]) -> JobSpec:
    """By default it has a name of its own, as a name can stand for an id."""
    require_trust(parent)
    stem = parent["name"][: MAX_NAME_LENGTH - 12] + "-fork"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    name = next(n for n in names if not parent.store.jobs("name = ? AND NOT deleted", n))
    labels = {"name": name, "tags": json.loads(parent["tags"])}
    return amend(parent.spec, {**labels, **changes}, is_fork=True)


def inherit(job: StoredJob, parent: StoredJob, wanted: int | None) -> None:
    """`wanted` is a step, or None for the newest checkpoint."""
    inputs = (f"{INPUTS_FOLDER}/{name}" for name in files_in(parent.folder / INPUTS_FOLDER))
    for name in (CODE_NAME, DIFF_NAME, VERSIONS_NAME, *inputs):
        if (parent.folder / name).exists():
            share(parent.folder / name, job.folder / name)
    write_json(job.folder / SPEC_NAME, job.spec.to_dict())
    steps = kind_for(job).fork(parent, wanted)
    Origin(forked_from=parent.id if steps is None else f"{parent.id}@{steps}").write(job.folder)
    at = "" if steps is None else f" at step {steps:,}"
    job.log("info", f"it goes on from job {parent.id} ({parent['name']}){at}")

    steps = sum(task["checkpoint_steps"] for task in job.tasks.where())
    before, after = (
        without_probes(j.spec.to_dict()) | {"name": "", "tags": []} for j in (parent, job)
    )
    (history := History(job.folder)).add(History(parent.folder).changes)
    history.rewind(steps)
    history.add(changes := list(changes_between(before, after, steps)))
    for change in changes:
        job.log("info", f"changed {change}")
    kind_for(job).resume([])

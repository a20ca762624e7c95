"""Renames and tags jobs. A job's spec keeps the labels that it was submitted with."""

import json

from levelfleet.coordinator.views import keep_summaries, write_status
from levelfleet.spec.base import read_label, read_tags
from levelfleet.spec.values import blame
from levelfleet.store.jobs import Store
from levelfleet.transport.v1 import jobs_pb2


def relabel(store: Store, request: jobs_pb2.LabelRequest) -> None:
    job = store.job(request.job_id)
    with blame("name"):
        name = read_label(request.name) if request.HasField("name") else job["name"]
    with blame("tags"):
        had = json.loads(job["tags"])
        for tag in set(request.remove_tags) - set(had):
            raise ValueError(
                f"job {job.id} has no tag {tag[:60]!r}; it has {', '.join(had) or 'none'}"
            )
        tags = read_tags(
            [tag for tag in had if tag not in request.remove_tags] + [*request.add_tags]
        )
    with store.transaction():
        if name != job["name"]:
            job.log("info", f"renamed from {job['name']!r} to {name!r}")
        job.update(name=name, tags=json.dumps(tags))
        for each in (job, *store.jobs("id = ?", job["pipeline_id"])):
            if each.has_ended:
                write_status(each)
                keep_summaries(store, each.id)

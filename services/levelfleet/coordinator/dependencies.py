"""Jobs that wait for others. Until it is released, such a job has one task, in the stage `wait`."""

from levelfleet.core.errors import SpecError, cause_of
from levelfleet.jobs.kind import kind_for
from levelfleet.spec.base import JobSpec
from levelfleet.spec.references import UPLOAD_PREFIX, local_files
from levelfleet.store.jobs import ENDED, StoredJob
from levelfleet.store.origin import check_trust

_NOT_UPLOADED = "a file has to be uploaded, which Client.submit and the commands do"


def plan_or_hold(job: StoredJob, spec: JobSpec) -> None:
    """Outside a pipeline, what can be taken from a running job is taken as it is now."""
    for field, _, _ in local_files(spec.to_dict(), spec.sources):
        raise SpecError(f"{field}: {_NOT_UPLOADED}")
    check_trust(job, spec)
    awaited = {
        reference.job
        for reference in spec.references()
        if not reference.job.startswith(UPLOAD_PREFIX)
        and not job.store.job(reference.job).has_ended
        and (job["pipeline_id"] or spec.waits_for(reference))
    }
    if not awaited:
        return kind_for(job).plan()
    for source in sorted(awaited):
        job.await_job(source)
    job.tasks.add("wait")
    job.update(held=True)
    if spec.env_id and not job["method"]:  # until it has its policy, which says
        job.update(method=job.store.job(min(awaited))["method"])


def review(job: StoredJob) -> None:
    """Releases a held job if it can start, and ends it if it never can."""
    for source in (awaited := job.awaited()):
        if (state := source["state"]) in ENDED:
            error = f"it needs job {source.id}, which failed" if state == "failed" else None
            job.tasks.set_all(state, error)
            return job.log("warning", f"job {source.id}, which it needs, is {state}")
    if not awaited:
        try:
            with job.store.savepoint():
                job.tasks.clear()
                job.update(held=False)
                check_trust(job, job.spec)
                kind_for(job).plan()
        except Exception as error:  # its own failure, and not that of the job which has just ended
            job.tasks.set_all("failed", cause_of(error))

"""Sends a cluster the code, and the local policy and replay files, that a spec names."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from levelfleet.code.names import acts_by_users_code
from levelfleet.code.running import refuse_at_import
from levelfleet.core.errors import BadInput
from levelfleet.core.naming import is_id
from levelfleet.jobs.files import JobFiles, spec_of
from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import Overrides, SpecSource, folder_of, load_in
from levelfleet.spec.references import find_file, local_files
from levelfleet.spec.values import blame
from levelfleet.spec.workspace import Inheritance, Workspace
from levelfleet.store.home import Home, PathLike

OpenJob = Callable[[str], JobFiles]


def folders_in(home: Path) -> OpenJob:
    """From an id or a name to that job's files, whether or not a cluster runs there."""

    def open_job(job_id: str) -> JobFiles:
        from levelfleet.client.job_folder import JobFolder  # with NumPy
        from levelfleet.client.stored import stored_id

        job_id = job_id if is_id(job_id) else stored_id(Home(home), job_id)
        (job := JobFolder(home / "jobs" / job_id)).is_own = True
        return job

    return open_job


def load_spec(
    source: SpecSource, overrides: Overrides = (), home: PathLike | None = None
) -> JobSpec:
    """Resolves a spec given as a mapping or as the path of a YAML or JSON file.

    It takes a snapshot of the code that the spec names, and imports that to check it. Jobs that it
    names by anything but their ids are looked up in `home`.
    """
    workspace = Workspace(folder_of(source), id_of=lambda job: folders_in(Home(home).path)(job).id)
    return load_in(workspace, source, overrides)


def load_for_cluster(
    source: SpecSource, overrides: Overrides, open_job: OpenJob, is_remote: bool = False
) -> JobSpec:
    """Resolves a spec, and finds the files that it names: here, or else in the spec's folder."""
    refuse_at_import("submits a job")
    folder = folder_of(source)
    code_of = partial(_code_of, open_job)
    workspace = Workspace(folder, code_of, is_remote, id_of=lambda name: open_job(name).id)
    spec = load_in(workspace, source, overrides)
    return _with_files(spec, lambda name: str(find_file(name, folder)))


def with_uploads(spec: JobSpec, upload: Callable[[bytes], str]) -> JobSpec:
    @cache
    def send(path: str) -> str:
        try:
            return upload(Path(path).read_bytes())
        except (OSError, BadInput) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadInput(f"cannot use {path[:200]}: {reason}") from None

    for record in spec.code_records:
        upload(record.upload)
    return _with_files(spec, send)


def _code_of(open_job: OpenJob, job_id: str) -> Inheritance | None:
    try:
        spec = spec_of(job := open_job(job_id))
    except BadInput:  # the cluster will say why
        return None
    if not spec.code:
        return None
    record = spec.code.read_record(job.read)
    return Inheritance(record, acts_by_users_code(spec.to_dict()), job.is_trusted)


def _with_files(spec: JobSpec, replace: Callable[[str], str]) -> JobSpec:
    data = spec.to_dict()
    places = local_files(data, spec.sources)
    for key, child in spec.children.items():
        places += local_files(data["jobs"][key], child.sources)
    for field, section, key in places:
        with blame(field):
            section[key] = replace(section[key])
    return load_in(None, data) if places else spec

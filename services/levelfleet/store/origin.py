"""Where a job came from if it was not submitted here, and whether its code may run."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.files import write_atomically, write_json
from levelfleet.core.layout import ORIGIN_NAME, UNTRUSTED_NAME
from levelfleet.spec.base import JobSpec
from levelfleet.spec.references import UPLOAD_PREFIX
from levelfleet.spec.values import blame
from levelfleet.store.jobs import StoredJob

_VERSION = 1


@dataclass(frozen=True)
class Origin:
    forked_from: str | None = None
    """`ID@STEPS`, or the id of an experts job."""
    imported_from: str | None = None
    """The folder that it had in its first home."""

    def write(self, job_folder: Path) -> None:
        write_json(job_folder / ORIGIN_NAME, {"format_version": _VERSION} | asdict(self))

    @classmethod
    def read(cls, job_folder: Path) -> "Origin":
        with suppress(FileNotFoundError):
            fields = json.loads((job_folder / ORIGIN_NAME).read_bytes())
            if fields.pop("format_version") > _VERSION:
                raise BadInput(f"its {ORIGIN_NAME} is from a newer release; upgrade Levelfleet")
            return cls(**{name: value and str(value) for name, value in fields.items()})
        return cls()


def origin_of(job: StoredJob) -> dict[str, Any]:
    """As fields of its status."""
    return asdict(Origin.read(job.folder)) | {"untrusted": is_untrusted(job) or None}


def is_untrusted(job: StoredJob) -> bool:
    return (job.folder / UNTRUSTED_NAME).exists()


def distrust(job_folder: Path) -> None:
    text = (
        b"This job was imported. None of its code runs until `levelfleet trust` is given its id.\n"
    )
    write_atomically(job_folder / UNTRUSTED_NAME, text)


def require_trust(job: StoredJob) -> None:
    if is_untrusted(job):
        raise BadInput(
            f"job {job.id} was imported and names code, which can do all that you can; if you "
            f"trust it, run `levelfleet trust {job['pipeline_id'] or job.id}`"
        )


def check_trust(job: StoredJob, spec: JobSpec) -> None:
    """Refuses to let a job take what may run code from an imported one that is not trusted."""
    for reference in filter(spec.needs_trust_in, spec.references()):
        if not reference.job.startswith(UPLOAD_PREFIX):
            with blame(reference.field):
                require_trust(StoredJob(job.store, reference.job))

"""What a job's folder gets when the job ends, so that it can be read without the store."""

import logging
import time
from typing import TYPE_CHECKING

from levelfleet.coordinator.views import describe_job
from levelfleet.core.files import write_atomically
from levelfleet.core.formats.layout import STATUS_NAME, TENSORBOARD_FOLDER
from levelfleet.exporting.tensorboard import Events
from levelfleet.transport.status import dump_status

if TYPE_CHECKING:
    from levelfleet.coordinator.lifecycle import Lifecycle

_log = logging.getLogger(__name__)


def write_outcome(lifecycle: "Lifecycle", job_id: str) -> None:
    try:
        job, folder = (
            describe_job(lifecycle, job_id, {}, details=True),
            lifecycle.jobs_folder / job_id,
        )
        write_atomically(folder / STATUS_NAME, dump_status(job), durable=False)
        points, steps, solved = [], 0, 0
        for expert in sorted(job.experts, key=lambda expert: expert.steps):
            steps, solved = steps + expert.steps, solved + expert.solved
            values = {"charts/levels_solved": float(solved)}
            if expert.HasField("greedy_return"):
                values["charts/episodic_return"] = expert.greedy_return
            points += [(steps, time.time(), values)] if expert.steps else []
        if points:
            Events(folder / TENSORBOARD_FOLDER).write(points)
    except Exception as error:  # a full disk or a damaged file must not keep the job from ending
        _log.warning("%s: cannot write its outcome: %r", job_id, error)

"""Copies a job's metrics to Weights & Biases until its standard input closes.

It is a process of its own, so that neither a crash nor a hang in there can touch a job.
"""

import json
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from levelfleet.evaluation.results import Summary
from levelfleet.files import write_json
from levelfleet.layout import SPEC_NAME, STATUS_NAME, SUMMARY_NAME
from levelfleet.status import job_status, load_status
from levelfleet.tracking.metrics import MetricsFile
from levelfleet.tracking.names import tagged, tagged_scores

_POLL_SECONDS = 5.0
_FINAL_FACTS = ("state", "steps", "mean_return", "levels", "levels_solved")


def mirror(job_folder: Path, own_folder: Path) -> None:
    spec, marks_file = json.loads((job_folder / SPEC_NAME).read_text()), own_folder / "sent.json"
    run = _open_run(job_folder.name, spec, own_folder)
    # After a fault, steps are trained again. W&B cannot take any back, so the first ones stand.
    sent: dict[str, Any] = {"rows": 0, "scores": []}
    sent |= json.loads(marks_file.read_text()) if marks_file.exists() else {}
    is_last = False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
        for row in MetricsFile(job_folder).after(sent["rows"]):
            run.log(tagged(row) | {"global_step": row["steps"]})
            sent["rows"] = row["steps"]
        with suppress(FileNotFoundError):
            scores = Summary.loads((job_folder / SUMMARY_NAME).read_bytes()).scores
            for steps, values in sorted(tagged_scores(scores).items()):
                if steps not in sent["scores"]:
                    run.log(values | {"eval/step": steps})
                    sent["scores"].append(steps)
        write_json(marks_file, sent)
    with suppress(FileNotFoundError):
        job = job_status(load_status((job_folder / STATUS_NAME).read_bytes())).to_dict()
        run.summary.update({name: job[name] for name in _FINAL_FACTS if name in job})
    run.finish()


def _open_run(job_id: str, spec: dict[str, Any], folder: Path) -> Any:
    try:
        import wandb
    except ImportError:
        sys.exit("wandb is not installed; install Levelfleet with its extra, as '.[wandb]'")
    # The coordinator's machine, code and console say nothing about the job.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off", quiet=True
    )
    options = {"id": job_id, "name": spec["name"], "group": spec["method"], "config": spec}
    run = wandb.init(**spec["wandb"], **options, resume="allow", dir=folder, settings=settings)
    run.define_metric("*", step_metric="global_step")
    run.define_metric("eval/*", step_metric="eval/step")
    return run


if __name__ == "__main__":
    mirror(*map(Path, sys.argv[1:]))

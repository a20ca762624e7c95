"""Copies a job's metrics to Weights & Biases until its standard input closes.

It is a process of its own, so that neither a crash nor a hang in there can touch a job.
"""

import json
import secrets
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from levelfleet.core.errors import MissingLibrary, explain_missing_libraries
from levelfleet.core.files import write_json
from levelfleet.core.formats.metrics import MetricsFile
from levelfleet.core.layout import SPEC_NAME, STATUS_NAME, SUMMARY_NAME
from levelfleet.exporting.metric_names import tagged, tagged_scores
from levelfleet.exporting.results import Summary
from levelfleet.transport.status import job_status, load_status

_POLL_SECONDS = 5.0
_FINAL_FACTS = ("state", "steps", "mean_return", "levels", "levels_solved")
# W&B shows these as finished, failed and killed.
_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 255}
# Where two patterns match a key, W&B picks one at random.
_AXES = {
    "charts/*": "global_step",
    "losses/*": "global_step",
    "timings/*": "global_step",
    "eval/*": "eval/step",
}


def mirror(job_folder: Path, own_folder: Path) -> None:
    marks_file = own_folder / "sent.json"
    sent = _read_marks(marks_file, job_folder)
    write_json(marks_file, sent)
    run = _open_run(sent["run"], json.loads((job_folder / SPEC_NAME).read_text()), own_folder)
    if not run.offline:  # what an earlier process logged may never have arrived
        sent["rows"], arrived = run.summary.get("global_step", 0), run.summary.get("eval/count", 0)
        del sent["points"][arrived:]
    is_last = False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
        _log_news(run, job_folder, sent)
        write_json(marks_file, sent)
    _finish(run, job_folder)


def _read_marks(marks_file: Path, job_folder: Path) -> dict[str, Any]:
    """A copy of a home gets runs of its own, so that it cannot write into the original's."""
    fresh = {"folder": str(job_folder), "run": job_folder.name, "rows": 0, "points": []}
    sent = fresh | (json.loads(marks_file.read_text()) if marks_file.exists() else {})
    if sent["folder"] != fresh["folder"]:
        return fresh | {"run": f"{job_folder.name}-{secrets.token_hex(3)}"}
    return sent


def _log_news(run: Any, job_folder: Path, sent: dict[str, Any]) -> None:
    # After a fault, steps are trained again. W&B cannot take any back, so the first ones stand.
    for row in MetricsFile(job_folder).after(sent["rows"]):
        run.log(tagged(row) | {"global_step": row["steps"]})
        sent["rows"] = row["steps"]
    with suppress(FileNotFoundError):
        scores = Summary.loads((job_folder / SUMMARY_NAME).read_bytes()).scores
        for steps, values in sorted(tagged_scores(scores).items()):
            if (point := values | {"eval/step": steps}) not in sent["points"]:
                sent["points"].append(point)
                run.log(point | {"eval/count": len(sent["points"])})


def _finish(run: Any, job_folder: Path) -> None:
    try:
        job = job_status(load_status((job_folder / STATUS_NAME).read_bytes())).to_dict()
    except FileNotFoundError:  # the cluster is stopping, and the job has not ended
        run.mark_preempting()
        return run.finish(exit_code=1)
    run.summary.update({name: job[name] for name in _FINAL_FACTS if name in job})
    run.finish(exit_code=_EXIT_CODES[job["state"]])


def _open_run(run_id: str, spec: dict[str, Any], folder: Path) -> Any:
    try:
        import wandb
    except ImportError:  # a broken install is mended in the same way as a missing one
        raise ModuleNotFoundError(name="wandb") from None
    # The coordinator's machine, code and console say nothing about the job.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off", quiet=True
    )
    options = {"id": run_id, "name": spec["name"], "group": spec["method"], "config": spec}
    run = wandb.init(**spec["wandb"], **options, resume="allow", dir=folder, settings=settings)
    for pattern, axis in _AXES.items():
        run.define_metric(pattern, step_metric=axis)
    return run


def main() -> None:
    try:
        with explain_missing_libraries():
            mirror(*map(Path, sys.argv[1:]))
    except MissingLibrary as error:
        sys.exit(str(error))

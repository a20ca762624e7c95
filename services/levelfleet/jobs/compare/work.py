"""The task that compares runs."""

import json
from collections.abc import Callable
from functools import partial

from levelfleet.core.errors import BadInput, TaskError
from levelfleet.core.records import Ending, Records, TaskFiles
from levelfleet.jobs.compare.comparison import compare
from levelfleet.jobs.compare.runs import read_runs
from levelfleet.spec.stages import Order


def compare_runs(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    plan = json.loads(order.plan)

    def read(paths: dict[str, str], name: str) -> bytes:
        return records.read_file(paths[name]) if name in paths else b""

    try:
        runs = []
        for job, paths in plan["runs"].items():
            runs += read_runs(job, partial(read, paths), plan["suite"])
        comparison = compare(runs, plan["interval"], check_stop)
    except BadInput as error:
        raise TaskError(str(error)) from None
    for warning in comparison.warnings:
        records.log("warning", warning)
    records.save(0, TaskFiles(output=comparison.dumps()))
    return Ending("finished")

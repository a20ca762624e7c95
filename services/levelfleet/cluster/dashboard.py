"""Runs Ray's dashboard, with what each worker is doing in the Repr column of its list of actors.

Ray reads an actor's repr only once, and a worker serves many jobs. The dashboard's processes import
this module again, so the change reaches the one that serves the list.
"""

import runpy
from typing import Any

from ray.dashboard.modules.node.datacenter import DataOrganizer

_describe = DataOrganizer._get_actor_info


async def _describe_with_job(row: Any) -> Any:
    if (actor := await _describe(row)) and actor["state"] == "ALIVE":
        prefix = f"{actor['name']}: "  # as the worker writes it into its command line
        for argument in (actor["processStats"] or {}).get("cmdline") or ():
            if argument.startswith(prefix):
                actor["reprName"] = argument.removeprefix(prefix)
    return actor


DataOrganizer._get_actor_info = staticmethod(_describe_with_job)

if __name__ == "__main__":
    runpy.run_module("ray.dashboard.dashboard", run_name="__main__")

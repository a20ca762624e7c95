"""The best that search has found on a level, from its job's files."""

from levelfleet.core.formats.solution import Solution
from levelfleet.core.layout import SOLUTION_NAME, task_folder_name
from levelfleet.jobs.experts.search.checkpoint import SearchCheckpoint
from levelfleet.jobs.files import JobFiles, read_if_there


def best_route(job: JobFiles, level: int) -> bytes:
    """Where nothing has paid yet, the longest way that search keeps shows how far it has got."""
    folder = task_folder_name(level)
    stored = read_if_there(job, folder + SOLUTION_NAME)
    if stored and (actions := Solution.loads(stored).actions):
        return actions
    saved = [path for path in job.files() if path.startswith(f"{folder}checkpoints/step-")]
    if not saved:
        return b""
    state = SearchCheckpoint.loads(job.read(saved[-1]))
    if state.route or not state.search:
        return (state.route or state.best).actions
    tables = (table for _, table in state.search.archive.tables())
    ways = (cell.best.route.actions for table in tables for cell in table.cells.values())
    return state.search.best.actions or max(ways, key=len, default=b"")

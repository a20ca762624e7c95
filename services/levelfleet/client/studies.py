"""Several jobs at once, by their ids or folders. It needs no cluster."""

from functools import partial
from typing import TYPE_CHECKING

from levelfleet.client.client import Client
from levelfleet.client.comparing import Jobs, by_method, compare_jobs
from levelfleet.client.offline import list_jobs, open_job
from levelfleet.core.errors import explain_missing_libraries
from levelfleet.exporting.results import Comparison
from levelfleet.store.home import Home, PathLike

if TYPE_CHECKING:
    from pandas import DataFrame


@explain_missing_libraries()
def compare(
    jobs: Jobs,
    suite: str | None = None,
    interval: str | None = None,
    *,
    home: PathLike | None = None,
    address: str | None = None,
) -> Comparison:
    """Aggregates evaluated jobs, or pipelines of them. A mapping names their methods."""
    named = by_method(jobs, partial(open_job, home=home, address=address))
    return compare_jobs(named, suite, interval)


@explain_missing_libraries()
def load_runs(
    jobs: Jobs | None = None, *, home: PathLike | None = None, address: str | None = None
) -> "DataFrame":
    """A row for each run on each game, with its options. By default, of every job."""
    from levelfleet.client import frames

    if address or Home(home).cluster():
        with Client(address, home=home) as client:
            return client.runs(jobs)
    jobs = frames.studies_among(list_jobs(home)) if jobs is None else jobs
    return frames.runs(by_method(jobs, partial(open_job, home=home)))

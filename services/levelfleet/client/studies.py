"""Several jobs at once, by their ids or folders. It needs no cluster."""

from functools import partial

from levelfleet.client.comparing import Jobs, by_method, compare_jobs
from levelfleet.client.offline import open_job
from levelfleet.core.errors import explain_missing_libraries
from levelfleet.exporting.results import Comparison
from levelfleet.store.home import PathLike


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

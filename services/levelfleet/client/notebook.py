"""Progress in a notebook's cell."""

import math
import sys
import time
from collections.abc import Callable

from levelfleet.client.handle import JobHandle, card_of
from levelfleet.jobs.status import JobStatus


def notebook_progress(job: JobHandle) -> Callable[[JobStatus], None]:
    """Outside a notebook, what it returns does nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or "text/html" not in shell.display_formatter.active_types:
        return lambda status: None

    from IPython.display import HTML, DisplayHandle

    cell, due = DisplayHandle(), -math.inf

    def show(status: JobStatus) -> None:
        nonlocal due
        if (began := time.monotonic()) >= due or status.done:
            card = HTML(card_of(job, status))
            (cell.display if due == -math.inf else cell.update)(card)
            due = began + max(1.0, 100 * (time.monotonic() - began))

    return show

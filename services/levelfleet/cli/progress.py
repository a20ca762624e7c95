"""Live progress on stderr: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from levelfleet.cli.output import print_warnings, say, score
from levelfleet.core.times import duration
from levelfleet.jobs.status import JobStatus

_LINE_SECONDS = 5.0


def describe(job: JobStatus) -> str:
    parts = [f"{job.steps:,} steps"]
    if not job.done:
        parts.append(f"{job.steps_per_second:,.0f} steps/s")
    if job.normalised_return is not None:
        parts.append(f"normalised return {score(job.normalised_return)}")
    elif returns := job.game_returns:
        parts.append(f"mean returns {' '.join(map(score, returns.values()))}")
    elif job.progress_unit in ("steps", "levels"):
        parts.append(f"mean return {score(job.mean_return)}")
    else:
        done = f"{job.tasks_done}/{job.tasks} {job.progress_unit} done"
        parts = [done, *parts] if job.budget else [done]
    if job.levels:
        parts.append(f"{job.levels_solved}/{job.levels} levels solved")
    if job.waiting or job.done:
        parts.append(job.waiting or job.state)
    elif job.seconds_left is not None:
        parts.append(f"{duration(job.seconds_left)} left")
    return ", ".join(parts)


@contextmanager
def live_progress(has_bar: bool = True) -> Iterator[Callable[[JobStatus], None]]:
    console = Console(stderr=True)
    has_bar = has_bar and console.is_terminal
    columns = (BarColumn(bar_width=14), TextColumn("{task.description}", markup=False))
    warned: set[str] = set()
    printed_at = float("-inf")
    with Progress(*columns, console=console, transient=True, disable=not has_bar) as bar:
        row = bar.add_task("", total=1)

        def show(job: JobStatus) -> None:
            nonlocal printed_at
            print_warnings(warning for warning in job.warnings if warning not in warned)
            warned.update(job.warnings)
            if has_bar:
                bar.update(row, completed=job.share_done, description=describe(job))
            elif job.done or time.monotonic() - printed_at >= _LINE_SECONDS:
                printed_at = time.monotonic()
                say(describe(job))

        yield show

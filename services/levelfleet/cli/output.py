"""What commands print. Results go to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from levelfleet.client.results import Expert, JobStatus

_SHOWN_LEVELS = 50


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_error(message: str, as_json: bool) -> None:
    say("\n".join(f"error: {line}" for line in message.splitlines()))
    if as_json:
        print_json({"error": message})


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def score(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def print_job(job: "JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(job.to_dict())
        return
    facts = {
        "job": f"{job.id} ({job.name})",
        "state": job.state + (f": {job.waiting}" if job.waiting else ""),
        "error": job.error,
        "steps": f"{job.steps:,} of {'at most ' * bool(job.levels)}{job.budget:,}",
        "checkpoint": f"{job.checkpoint_steps:,}" if not job.levels else None,
        "speed": f"{job.steps_per_second:,.0f} steps/s" if job.steps_per_second else None,
        "return": None if job.mean_return is None else score(job.mean_return),
        "solved": f"{job.levels_solved} of {job.levels} levels" if job.levels else None,
        "workers": ", ".join(f"{w.name} ({w.host}, pid {w.pid})" for w in job.workers),
        "policy": job.policy,
        "folder": job.folder,
    }
    print_table([(name, value) for name, value in facts.items() if value])
    if job.experts:
        rows = [
            (
                *(e.level, _verdict(e), score(e.greedy_return), f"{e.steps:,}"),
                *(f"{e.cpu_seconds:.1f}", e.policy),
            )
            for e in job.experts[:_SHOWN_LEVELS]
        ]
        print()
        print_table([("LEVEL", "RESULT", "RETURN", "STEPS", "CPU S", "POLICY"), *rows])
        if len(job.experts) > _SHOWN_LEVELS:
            print(f"... and {len(job.experts) - _SHOWN_LEVELS} more; --json prints them all")


def _verdict(expert: "Expert") -> str:
    if expert.state != "succeeded":
        return f"solved, {expert.state}" if expert.solved else expert.state
    if not expert.solved:
        return f"unsolved ({(expert.reason or '').partition(':')[0]})"
    return "solved" if expert.robustness is None else f"solved, {expert.robustness:.0%} robust"

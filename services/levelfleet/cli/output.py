"""What commands print. Results go to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from levelfleet.cli.stdout import tell

if TYPE_CHECKING:
    from levelfleet.core.formats.results import Comparison, Estimate, Score
    from levelfleet.jobs.status import Expert, JobStatus

_SHOWN_LEVELS = 50


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    tell(json.dumps(document, indent=2))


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
        tell("  ".join(map(str.ljust, row, widths)).rstrip())


def score(value: "float | Estimate | None") -> str:
    return "-" if value is None else f"{value:.2f}"


def size(count: int | None) -> str:
    from rich.filesize import decimal

    return "-" if count is None else decimal(count, separator="").replace("bytes", "B")


def print_job(job: "JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(job.to_dict())
        return
    facts = {
        "job": f"{job.id} ({job.name})",
        "state": job.state + (f": {job.waiting}" if job.waiting else ""),
        "error": job.error,
        "steps": f"{job.steps:,} of {'at most ' * bool(job.levels)}{job.budget:,}"
        if job.budget
        else None,
        "checkpoint": f"{job.checkpoint_steps:,}" if job.progress_unit == "steps" else None,
        "speed": f"{job.steps_per_second:,.0f} steps/s" if job.steps_per_second else None,
        "return": None if job.mean_return is None else score(job.mean_return),
        "solved": f"{job.levels_solved} of {job.levels} levels" if job.levels else None,
        "workers": ", ".join(
            f"{w.name} ({w.device or 'starting'}, {w.host}, pid {w.pid})" for w in job.workers
        ),
        "policy": job.policy,
        "replays": job.replays,
        "pipeline": job.pipeline,
        "folder": job.folder,
    }
    shown = [(name, value) for name, value in facts.items() if value]
    print_table(shown + [("changed", change) for change in job.changes])
    if job.experts:
        rows = [
            (
                *(e.level, _verdict(e), score(e.greedy_return), f"{e.steps:,}"),
                *(f"{e.cpu_seconds:.1f}", e.policy),
            )
            for e in job.experts[:_SHOWN_LEVELS]
        ]
        tell()
        print_table([("LEVEL", "RESULT", "RETURN", "STEPS", "CPU S", "POLICY"), *rows])
        if len(job.experts) > _SHOWN_LEVELS:
            tell(f"... and {len(job.experts) - _SHOWN_LEVELS} more; --json prints them all")
    if job.scores:
        tell()
        _print_scores(job.scores)
    if job.jobs:
        children = [(m.id, m.state, m.kind, score(m.mean_return), m.name) for m in job.jobs]
        tell()
        print_table([("ID", "STATE", "KIND", "RETURN", "NAME"), *children])
    for comparison in filter(None, (each.comparison for each in (job, *job.jobs))):
        tell()
        print_comparison(comparison)
        print_warnings(comparison.warnings)


def _print_scores(scores: Sequence["Score"]) -> None:
    from levelfleet.core.formats.results import notes_on

    fields = ("mean", "deviation", "p10", "median", "p90", "normalised", "gap")
    rows = [
        (f"{s.steps:,}", s.suite, s.split, s.episodes, *(score(getattr(s, f)) for f in fields))
        for s in scores[-_SHOWN_LEVELS:]
    ]
    print_table([("STEPS", "SUITE", "LEVELS", "EPISODES", *map(str.upper, fields)), *rows])
    for note in notes_on(scores):
        tell(f"note: {note}")


def print_comparison(comparison: "Comparison") -> None:
    methods = comparison.methods
    aggregates = [
        (m.method, m.seeds, *map(score, (m.iqm, m.mean, m.optimality_gap))) for m in methods
    ]
    print_table([("METHOD", "SEEDS", "IQM", "MEAN", "OPTIMALITY GAP"), *aggregates])
    returns = [(game, *(f"{m.returns[game]:.2f}" for m in methods)) for game in comparison.games]
    tell()
    print_table([("RETURN ON", *(m.method for m in methods)), *returns])
    if len(methods) > 1:
        chances = [
            (m.method, *(None if o is m else f"{m.improves_on[o.method]:.2f}" for o in methods))
            for m in methods
        ]
        tell()
        print_table([("CHANCE TO BEAT", *(m.method for m in methods)), *chances])
    tell(f"\nbrackets hold {comparison.interval} 95% intervals")
    for note in comparison.notes:
        tell(f"note: {note}")


def _verdict(expert: "Expert") -> str:
    if expert.state != "succeeded":
        return f"solved, {expert.state}" if expert.solved else expert.state
    if not expert.solved:
        return f"unsolved ({(expert.reason or '').partition(':')[0]})"
    return "solved" if expert.robustness is None else f"solved, {expert.robustness:.0%} robust"

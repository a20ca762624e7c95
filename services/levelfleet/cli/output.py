"""What commands print. Results go to stdout, and all else to stderr."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from levelfleet.core.formats.trials import Trial, ranked, value_text, values_text
from levelfleet.core.times import duration, moment
from levelfleet.store.home import resume_command

if TYPE_CHECKING:
    from levelfleet.exporting.results import Comparison, Estimate, Score
    from levelfleet.jobs.status import Expert, JobStatus

_SHOWN_LEVELS = 50
_results: TextIO | None = None


def reserve_stdout() -> None:
    """Keeps stdout for the result, whatever envs, plug-ins and their programs print.

    It is never given back, since C buffers and exit handlers print after the command.
    """
    global _results
    _results = stdout = sys.stdout
    if stdout is sys.__stdout__ and isinstance(stdout, io.TextIOWrapper) and sys.stderr:
        # A job's name may not fit the locale.
        _results = os.fdopen(os.dup(1), "w", 1, stdout.encoding, "backslashreplace")
        os.dup2(2, 1)
    sys.stdout = sys.stderr


def tell(text: object = "") -> None:
    """Prints a line of the result."""
    print(text, file=_results, flush=True)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    tell(json.dumps(document, indent=2))


def print_result(document: Any, text: object, as_json: bool) -> None:
    tell(json.dumps(document, indent=2) if as_json else text)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def score(value: "float | Estimate | None") -> str:
    return "-" if value is None else f"{value:.2f}"


def size(count: int) -> str:
    """Of bytes."""
    from rich.filesize import decimal

    return decimal(count, separator="").replace("bytes", "B")


def print_job(job: "JobStatus", as_json: bool) -> None:
    if as_json:
        return print_json(job.to_dict())
    tell("\n\n".join(_job_sections(job)))
    for comparison in filter(None, (each.comparison for each in (job, *job.jobs))):
        tell(f"\n{comparison_text(comparison)}")
        print_warnings(comparison.warnings)
    if job.state == "cancelled":
        say(f"to go on: {resume_command(job.id, job.folder)}")


def _job_sections(job: "JobStatus") -> Iterator[str]:
    budget = f"{'at most ' * bool(job.levels or job.trials)}{job.budget:,}"
    facts = {
        "job": f"{job.id} ({job.name})",
        "tags": ", ".join(job.tags),
        "state": job.state + (f": {job.waiting}" if job.waiting else ""),
        "host": job.host,
        "error": job.error,
        "steps": f"{job.steps:,} of {budget}" if job.budget else None,
        "checkpoint": f"{job.checkpoint_steps:,}" if job.progress_unit == "steps" else None,
        "speed": f"{job.steps_per_second:,.0f} steps/s" if job.steps_per_second else None,
        "time left": None if job.seconds_left is None else duration(job.seconds_left),
        "took": duration(job.seconds_run) if job.done and job.seconds_run else None,
        "ended": job.finished_at and moment(job.finished_at),
        "return": None if job.mean_return is None else score(job.mean_return),
        "normalised": None if job.normalised_return is None else score(job.normalised_return),
        "solved": f"{job.levels_solved} of {job.levels} levels" if job.levels else None,
        "workers": ", ".join(
            f"{w.name} ({w.device or 'starting'}, {w.host}, pid {w.pid})" for w in job.workers
        ),
        "policy": job.policy,
        "replays": job.replays,
        "trials": f"{job.tasks_done} of {job.tasks} have ended" if job.trials else None,
        "best": _best_text(job),
        "best spec": job.best_spec,
        "pipeline": job.pipeline,
        "fork of": job.forked_from,
        "imported": job.imported_from and f"from {job.imported_from}",
        "code": job.untrusted and f"not trusted; `levelfleet trust {job.pipeline or job.id}`",
        "folder": job.folder,
    }
    shown = [(name, value) for name, value in facts.items() if value]
    yield table(shown + [("changed", change) for change in job.changes])
    if returns := job.game_returns:
        yield table([("GAME", "TRAINING RETURN"), *((g, score(r)) for g, r in returns.items())])
    if job.experts:
        yield _experts_text(job.experts)
    if job.scores:
        yield _scores_text(job.scores)
    for search in (each for each in job.jobs if each.best_trial):
        yield f"the best of {search.name}: {_best_text(search)}"
    if job.trials:
        yield _trials_text(job.trials)
    elif job.jobs:
        children = [(m.id, m.state, m.kind, score(m.mean_return), m.name) for m in job.jobs]
        yield table([("ID", "STATE", "KIND", "RETURN", "NAME"), *children])


def _best_text(job: "JobStatus") -> str | None:
    best = job.best_trial
    return f"trial {best.number}, with {values_text(best.values)}" if best else None


def _trials_text(trials: Sequence[Trial]) -> str:
    """The best first."""
    shown = ranked(trials)[:_SHOWN_LEVELS]
    rows = [
        (
            t.number,
            t.state,
            score(t.score),
            f"{t.steps:,}",
            t.job,
            *map(value_text, t.values.values()),
        )
        for t in shown
    ]
    lines = [table([("TRIAL", "STATE", "SCORE", "STEPS", "JOB", *trials[0].values), *rows])]
    lines += [f"trial {t.number}: {t.error.strip().splitlines()[-1]}" for t in shown if t.error]
    if hidden := len(trials) - len(shown):
        lines.append(f"... and {hidden} more; --json prints them all")
    return "\n".join(lines)


def _experts_text(experts: Sequence["Expert"]) -> str:
    rows = [
        (
            *(e.level, _verdict(e), score(e.greedy_return), f"{e.steps:,}"),
            *(f"{e.cpu_seconds:.1f}", e.policy),
        )
        for e in experts[:_SHOWN_LEVELS]
    ]
    text = table([("LEVEL", "RESULT", "RETURN", "STEPS", "CPU S", "POLICY"), *rows])
    hidden = len(experts) - len(rows)
    return f"{text}\n... and {hidden} more; --json prints them all" if hidden else text


def _scores_text(scores: Sequence["Score"]) -> str:
    from levelfleet.exporting.results import notes_on

    fields = ("mean", "deviation", "p10", "median", "p90", "normalised", "gap")
    each = sum(s.steps == scores[-1].steps for s in scores)
    shown = max(_SHOWN_LEVELS // each, 1) * each  # whole evaluations
    rows = [("STEPS", "SUITE", "GAME", "LEVELS", "EPISODES", *map(str.upper, fields))]
    for s in scores[-shown:]:
        figures = (score(getattr(s, field)) for field in fields)
        rows.append((f"{s.steps:,}", s.suite, s.env, s.split, str(s.episodes), *figures))
    if len({s.env for s in scores}) == 1:
        rows = [row[:2] + row[3:] for row in rows]
    return with_notes(table(rows), notes_on(scores))


def comparison_text(comparison: "Comparison") -> str:
    methods, names = comparison.methods, [m.method for m in comparison.methods]
    totals = [(m.method, m.seeds, *map(score, (m.iqm, m.mean, m.optimality_gap))) for m in methods]
    returns = [(game, *(score(m.returns[game]) for m in methods)) for game in comparison.games]
    sections = [
        table([("METHOD", "SEEDS", "IQM", "MEAN", "OPTIMALITY GAP"), *totals]),
        table([("RETURN ON", *names), *returns]),
    ]
    if len(methods) > 1:
        chances = [(m.method, *(score(m.improves_on.get(n)) for n in names)) for m in methods]
        sections.append(table([("CHANCE TO BEAT", *names), *chances]))
    sections.append(f"brackets hold {comparison.interval} 95% intervals")
    return with_notes("\n\n".join(sections), comparison.notes)


def with_notes(text: str, notes: Iterable[str]) -> str:
    return "\n".join([text, *(f"note: {note}" for note in notes)])


def _verdict(expert: "Expert") -> str:
    if expert.state != "succeeded":
        return f"solved, {expert.state}" if expert.solved else expert.state
    if not expert.solved:
        return f"unsolved ({(expert.reason or '').partition(':')[0]})"
    return "solved" if expert.robustness is None else f"solved, {expert.robustness:.0%} robust"

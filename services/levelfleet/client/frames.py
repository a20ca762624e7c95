"""Jobs as Pandas data frames.

Each begins with `method`, `game` and `seed`. Whole numbers, flags and text have Pandas' nullable
types, so that a column's type does not depend on what is missing from it.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from io import BytesIO
from typing import Any

import numpy as np
import pandas
from pandas import DataFrame

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.metrics import rows_by_game
from levelfleet.core.layout import EPISODES_NAME, LEVELS_FOLDER, METRICS_NAME
from levelfleet.exporting.results import AGGREGATES, Comparison, Estimate, Score
from levelfleet.jobs.files import JobFiles, method_and_seed, metrics_of, read_if_there, spec_fields
from levelfleet.jobs.status import Expert, JobStatus
from levelfleet.spec.base import flat_fields
from levelfleet.spec.envs import is_several_games
from levelfleet.spec.values import as_list
from levelfleet.store.episodes import COLUMNS

_DTYPES = {
    bool: "boolean", int: "Int64", float: "float64", str: "string",
    "bool": "boolean", "int64": "Int64", "float64": "float64", "string": "string",
}  # fmt: skip
_LABELS = {"method": "string", "game": "string", "seed": "Int64"}
_JOB = {"job": "string", "name": "string"}
_COUNTS = ("steps", "level", "episodes", "phase", "weight_version", "levels_scored")
_RUN = _JOB | {
    "kind": "string", "state": "string", "pipeline": "string", "steps_done": "Int64",
    "mean_return": "float64",
}  # fmt: skip
_TRIAL = {
    "search": "string", "trial": "Int64", "state": "string", "score": "float64",
    "steps_done": "Int64", "best": "boolean", "job": "string", "error": "string",
}  # fmt: skip


def _types_of(record: type) -> dict[str, str]:
    return {f.name: _DTYPES[getattr(f.type, "__args__", [f.type])[0]] for f in fields(record)}


_SCORE, _EPISODE = _types_of(Score), {name: _DTYPES[kind] for name, kind in COLUMNS.items()}
_EXPERT = {name.removeprefix("greedy_"): kind for name, kind in _types_of(Expert).items()}


def metrics(job: JobFiles, status: JobStatus) -> DataFrame:
    rows, ids = metrics_of(job), []
    if rows and is_several_games(status.env):
        ids = spec_fields(job)["env"]["id"]
        rows = [each for row in rows for each in rows_by_game(row, ids)]
    for folder, *rest in (path.split("/") for path in job.files()):
        if folder == LEVELS_FOLDER and rest[1:] == [METRICS_NAME]:
            rows += [{"level": int(rest[0])} | row for row in metrics_of(job, int(rest[0]))]
    names = dict.fromkeys(["level"] * bool(status.levels) + ["steps"])
    names |= dict.fromkeys(name for row in rows for name in row)
    table = _typed(rows, {name: "Int64" if name in _COUNTS else "float64" for name in names})
    if "level" in table:
        table = table.sort_values(["level", "steps"], ignore_index=True)
    games: Any = status.env or None
    if ids:
        games = ids * (len(table) // len(ids))
    elif "phase" in table:
        spec = spec_fields(job)
        ids = [each["env"]["id"] for each in (spec, *spec["phases"])]
        games = table["phase"].map(dict(enumerate(ids)))
    return _labelled(table, job, games)


def results(job: JobFiles, status: JobStatus) -> DataFrame:
    if status.kind == "compare":
        return _methods(status.comparison)
    if (experts := status.to_dict().get("experts")) is not None:
        return _labelled(_typed(experts, _EXPERT), job, status.env)
    try:
        data = read_if_there(job, EPISODES_NAME)
        table = pandas.read_parquet(BytesIO(data)) if data else DataFrame()
    except (ValueError, OSError) as error:
        raise BadInput(f"cannot read the episodes of job {job.id}: {error}") from None
    if len(table) and "env" not in table:  # the last release had one game in each suite
        table["env"] = table["suite"].map({score.suite: score.env for score in status.scores})
    table = table.reindex(columns=list(_EPISODE)).astype(_EPISODE)
    return _labelled(table, job, table["env"])


def scores(job: JobFiles, status: JobStatus) -> DataFrame:
    table = _typed(map(asdict, status.scores), _SCORE)
    return _labelled(table, job, table["env"])


def trials(job: JobFiles) -> DataFrame:
    """With a column for each field that was searched."""
    status, rows = job.status(), []
    for search in (each for each in (status, *status.jobs) if each.trials):
        method, seed = method_and_seed(job if search is status else job.member(search.id))
        own, best = {"method": method, "game": search.env, "seed": seed}, search.best_trial
        for t in search.trials:
            row = own | {"search": search.id, "trial": t.number, "state": t.state, "score": t.score}
            row |= {"steps_done": t.steps, "best": t is best, "job": t.job, "error": t.error}
            rows.append(row | t.values)
    types = _LABELS | _TRIAL
    for name in dict.fromkeys(name for row in rows for name in row if name not in types):
        types[name] = _common_type([row[name] for row in rows if row.get(name) is not None])
    return _typed(rows, types)


def of_members(table_of: Callable[[JobFiles, JobStatus], DataFrame], job: JobFiles) -> DataFrame:
    """Its own table, or those of its jobs under each other."""
    if not (status := job.status()).jobs:
        return table_of(job, status)
    tables = [
        table_of(member, its).assign(job=its.id, name=its.name).astype(_JOB)
        for member, its in _leaves(job, status)
    ]
    filled = [table for table in tables if len(table)] or tables
    types = {name: kind for table in filled for name, kind in table.dtypes.items()}
    whole = [table.reindex(columns=list(types)).astype(types) for table in filled]
    return pandas.concat(whole, ignore_index=True)


def _leaves(job: JobFiles, status: JobStatus) -> Iterable[tuple[JobFiles, JobStatus]]:
    if not status.jobs:
        yield job, status
    for child in status.jobs:
        member = job.member(child.id)
        # Trials are no runs of a study.
        yield from [(member, child)] if child.trials else _leaves(member, member.status())


def studies_among(jobs: Iterable[JobStatus]) -> list[JobStatus]:
    """Those of a home's that hold all its runs, and no trials."""
    return [job for job in jobs if not job.pipeline and job.kind != "tune"]


def runs(jobs: Iterable[tuple[str | None, JobFiles]]) -> DataFrame:
    """Each job comes with the name of its method, or None for its own."""
    found: dict[tuple[str | None, str], tuple[JobFiles, JobStatus]] = {}
    for method, job in jobs:
        if (method, job.id) not in found:  # as one of a pipeline's
            found |= {(method, each[1].id): each for each in _leaves(job, job.status())}
    rows = [row for (method, _), each in found.items() for row in _run_rows(*each, method)]
    types = _LABELS | _RUN
    names = sorted({name for row in rows for name in row} - types.keys(), key=_scores_first)
    for name in names:
        types[name] = _common_type([row[name] for row in rows if row.get(name) is not None])
    return _typed(rows, types)


def _scores_first(name: str) -> tuple[bool, str]:
    return not name.startswith(("return.", "normalised.")), name


def _run_rows(job: JobFiles, status: JobStatus, named: str | None) -> Iterable[dict[str, Any]]:
    """One for each game of a job that trains or plays. A search's fields are no run's."""
    if "env" not in (spec := spec_fields(job)) or status.kind == "tune":
        return
    method, seed = method_and_seed(job)
    options = flat_fields(spec)
    if "policy" in spec:  # `seed` is that of the training
        options["evaluation.seed"] = options.get("seed")
    own = {"method": named or method, "seed": seed, "job": status.id, "steps_done": status.steps}
    own |= {name: getattr(status, name) for name in ("name", "kind", "state", "pipeline")}
    newest = [score for score in status.scores if score.steps == status.scores[-1].steps]
    trained = as_list(spec["env"]["id"])
    for game in dict.fromkeys([*trained, *(score.env for score in newest)]):
        overall = status.mean_return if trained == [game] else None
        row = options | own | {"game": game, "mean_return": status.game_returns.get(game, overall)}
        # Where a suite has both kinds of level, its score on all of them stands.
        for score in sorted((s for s in newest if s.env == game), key=lambda s: s.split == "all"):
            row[f"return.{score.suite}"] = score.mean
            row[f"normalised.{score.suite}"] = score.normalised
        yield row


def _common_type(values: list[Any]) -> str:
    kinds = {type(value) for value in values}
    if kinds == {int}:
        return "Int64" if max(map(abs, values)) < 2**63 else "string"
    return "boolean" if kinds == {bool} else "float64" if kinds <= {int, float} else "string"


def _methods(comparison: Comparison | None) -> DataFrame:
    rows: dict[str, dict[str, Any]] = {}
    ends = [field.name for field in fields(Estimate)]
    types = {"seeds": "Int64"} | {f"{name}.{end}": "float64" for name in AGGREGATES for end in ends}
    if comparison:
        game = comparison.games[0] if len(comparison.games) == 1 else None
        rows = {m.method: {"method": m.method, "game": game} for m in comparison.methods}
        for start, methods in (("", comparison.methods), ("train.", comparison.training)):
            for m in methods:
                estimates = {name: getattr(m, name) for name in AGGREGATES}
                estimates |= {f"returns.{name}": each for name, each in m.returns.items()}
                estimates |= {f"improves_on.{name}": each for name, each in m.improves_on.items()}
                values = {
                    f"{start}{name}.{end}": getattr(each, end, None)
                    for name, each in estimates.items()
                    for end in ends
                }
                rows[m.method] |= values | {"seeds": m.seeds}
                types |= dict.fromkeys(values, "float64")
    return _typed(rows.values(), _LABELS | types)


def _typed(rows: Iterable[Mapping[str, Any]], types: Mapping[str, str]) -> DataFrame:
    """Column by column, so that no whole number passes through a float."""
    rows = list(rows)

    def column(name: str, kind: str) -> Any:
        values = [row.get(name) for row in rows]
        if kind == "string":
            values = [v if isinstance(v, str | None) else json.dumps(v) for v in values]
        return np.array(values, float) if kind == "float64" else pandas.array(values, kind)

    return DataFrame({name: column(name, kind) for name, kind in types.items()})


def _labelled(table: DataFrame, job: JobFiles, games: Any) -> DataFrame:
    method, seed = method_and_seed(job)
    labels = DataFrame({"method": method, "game": games, "seed": seed}, table.index, dtype=object)
    rest = table.drop(columns=list(_LABELS), errors="ignore")
    return pandas.concat([labels.astype(_LABELS), rest], axis="columns")

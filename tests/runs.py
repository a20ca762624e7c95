"""Runs with made-up returns, read from the files that their jobs would have."""

import io
import json
from functools import cache

import pandas

from levelfleet import load_spec
from levelfleet.exporting.results import Summary
from levelfleet.jobs.compare.runs import read_runs
from levelfleet.jobs.evaluate.summaries import scores_of

MAZE = {"id": "procgen/maze", "levels": "all"}
HEIST = {"id": "procgen/heist", "levels": "all"}
PONG = {"id": "atari/pong"}


def run(method, seed, returns, env=MAZE, *, held_out=True, first=1000, levels=None, **others):
    """Read from the files of an evaluate job with these returns, one on each level by default."""
    job = f"{method}-{seed}-{env['id']}"
    spec = {"kind": "evaluate", "env": env, "policy": f"j{hash(job) % 16**10:010x}"}
    spec = load_spec(spec | others.get("spec", {}))
    levels = levels or range(first, first + len(returns))
    fields = {"steps": others.get("steps", 5), "suite": "main", "held_out": held_out}
    fields["env"] = spec.env.id
    rows = [
        fields | {"level": level, "episode": n, "return": float(value)}
        | {"discounted_return": 0.0, "completed": True}
        for n, (level, value) in enumerate(zip(levels, returns, strict=True))
    ]  # fmt: skip
    scores = scores_of(rows, {"main": spec.env}, spec.env)
    summary = Summary(job, method, seed, others.get("recipe", method), scores)
    summary.trained_wrappers.extend(others.get("trained_wrappers", ()))
    pandas.DataFrame(rows).to_parquet(table := io.BytesIO())
    files = {
        "summary.json": summary.dumps(),
        "spec.json": json.dumps(spec.to_dict()).encode(),
        "episodes.parquet": table.getvalue(),
        "versions.json": json.dumps({others.get("build", "procgen"): "0.10.7"}).encode(),
    }
    return read_runs(job, files.get, others.get("suite"), others.get("name"))[0]


def seeds(method, means, env=MAZE, **others):
    return [run(method, n, [mean, mean], env, **others) for n, mean in enumerate(means)]


def trained(method, seed, game, returns):
    """A train job's. `returns` maps a step and a suite to the return on each of its levels."""
    job, spec = f"{method}-{seed}-{game}", _train_spec(game)
    rows = [
        {"steps": steps, "suite": suite, "held_out": suite == "test", "episode": 0}
        | {"level": level + 1000 * (suite == "test"), "return": float(value)}
        | {"discounted_return": 0.0, "completed": True, "env": spec.env.id}
        for (steps, suite), values in returns.items()
        for level, value in enumerate(values)
    ]
    envs = {name: suite.env for name, suite in spec.evaluation.suites.items()}
    pandas.DataFrame(rows).to_parquet(table := io.BytesIO())
    files = {
        "summary.json": Summary(job, method, seed, "", scores_of(rows, envs, spec.env)).dumps(),
        "spec.json": json.dumps(spec.to_dict()).encode(),
        "episodes.parquet": table.getvalue(),
    }
    return read_runs(job, files.get, None)[0]


@cache
def _train_spec(game):
    return load_spec({"env": f"procgen/{game}", "evaluation": {}})

"""A run's final score, read from its job's files with the episodes and the test behind it."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.layout import (
    EPISODES_NAME,
    SPEC_NAME,
    SUMMARY_NAME,
    VERSIONS_NAME,
)
from levelfleet.core.levels import LevelSet
from levelfleet.exporting.results import Score, Summary
from levelfleet.spec.envs import as_stored, family_of
from levelfleet.spec.references import RANDOM

RUN_FILES = (SUMMARY_NAME, SPEC_NAME, EPISODES_NAME, VERSIONS_NAME)
UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)

Read = Callable[[str], bytes]
"""From a file's name to its contents, which are empty if it is not there."""


@dataclass(frozen=True)
class Run:
    job: str
    method: str
    is_named: bool
    """Whether the user put it under that method, for this comparison."""
    seed: int | None
    policy: str
    score: Score
    test: dict[str, Any]
    """What must be equal for all runs on a game, as far as it is known."""
    training: dict[str, Any]
    """What must be equal for them to be seeds of one method."""
    level_effects: dict[object, float]
    """What each level adds to the mean return, beyond an average level."""
    wrappers: tuple[str, ...] = ()
    """Those that it was tested under, each with its options."""
    test_wrappers: tuple[str, ...] = ()
    """Those of them that it was not trained under."""
    on_training_levels: "Run | None" = None
    """The same policy's score there, if this one is held out."""
    earlier: Mapping[int, Callable[[], "Run"]] = field(default_factory=dict)
    """By step, how to get the run as it was then."""

    @property
    def game(self) -> str:
        """Its id, and its mode unless that is the default."""
        env, mode = self.score.env, self.score.mode
        option = family_of(env).model_fields.get("mode")
        return env if option and mode == option.default else f"{env} {mode}".strip()

    @property
    def scale(self) -> float:
        """The difference in return that is one unit of the normalised score."""
        low, high = _score_range(self.score) or (0, 1)
        return high - low


def read_runs(job: str, read: Read, suite: str | None, method: str | None = None) -> list[Run]:
    """One for each game that the job's policy was scored on."""
    summary = _final_summary(job, read := cache(read))
    return [_run(job, read, summary, score, method) for score in _final_scores(summary, suite)]


def _run(job: str, read: Read, summary: Summary, score: Score, method: str | None) -> Run:
    if _score_range(score) is None:  # without its family's plug-in, raw returns are compared
        score = replace(score, normalised=None)
    try:
        spec = json.loads(read(SPEC_NAME))  # unresolved, as its plug-ins may not be here
        options = spec.get("evaluation") or spec
        played = options["suites"][score.suite] if "suites" in options else spec
        table = _episode_table(read(EPISODES_NAME))
        episodes = _episodes(table, score)
        test = _test(played, score, episodes, json.loads(read(VERSIONS_NAME) or "{}"))
        training = {"training settings": summary.recipe, "steps": score.steps}
        training |= {"greedy": bool(options["greedy"]), "epsilon": options["epsilon"]}
        effects = _level_effects(episodes, score.mean)
        wrappers, trained = _wrappers(played["env"]), _trained_wrappers(spec, summary)
        training["env.wrappers"] = ", ".join(wrappers) or "none"
    except UNREADABLE:
        raise _unreadable(job) from None
    policy = spec.get("policy", RANDOM)
    run = Run(
        job=summary.job,
        method=method or summary.method,
        is_named=bool(method),
        seed=summary.training_seed,
        policy=summary.job if policy == RANDOM else policy,
        score=score,
        test=test,
        training=training,
        level_effects=effects,
        wrappers=wrappers,
        test_wrappers=tuple(each for each in wrappers if each not in trained),
    )
    return _with_other_scores(run, summary.scores, table)


def _unreadable(job: str) -> BadInput:
    return BadInput(f"cannot read the {SPEC_NAME} or {EPISODES_NAME} of job {job}")


def _wrappers(env: dict[str, Any]) -> tuple[str, ...]:
    return tuple(
        f"{name} {json.dumps(options, sort_keys=True)}" if options else name
        for wrapper in env.get("wrappers") or ()
        for name, options in wrapper.items()
    )


def _trained_wrappers(spec: dict[str, Any], summary: Summary) -> set[str]:
    envs = [{"wrappers": summary.trained_wrappers}]
    if spec.get("evaluation"):
        envs = [each["env"] for each in (spec, *spec.get("phases", ()))]
    return {wrapper for env in envs for wrapper in _wrappers(env)}


def _with_other_scores(run: Run, scores: list[Score], table: Any) -> Run:
    """Those of earlier steps, and that on training levels."""

    def scored(score: Score) -> Run:
        try:
            effects = _level_effects(_episodes(table, score), score.mean)
        except UNREADABLE:
            raise _unreadable(run.job) from None
        return replace(run, score=score, level_effects=effects)

    final = run.score
    scores = [s for s in scores if (s.env, s.mode) == (final.env, final.mode)]
    earlier = {
        s.steps: partial(scored, s)
        for s in scores
        if (s.suite, s.split) == (final.suite, final.split) and s.steps < final.steps
    }
    # Of several suites on training levels, it is the one that the gap was taken from.
    references = (
        scored(s)
        for s in scores
        if (s.steps, s.split) == (final.steps, "train") and s.mean - final.mean == final.gap
    )
    return replace(run, earlier=earlier, on_training_levels=next(references, None))


def _score_range(score: Score) -> tuple[float, float] | None:
    return family_of(score.env).score_range(score.env.partition("/")[2], score.mode)


def _final_summary(job: str, read: Read) -> Summary:
    with suppress(*UNREADABLE):
        if (summary := Summary.loads(read(SUMMARY_NAME))).final:
            return summary
    raise BadInput(
        f"job {job} has no final scores; wait for it, resume it, or name only the others"
    )


def _final_scores(summary: Summary, suite: str | None) -> list[Score]:
    """Those of the newest policy in one suite, on each game's held-out levels if there are any."""
    steps = max(score.steps for score in summary.scores)
    newest = [score for score in summary.scores if score.steps == steps]
    if not (scores := [score for score in newest if suite in (None, score.suite)]):
        suites = ", ".join(dict.fromkeys(score.suite for score in newest))
        raise BadInput(f"job {summary.job} has no suite {str(suite)[:60]!r}; it has {suites}")
    best = [score for score in scores if score.split == "held_out"] or scores
    if any(score.split == "validation" for score in best):
        raise BadInput(
            f"job {summary.job} was scored on the validation levels that chose its settings, "
            "which are no test; evaluate its policy, or compare jobs that have tuned_by"
        )
    if len(names := dict.fromkeys(score.suite for score in best)) > 1:
        raise BadInput(f"job {summary.job} has several suites; choose one of {', '.join(names)}")
    by_game = {score.env: score for score in (*scores, *best) if score.suite in names}
    return list(by_game.values())


def _episode_table(data: bytes) -> Any:
    import pyarrow.parquet  # slow to import, and only comparisons need it

    columns = ["suite", "steps", "env", "held_out", "level", "episode", "return"]
    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    return file.read([name for name in columns if name in file.schema.names], use_threads=False)


def _episodes(table: Any, score: Score) -> list[dict[str, Any]]:
    from pyarrow.compute import equal

    wanted = {"steps": score.steps, "suite": score.suite, "held_out": score.split == "held_out"}
    if "env" in table.column_names:  # the last release had one game in a suite, and no such column
        wanted["env"] = score.env
    for name, value in wanted.items():
        table = table.filter(equal(table[name], value))
    episodes = table.select(["level", "episode", "return"]).to_pylist()
    if len(episodes) != score.episodes:
        raise ValueError("these are not the episodes that were scored")
    return episodes


def _test(
    played: dict[str, Any], score: Score, episodes: list[dict[str, Any]], versions: dict[str, str]
) -> dict[str, Any]:
    """`played` is a suite, or an evaluate job's spec."""
    env, levels = as_stored(played["env"]), {episode["level"] for episode in episodes}
    family = family_of(score.env)
    free = ("id", "levels", "frame_stack", *family.unscored_fields)
    # Any sample of all levels estimates the same score.
    is_drawn = family.accepts_unseeded or not played.get("on_training_levels")
    is_sample = min(levels) < 0 or (env["levels"] == "all" and is_drawn)
    test = {f"env.{name}": value for name, value in env.items() if name not in free}
    if played.get("policy") != RANDOM:  # which learnt from no level, and is a baseline on any
        test["split"] = score.split
    test["levels"] = "all" if is_sample else str(LevelSet.parse(levels))
    if family.other_builds and versions:
        test["the build"] = " and ".join(sorted(versions.keys() & family.libraries))
    return test


def _level_effects(episodes: list[dict[str, Any]], mean: float) -> dict[object, float]:
    """Episodes of one level rise and fall together. If there is only one, each stands alone."""
    unit = "level" if len({episode["level"] for episode in episodes}) > 1 else "episode"
    effects: dict[object, float] = defaultdict(float)
    for episode in episodes:
        effects[episode[unit]] += (episode["return"] - mean) / len(episodes)
    return effects

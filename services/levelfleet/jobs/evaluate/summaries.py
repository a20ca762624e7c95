"""From episodes to scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from levelfleet.exporting.results import Score
from levelfleet.spec.envs import EnvSpec

Row = Mapping[str, Any]


def scores_of(episodes: Sequence[Row], envs: Mapping[str, EnvSpec], home: EnvSpec) -> list[Score]:
    """`envs` is by suite. A gap is to training levels in the same env, or else in `home`."""
    groups = defaultdict(list)
    for row in episodes:
        groups[row["steps"], row["suite"]].append(row)
    scores = []
    for (steps, suite), rows in groups.items():
        splits = {
            "train": [row for row in rows if not row["held_out"]],
            "held_out": [row for row in rows if row["held_out"]],
        }
        splits["all"] = rows if all(splits.values()) else []
        scores += [_score(suite, steps, envs[suite], k, part) for k, part in splits.items() if part]

    def with_gap(score: Score) -> Score:
        for env in (envs[score.suite], home) if score.split == "held_out" else ():
            for other in scores:
                is_reference = (other.steps, other.env) == (score.steps, score.env)
                is_reference &= other.split == "train"
                if is_reference and envs[other.suite].without_levels() == env.without_levels():
                    return replace(score, gap=other.mean - score.mean)
        return score

    return list(map(with_gap, scores))


def normalised(env: EnvSpec, score: float) -> float | None:
    ends = env.score_range(env.game, env.score_mode)
    return None if ends is None else (score - ends[0]) / (ends[1] - ends[0])


def _score(suite: str, steps: int, env: EnvSpec, split: str, rows: Sequence[Row]) -> Score:
    returns = np.array([row["return"] for row in rows])
    p10, median, p90 = np.percentile(returns, [10, 50, 90]).tolist()
    return Score(
        suite=suite,
        steps=steps,
        env=env.id,
        mode=env.score_mode,
        split=split,
        episodes=len(rows),
        mean=float(returns.mean()),
        deviation=float(returns.std(ddof=1)) if len(rows) > 1 else 0.0,
        median=median,
        p10=p10,
        p90=p90,
        discounted_mean=float(np.mean([row["discounted_return"] for row in rows])),
        completed=float(np.mean([row["completed"] for row in rows])),
        normalised=normalised(env, float(returns.mean())),
        gap=None,
    )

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
        groups[row["steps"], row["suite"], row["env"]].append(row)
    games = {(suite, game.id): game for suite, env in envs.items() for game in env.per_game}
    homes, scores = {game.id: game for game in home.per_game}, []
    for (steps, suite, game), rows in groups.items():
        env = games[suite, game]
        splits = {
            "train": [row for row in rows if not row["held_out"]],
            "held_out": [row for row in rows if row["held_out"]],
        }
        splits["all"] = rows if all(splits.values()) else []
        scores += [_score(suite, steps, env, k, part) for k, part in splits.items() if part]

    references = defaultdict[tuple[int, str], list[Score]](list)
    for score in scores:
        references[score.steps, score.env] += [score] * (score.split == "train")

    def with_gap(score: Score) -> Score:
        likes = games[score.suite, score.env], homes.get(score.env, home)
        for env in likes if score.split == "held_out" else ():
            for other in references[score.steps, score.env]:
                if games[other.suite, other.env].without_levels() == env.without_levels():
                    return replace(score, gap=other.mean - score.mean)
        return score

    return list(map(with_gap, scores))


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
        normalised=env.normalised(float(returns.mean())),
        gap=None,
    )

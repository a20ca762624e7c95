"""Aggregates over runs and games (Agarwal et al., 2021). Scores are [..., runs, games]."""

from collections.abc import Callable

import numpy as np

from levelfleet.evaluation.results import Estimate

_VALUES_AT_ONCE = 4_000_000


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=(-2, -1))


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    pooled = np.sort(scores.reshape(*scores.shape[:-2], -1))
    cut = pooled.shape[-1] // 4
    return pooled[..., cut : pooled.shape[-1] - cut].mean(axis=-1)


def optimality_gap(scores: np.ndarray) -> np.ndarray:
    return 1 - mean(np.minimum(scores, 1))


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """That a run of ours beats one of theirs on a random game. A tie counts half."""
    signs = np.sign(ours[..., :, None, :] - theirs[..., None, :, :])
    return (signs.mean(axis=(-3, -2, -1)) + 1) / 2


def estimate(
    statistic: Callable[..., np.ndarray], *samples: np.ndarray, repetitions: int = 50_000
) -> Estimate:
    """Runs are drawn again within each game, and for each sample on its own."""
    value = float(statistic(*samples))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    rng, games = np.random.default_rng(0), np.arange(samples[0].shape[1])
    at_once = max(_VALUES_AT_ONCE // (len(games) * int(np.prod([len(s) for s in samples]))), 1)
    values = []
    for done in range(0, repetitions, at_once):
        count = min(at_once, repetitions - done)
        drawn = (s[rng.integers(len(s), size=(count, *s.shape)), games] for s in samples)
        values.append(statistic(*drawn))
    return Estimate(value, *np.percentile(np.concatenate(values), [2.5, 97.5]).tolist())

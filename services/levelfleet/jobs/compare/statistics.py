"""Aggregates over runs and games (Agarwal et al., 2021). Scores are [..., runs, games]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from levelfleet.exporting.results import Curve, Estimate

Statistic = Callable[..., np.ndarray]

FEWER_REPETITIONS = 2000
"""For pairs of methods and for curves, which take many estimates."""
_VALUES_AT_ONCE = 4_000_000
_NORMAL_QUANTILE = 1.959964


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


def performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> Curve:
    """The share of runs above each threshold, with rliable's pointwise 95% band."""

    def shares(scores: np.ndarray) -> np.ndarray:
        return np.stack([mean(scores > threshold) for threshold in thresholds], axis=-1)

    lows, highs = [], []
    if len(scores) > 1:
        draws = _bootstrap(shares, [scores], None, FEWER_REPETITIONS)
        lows, highs = np.percentile(draws, [2.5, 97.5], axis=0).tolist()
    return Curve(thresholds.tolist(), shares(scores).tolist(), lows, highs)


def _critical_value(variances: np.ndarray, freedoms: np.ndarray) -> np.ndarray:
    """Student's t, with Satterthwaite's degrees of freedom for a sum over the first axis.

    On a few skewed scores, t covers under 90%. The factor gives 93% or more even for scores as
    skewed as an exponential distribution's, and fades as the degrees of freedom grow.
    """
    from scipy.special import stdtrit  # slow to import

    variances = variances + 1e-100
    freedom = variances.sum(axis=0) ** 2 / (variances**2 / np.maximum(freedoms, 1)).sum(axis=0)
    return stdtrit(freedom, 0.975) * (1 + 2 / (freedom + 1))


@dataclass(frozen=True)
class Design:
    """What the table of scores does not show of how they came about."""

    level_variances: np.ndarray
    """By game, what the choice of test levels adds to a method's mean, or to a difference."""
    level_freedoms: np.ndarray
    """The degrees of freedom with which those are known."""
    shares_policies: bool = False
    """Whether one policy played several games, whose errors then need not average out."""


def estimate(
    statistic: Statistic,
    *samples: np.ndarray,
    design: Design | None,
    repetitions: int = 50_000,
) -> Estimate:
    """With a 95% interval, which without a design is rliable's stratified bootstrap.

    Resampling a few runs shows too little of their error, and none of the levels'. With a design,
    each draw therefore also shifts every game's scores by a normal error that makes up the rest.
    """
    value = float(statistic(*samples))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    draws = _bootstrap(statistic, samples, design, repetitions)
    low, middle, high = np.percentile(draws, [2.5, 50, 97.5]).tolist()
    if not design:
        return Estimate(value, low, high)
    # The shifts bias a statistic that is not linear, so only the spread of the draws is kept.
    low, high = value + low - middle, value + high - middle
    if statistic is optimality_gap:
        low = max(low, 0.0)
    if statistic is probability_of_improvement:
        # Where all runs of one method beat all of the other's, no draw may show any doubt.
        games = 1 if design.shares_policies else samples[0].shape[1]
        least, most = _wilson_interval(value, min(map(len, samples)) * games)
        low, high = max(min(low, least), 0.0), min(max(high, most), 1.0)
    # Equal scores show nothing of their error.
    return Estimate(value) if np.isclose(low, high, 1e-12, 1e-12) else Estimate(value, low, high)


def _bootstrap(
    statistic: Statistic, samples: Sequence[np.ndarray], design: Design | None, repetitions: int
) -> np.ndarray:
    """Runs are drawn again within each game, and for each sample on its own."""
    rng, games = np.random.default_rng(0), np.arange(samples[0].shape[1])
    at_once = max(_VALUES_AT_ONCE // (len(games) * int(np.prod([len(s) for s in samples]))), 1)
    shifts = _missing_error(statistic, samples, design) if design else 0
    values = []
    for done in range(0, repetitions, at_once):
        count = min(at_once, repetitions - done)
        ours, *others = (s[rng.integers(len(s), size=(count, *s.shape)), games] for s in samples)
        if design:
            independent = 1 if design.shares_policies else len(games)
            ours = ours + shifts * rng.standard_normal((count, 1, independent))
        values.append(statistic(ours, *others))
    return np.concatenate(values)


def _missing_error(
    statistic: Statistic, samples: Sequence[np.ndarray], design: Design
) -> np.ndarray:
    """For each game, the deviation that widens the bootstrap's spread to that of Student's t."""
    seed_variances = [sample.var(axis=0, ddof=1) / len(sample) for sample in samples]
    seed_freedoms = [np.full(sample.shape[1], len(sample) - 1) for sample in samples]
    variances = np.array([*seed_variances, design.level_variances])
    freedoms = np.array([*seed_freedoms, design.level_freedoms], float)
    total = variances.sum(axis=0)
    # A game's errors count by how far they move the statistic.
    ours, *others = samples
    steps = np.diag(np.sqrt(total))[:, None, :]
    moves = statistic(ours + steps, *others) - statistic(ours - steps, *others)
    parts = variances * moves**2 / np.maximum(total, 1e-100)
    if design.shares_policies:
        parts, freedoms = np.sqrt(parts).sum(axis=1) ** 2, freedoms.min(axis=1)
    widening = _critical_value(parts.ravel(), freedoms.ravel()) / _NORMAL_QUANTILE
    resampled = sum(sample.var(axis=0) / len(sample) for sample in samples)
    return np.sqrt(widening**2 * total - resampled)


def _wilson_interval(share: float, trials: int) -> tuple[float, float]:
    weight = _NORMAL_QUANTILE**2 / trials
    reach = (weight * share * (1 - share) + weight**2 / 4) ** 0.5
    return (share + weight / 2 - reach) / (1 + weight), (share + weight / 2 + reach) / (1 + weight)

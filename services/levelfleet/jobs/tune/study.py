"""Optuna's part of a search. Its study is made afresh from the trials, and is never stored."""

import random
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from levelfleet.core.formats.trials import Trial
from levelfleet.jobs.tune.space import Range
from levelfleet.jobs.tune.spec import TuneSpec

_DRAWS_FOR_A_NEW_POINT = 500


class Study:
    def __init__(self, spec: TuneSpec, trials: Sequence[Trial]) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._rng = spec.search, random.Random(f"{spec.seed} {len(trials)}")
        self._distributions = {field: _distribution(each) for field, each in spec.search.items()}
        # Until there are scores to learn from, the sampler would take failures for the best.
        unscored = sum(trial.state in ("failed", "refused") for trial in trials)
        self._at_random = min(max(spec.trials // 3, 4), 10) + unscored
        self._tried = [self._point(trial.values) for trial in trials]
        self._study = optuna.create_study(direction="maximize")
        self._study.add_trials(map(self._frozen, trials, self._tried))

    def _frozen(self, trial: Trial, point: dict[str, Any]) -> FrozenTrial:
        """The sampler ignores a failure. It ranks the pruned by how far and how well they came."""
        state = TrialState.COMPLETE if trial.state == "complete" else TrialState.PRUNED
        is_new = trial.state == "running" and not trial.scores
        return optuna.trial.create_trial(
            state=TrialState.RUNNING if is_new else state,
            value=trial.score if trial.state == "complete" else None,
            params=point,
            distributions=self._distributions,
            intermediate_values=dict(enumerate(() if trial.state == "failed" else trial.scores)),
        )

    def propose(self) -> dict[str, Any] | None:
        """Values that no trial has had, or None if there are none."""
        self._study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=self._at_random, constant_liar=True, seed=self._rng.getrandbits(32)
        )
        asked = self._study.ask(self._distributions)
        if (point := asked.params) in self._tried:
            self._study.tell(asked, state=TrialState.FAIL)
            if not (point := self._new_point(asked)):
                return None
            self._study.enqueue_trial(point)
            self._study.ask(self._distributions)
        self._tried.append(point)
        return {field: _value(self._space[field], drawn) for field, drawn in point.items()}

    def _new_point(self, asked: Any) -> dict[str, Any]:
        sampler = optuna.samplers.RandomSampler(self._rng.getrandbits(32))
        for _ in range(_DRAWS_FOR_A_NEW_POINT):
            point = {
                field: sampler.sample_independent(self._study, asked, field, distribution)
                for field, distribution in self._distributions.items()
            }
            if point not in self._tried:
                return point
        return {}

    def _point(self, values: dict[str, Any]) -> dict[str, Any]:
        """A choice may be a mapping, so Optuna gets its index."""
        return {
            field: values[field] if isinstance(each, Range) else _index(each, values[field])
            for field, each in self._space.items()
        }


def _index(choices: list[Any], value: Any) -> int:
    return next(i for i, each in enumerate(choices) if each == value and type(each) is type(value))


def _value(entry: Range | list[Any], drawn: Any) -> Any:
    return drawn if isinstance(entry, Range) else entry[drawn]


def _distribution(entry: Range | list[Any]) -> BaseDistribution:
    if not isinstance(entry, Range):
        return CategoricalDistribution(range(len(entry)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the steps stop short of `high`
        if entry.whole:
            return IntDistribution(int(entry.low), int(entry.high), entry.log, int(entry.step or 1))
        return FloatDistribution(entry.low, entry.high, entry.log, entry.step)

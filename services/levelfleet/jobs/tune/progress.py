"""Where a search stands, and which of its trials go on.

It is the plan of the job's one task, so it changes with the store.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from levelfleet.core.formats.trials import Trial, best_of, ranked
from levelfleet.jobs.tune.spec import TuneSpec

_REFUSALS_FOR_EACH_TRIAL, _LEAST_REFUSALS = 3, 50
# Trials that are judged together. Judged one by one, as Optuna's pruners do it, any trial beats a
# few poor ones before it, and a small search saves little.
_BRACKET = 16
_OPEN = ("running", "waiting")


@dataclass
class Search:
    trials: list[Trial] = field(default_factory=list)
    is_exhausted: bool = False
    """Whether every point of the space has been tried."""

    def count(self, *states: str) -> int:
        return sum(trial.state in states for trial in self.trials)

    @property
    def started(self) -> int:
        return len(self.trials) - self.count("refused")

    @property
    def ended(self) -> int:
        return self.started - self.count(*_OPEN)

    def wants_more(self, spec: TuneSpec) -> bool:
        most_refusals = max(_REFUSALS_FOR_EACH_TRIAL * spec.trials, _LEAST_REFUSALS)
        is_fruitless = self.is_exhausted or self.count("refused") >= most_refusals
        return self.started < spec.trials and not is_fruitless

    def has_room(self, spec: TuneSpec) -> bool:
        return self.wants_more(spec) and self.count("running") < spec.parallel

    def judged(self, spec: TuneSpec) -> "Search":
        """Successive halving: once a bracket is at a check, those in the better half go on."""
        after = replace(self, trials=list(self.trials))
        for trial in ranked(self._due(spec)):
            if not self._is_in_better_half(trial):
                after._set(trial, "pruned")
            elif after.count("running") < spec.parallel:
                after._set(trial, "running")
        if not (after.count(*_OPEN) or after.wants_more(spec)):
            after._revive()
        return after

    def _due(self, spec: TuneSpec) -> list[Trial]:
        started, due = [trial for trial in self.trials if trial.state != "refused"], []
        for first in range(0, len(started), _BRACKET):
            bracket = started[first : first + _BRACKET]
            if len(bracket) == _BRACKET or not self.wants_more(spec):
                last = min((len(t.scores) for t in bracket if t.state in _OPEN), default=0)
                due += [t for t in bracket if t.state == "waiting" and len(t.scores) == last]
        return due

    def _is_in_better_half(self, trial: Trial) -> bool:
        """Of all that have had its check, in any bracket."""
        check = len(trial.scores) - 1

        def standing(each: Trial) -> tuple[float, float, int]:
            return each.scores[check], each.training_returns[check], -each.number

        rivals = [t for t in self.trials if len(t.scores) > check and t.state != "failed"]
        return sum(standing(each) > standing(trial) for each in rivals) < len(rivals) / 2

    def _revive(self) -> None:
        """Those that went on may have collapsed. A pruned trial that beats them gets its turn."""
        to_beat = best.scores[-1] if (best := best_of(self.trials)) else -math.inf
        for trial in ranked(self.trials):
            if trial.state == "pruned" and trial.scores[-1] > to_beat:
                return self._set(trial, "running")

    def _set(self, trial: Trial, state: str) -> None:
        self.trials[trial.number - 1] = replace(trial, state=state)

    def dumps(self, **others: Any) -> str:
        return json.dumps(asdict(self) | others)

    @classmethod
    def loads(cls, text: str | bytes) -> "Search":
        fields = json.loads(text)
        return cls([Trial(**each) for each in fields["trials"]], fields["is_exhausted"])

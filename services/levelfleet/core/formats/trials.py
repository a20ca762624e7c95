"""`trials.json`: what a search has tried."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from levelfleet.core.errors import BadInput

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trial:
    """One set of values of a tune job, and how it fared."""

    number: int
    values: dict[str, Any]
    """By dotted field."""
    state: str
    """complete, pruned, failed or refused; or else queued, running, waiting or cancelled."""
    job: str | None = None
    steps: int = 0
    checks: list[int] = field(default_factory=list)
    """The steps at which it was scored."""
    scores: list[float] = field(default_factory=list)
    """At each of those, on the validation levels."""
    training_returns: list[float] = field(default_factory=list)
    """At each of those, the mean of its last episodes. They decide between equal scores."""
    error: str | None = None

    @property
    def score(self) -> float | None:
        return self.scores[-1] if self.scores else None


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The best first: by how far they came, by their last score, and then by the earlier ones."""
    return sorted(
        trials,
        key=lambda t: (t.state == "complete", len(t.scores), t.score or 0, sum(t.scores)),
        reverse=True,
    )


def best_of(trials: Iterable[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.state == "complete"), None)


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def values_text(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in values.items())


def dump_trials(trials: Iterable[Trial]) -> str:
    return json.dumps({"format_version": _FORMAT_VERSION, "trials": list(map(asdict, trials))})


def load_trials(text: str | bytes) -> list[Trial]:
    if (document := json.loads(text))["format_version"] > _FORMAT_VERSION:
        raise BadInput("its trials are from a newer release; upgrade Levelfleet")
    return [Trial(**fields) for fields in document["trials"]]

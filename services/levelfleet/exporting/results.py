"""What evaluations and comparisons come to, as plain data. Clients import it, so it is light."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.spec.envs import family_of

INTERVALS = ("calibrated", "rliable")
_VERSION = 1


@dataclass(frozen=True)
class Score:
    """Raw returns over one suite's training levels, held-out levels, or both."""

    suite: str
    steps: int
    """How long the policy had trained."""
    env: str
    mode: str
    split: str
    """train, held_out or all"""
    episodes: int
    mean: float
    deviation: float
    median: float
    p10: float
    p90: float
    discounted_mean: float
    completed: float
    normalised: float | None
    gap: float | None
    """For held-out levels: the mean on training levels, less this mean."""
    note: str | None = None
    """What to say beside it. It follows from the other fields, so stored scores get it too."""

    def __post_init__(self) -> None:
        if self.split != "train":
            note = family_of(self.env).held_out_note(self.env.partition("/")[2], self.mode)
            object.__setattr__(self, "note", note or self.note)


def notes_on(scores: Iterable[Score]) -> list[str]:
    """What to say beside any figure that is made from these scores, each thing once."""
    return list(dict.fromkeys(score.note for score in scores if score.note))


@dataclass(frozen=True)
class Summary:
    job: str
    method: str
    training_seed: int | None
    recipe: str | None
    scores: list[Score]
    final: bool = True
    """False while a train job has further to go."""

    def dumps(self) -> bytes:
        return _dumps(self)

    @classmethod
    def loads(cls, data: bytes) -> "Summary":
        fields = _loads(data, "summary")
        fields["scores"] = [Score(**score) for score in fields["scores"]]
        return cls(**fields)


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval, unless there is only one seed or all scores are equal."""

    value: float
    low: float | None = None
    high: float | None = None

    def __format__(self, format_spec: str) -> str:
        text = format(self.value, format_spec)
        if self.low is None or self.high is None:
            return text
        return f"{text} [{self.low:{format_spec}}, {self.high:{format_spec}}]"


@dataclass(frozen=True)
class MethodResult:
    method: str
    seeds: int
    iqm: Estimate | None
    mean: Estimate | None
    optimality_gap: Estimate | None
    """These three are None where the games have no common scale."""
    returns: dict[str, Estimate]
    """Raw, by game."""
    improves_on: dict[str, Estimate]
    """By method: the probability that a run of this one beats a run of that one."""


@dataclass(frozen=True)
class Comparison:
    games: list[str]
    methods: list[MethodResult]
    warnings: list[str]
    interval: str = "rliable"
    notes: list[str] = field(default_factory=list)

    def dumps(self) -> bytes:
        return _dumps(self)

    @classmethod
    def loads(cls, data: bytes | str) -> "Comparison":
        fields = _loads(data, "comparison")
        for method in fields["methods"]:
            for name in ("iqm", "mean", "optimality_gap"):
                method[name] = method[name] and Estimate(**method[name])
            for name in ("returns", "improves_on"):
                method[name] = {key: Estimate(**value) for key, value in method[name].items()}
        fields["methods"] = [MethodResult(**method) for method in fields["methods"]]
        return cls(**fields)


def _dumps(result: Any) -> bytes:
    return json.dumps({"format_version": _VERSION} | asdict(result), indent=2).encode() + b"\n"


def _loads(data: bytes | str, name: str) -> dict[str, Any]:
    fields = json.loads(data)
    if fields.pop("format_version") > _VERSION:
        raise BadInput(f"this {name} is from a newer release; upgrade Levelfleet")
    return fields

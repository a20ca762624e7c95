"""What evaluations and comparisons come to, as plain data. Clients import it, so it is light."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from levelfleet.core.errors import BadInput
from levelfleet.spec.envs import family_of

INTERVALS = ("calibrated", "rliable")
AGGREGATES = {"iqm": "IQM", "mean": "Mean", "optimality_gap": "Optimality gap"}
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


def suites_of_several_games(scores: Iterable[Score]) -> set[str]:
    games = Counter(suite for suite, _ in {(score.suite, score.env) for score in scores})
    return {suite for suite, count in games.items() if count > 1}


@dataclass(frozen=True)
class Summary:
    job: str
    method: str
    training_seed: int | None
    recipe: str | None
    scores: list[Score]
    final: bool = True
    """False while a train job has further to go."""
    trained_wrappers: list[dict[str, Any]] = field(default_factory=list)
    """Of an evaluate job: those under which its policy was trained."""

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
class Curve:
    """Estimates along an axis. `lows` and `highs` are empty if it has no band."""

    xs: list[float]
    values: list[float]
    lows: list[float]
    highs: list[float]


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
    iqm_over_steps: Curve | None = None
    """At the steps at which all its runs were scored."""
    profile: Curve | None = None
    """The share of its runs that score above each x."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "MethodResult":
        for name in AGGREGATES:
            fields[name] = fields[name] and Estimate(**fields[name])
        for name in ("returns", "improves_on"):
            fields[name] = {key: Estimate(**value) for key, value in fields[name].items()}
        for name in ("iqm_over_steps", "profile"):
            fields[name] = Curve(**fields[name]) if fields.get(name) else None
        return cls(**fields)


class Cell(NamedTuple):
    method: str
    split: str
    game: str | None
    statistic: str
    """`return` on a game, or one of the aggregates over them."""
    estimate: Estimate


@dataclass(frozen=True)
class Comparison:
    games: list[str]
    methods: list[MethodResult]
    warnings: list[str]
    interval: str = "rliable"
    notes: list[str] = field(default_factory=list)
    splits: dict[str, str] = field(default_factory=dict)
    """By game, the levels that `methods` were scored on: train or held_out."""
    training: list[MethodResult] = field(default_factory=list)
    """Beside held-out scores: those of the same policies on their training levels, if known."""
    is_normalised: bool | None = None
    """Whether aggregates are of normalised scores, and not of raw returns."""

    def dumps(self) -> bytes:
        return _dumps(self)

    @classmethod
    def loads(cls, data: bytes | str) -> "Comparison":
        fields = _loads(data, "comparison")
        for name in ("methods", "training"):
            fields[name] = list(map(MethodResult.from_json, fields.get(name, ())))
        return cls(**fields)

    @property
    def split(self) -> str:
        """That of the aggregates. It is `test` where the games differ, or it was not stored."""
        splits = set(self.splits.values())
        return splits.pop() if len(splits) == 1 else "test"

    def cells(self) -> Iterator[Cell]:
        """Every return and aggregate, for tables."""
        for methods, splits in ((self.training, None), (self.methods, self.splits)):
            for m in methods:
                for game, estimate in m.returns.items():
                    split = "train" if splits is None else splits.get(game, self.split)
                    yield Cell(m.method, split, game, "return", estimate)
                for name in AGGREGATES:
                    if estimate := getattr(m, name):
                        split = "train" if splits is None else self.split
                        yield Cell(m.method, split, None, name, estimate)


def _dumps(result: Any) -> bytes:
    return json.dumps({"format_version": _VERSION} | asdict(result), indent=2).encode() + b"\n"


def _loads(data: bytes | str, name: str) -> dict[str, Any]:
    fields = json.loads(data)
    if fields.pop("format_version") > _VERSION:
        raise BadInput(f"this {name} is from a newer release; upgrade Levelfleet")
    return fields

"""The `search` section: the fields that are searched, and the values that each may take."""

import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, product
from typing import Any

from pydantic import model_validator

from levelfleet.core.errors import SpecError
from levelfleet.core.formats.trials import value_text
from levelfleet.jobs.pipeline.matrices import dotted
from levelfleet.spec.base import flat_fields
from levelfleet.spec.reading import typed
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem, Positive, Real, Section, blame, check, seconds

MAX_FIELDS, MAX_CHOICES = 32, 100
_POINTS_TRIED = 100
_NUMBERS = ("low", "high", "step")
# What other tuners call the parts of a range or a list. Under a field, they are no section's keys.
_FOREIGN_KEYS = {
    "min", "max", "lower", "upper", "values", "choices", "choice", "grid_search", "uniform",
    "loguniform", "log_uniform", "randint",
}  # fmt: skip
_FORMS = "give a list of choices, or a range such as {low: 1e-5, high: 1e-2, log: true}"


class Range(Section):
    """The numbers that a tune job tries for one field."""

    low: Real
    """The least."""
    high: Real
    """The greatest."""
    log: bool = False
    """Gives each order of magnitude the same chance."""
    step: Positive | None = None
    """Tries only `low` plus multiples of this."""
    whole: bool | None = None
    """Tries only whole numbers. By default as the field has it, and for an option of your own code
    if both ends are written without a point."""

    @model_validator(mode="after")
    def _check(self) -> "Range":
        if self.low >= self.high:
            raise FieldProblem("high", f"must be above low, which is {self.low:g}")
        if self.log and self.low <= 0:
            raise FieldProblem("low", "must be above 0 with log: true")
        if self.log and self.step:
            raise FieldProblem("step", "does not go with log: true; list the values instead")
        if self.step and self.step > self.high - self.low:
            raise FieldProblem("step", "is longer than the range")
        if self.whole and not self.has_whole_ends:
            raise FieldProblem(
                "whole", "the field takes whole numbers, so write such ends and step"
            )
        return self

    @property
    def has_whole_ends(self) -> bool:
        return all(float(each).is_integer() for each in (self.low, self.high, self.step or 1))

    @property
    def landmarks(self) -> list[Any]:
        """Its middle and its ends."""
        middle = math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2
        if self.step:
            middle = self.low + (middle - self.low) // self.step * self.step
        return [round(each) if self.whole else each for each in (middle, self.low, self.high)]


Space = dict[str, Range | list[Any]]
Resolve = Callable[[Mapping[str, Any]], TrainingSpec]
"""From values to the spec that has them. Raises `SpecError` if they are refused."""


def read_space(written: Any) -> tuple[Space, set[str]]:
    """Also returns the ranges whose `whole` is only a guess."""
    if not isinstance(written, dict) or not written:
        raise SpecError(f"search: must map dotted fields to values; for each, {_FORMS}")
    entries: dict[str, Any] = {}
    for field, entry in _entries(written):  # --set gives a range's keys apart from the others
        both = isinstance(entry, dict) and isinstance(entries.get(field), dict)
        entries[field] = entries[field] | entry if both else entry
    entries = {field: entry for field, entry in entries.items() if entry is not None}
    if not 0 < len(entries) <= MAX_FIELDS:
        raise SpecError(f"search: must name 1 to {MAX_FIELDS} fields")
    space = {field: _read(f"search.{field[:80]}", field, entry) for field, entry in entries.items()}
    return space, {
        f for f, each in entries.items() if isinstance(each, dict) and "whole" not in each
    }


def _entries(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, entry in section.items():
        is_section = isinstance(entry, dict) and entry and not entry.keys() & Range.model_fields
        if is_section and not ("." in prefix + key and entry.keys() & _FOREIGN_KEYS):
            yield from _entries(entry, f"{prefix}{key}.")
        else:
            yield prefix + key, entry


def _read(path: str, field: str, entry: Any) -> Range | list[Any]:
    if isinstance(entry, dict):
        if foreign := next((key for key in entry if key in _FOREIGN_KEYS), None):
            raise SpecError(f"{path}.{foreign}: unknown key; {_FORMS}")
        if field == "time_limit":  # where 5m is minutes, and not millions
            with blame(path):
                entry = entry | {k: seconds(v) for k, v in entry.items() if k in _NUMBERS and v}
        found = check(Range, entry, path)
        ends = [typed(entry.get(key)) for key in _NUMBERS]
        is_whole = found.has_whole_ends and not any(isinstance(each, float) for each in ends)
        return found.model_copy(update={"whole": is_whole}) if found.whole is None else found
    if not isinstance(entry, list) or not 0 < len(entry) <= MAX_CHOICES:
        raise SpecError(f"{path}: {_FORMS}; a list holds up to {MAX_CHOICES}")
    choices = typed(entry, takes_text=not (":" in field or ".options." in field))
    if len({json.dumps(each, sort_keys=True, default=str) for each in choices}) < len(choices):
        raise SpecError(f"{path}: lists a value twice")
    return choices


def first_searched(space: Space, fields: Iterable[str]) -> str | None:
    """The first of these dotted fields whose value a trial's would replace."""
    points = ({field: value} for field, entry in space.items() for value in _landmarks(entry))
    searched = tuple(f"{field}." for point in points for field in dotted(point))
    return next((field for field in fields if f"{field}.".startswith(searched)), None)


def first_accepted(space: Space, resolve: Resolve) -> tuple[dict[str, Any], TrainingSpec]:
    """Refuses the space if none of its landmarks and choices go together."""
    refusals = []
    for values in _points(space):
        try:
            return values, resolve(values)
        except SpecError as error:
            refusals.append(str(error))
    raise SpecError(f"search: all {len(refusals)} trials of its values were refused; {refusals[0]}")


def _points(space: Space) -> Iterator[dict[str, Any]]:
    columns, rng = list(map(_landmarks, space.values())), random.Random(0)
    rows = list(islice(product(*columns), _POINTS_TRIED + 1))
    if len(rows) > _POINTS_TRIED:
        rows[1:] = [tuple(map(rng.choice, columns)) for _ in range(_POINTS_TRIED - 1)]
    return (dict(zip(space, row, strict=True)) for row in rows)


def _landmarks(entry: Range | list[Any]) -> list[Any]:
    return entry.landmarks if isinstance(entry, Range) else entry


def with_types_of(spec: TrainingSpec, space: Space, guessed: set[str]) -> Space:
    """A range is whole if its field holds a whole number in a spec that was accepted."""
    fields, typed_space = flat_fields(spec.to_dict()), dict(space)
    for field in guessed & fields.keys():
        if isinstance(entry := space[field], Range):
            changed = entry.model_dump() | {"whole": isinstance(fields[field], int)}
            typed_space[field] = check(Range, changed, f"search.{field}")
    return typed_space


def refused_parts(space: Space, accepted: Mapping[str, Any], resolve: Resolve) -> Iterator[str]:
    """A warning for each field with a choice or an end that is refused beside accepted values."""
    for field, entry in space.items():
        for value in (each for each in _landmarks(entry) if each != accepted[field]):
            try:
                resolve({**accepted, field: value})
            except SpecError as error:
                yield f"search.{field}: trials with {value_text(value)} may be refused; {error}"
                break

"""Finds the values of options that would have no effect.

A default passes, since a resolved spec lists every option and must resolve to itself.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from levelfleet.spec.schedules import Schedule
from levelfleet.spec.training import TrainingSpec


def unused_values(spec: TrainingSpec) -> Iterator[tuple[str, str]]:
    agent, expert = spec.algorithm, spec.is_per_level
    preset = agent.preset(spec.env, expert, agent.model_dump(mode="json"))
    for path, reason in agent.unused.items():
        part, _, option = path.rpartition(".")
        section = getattr(agent, part) if part else agent
        default = preset.get(path, type(section).model_fields[option].default)
        if not _equal(attrgetter(path)(agent), default):
            yield f"algorithm.{path}", reason
    if spec.network.pool > 1:
        spaces = spec.env.spaces
        if spaces.fields or not (spaces.has_images or len(spaces.frame_shape) == 3):
            yield "network.pool", "the observation is not an image"
    if not spec.stop_when_solved and not expert:
        yield "stop_when_solved", "only an experts job solves levels"
    for field, reason in agent.ignores.items():
        if getattr(spec, field) != type(spec).model_fields[field].default:
            yield field, reason


def _equal(value: Any, default: Any) -> bool:
    if isinstance(value, Schedule) and default is not None:
        return value == Schedule.model_validate(default)
    return value == default

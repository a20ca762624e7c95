"""Learns an env's spaces, and tries one reset and one step."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces as gym

from levelfleet.core.errors import TaskError
from levelfleet.core.spaces import UNBOUNDED, Bounds, Field, Spaces
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.frames import to_frames
from levelfleet.envs.gym.ids import make
from levelfleet.envs.gym.spec import is_minigrid

_SEEDS_TRIED = 32


class Probe(NamedTuple):
    """What one trial of an env has shown."""

    spaces: Spaces
    left_out: tuple[str, ...]
    time_limit: int | None
    has_unseen_starts: bool = True


def probe(gym_id: str, options: Mapping[str, Any]) -> Probe:
    """Tries each env once. Raises a `ValueError` that says what is wrong with it."""
    entry = gymnasium.registry.get(gym_id)
    maker: Any = (entry.entry_point, entry.max_episode_steps) if entry else None
    return _probe(gym_id, json.dumps(options), maker)


@lru_cache(maxsize=256)
def _probe(gym_id: str, options: str, maker: object) -> Probe:
    """`maker` tells apart the envs that a notebook registers under one id."""
    name, minigrid = f"gym/{gym_id}", is_minigrid(gym_id)
    try:
        slot = CheckedEnv(name, lambda: make(gym_id, json.loads(options)), 0)
    except Exception as error:
        raise ValueError(f"{name} cannot be made: {_reason(error)}") from None
    with closing(slot.env):
        found = _describe(name, slot.env, minigrid)
        space, method = slot.env.action_space, "reset"
        try:
            observations, method = [slot.reset(0)], "step"
            if not (step := slot.step(_plain_action(space))).terminated:
                observations.append(step.observation)
            if minigrid or isinstance(slot.env.observation_space, gym.Discrete):
                method = "reset"
                found = found._replace(has_unseen_starts=_starts_differ(slot, minigrid))
        except TaskError as error:
            raise ValueError(str(error)) from None
        except Exception as error:
            reason = f"{type(error).__name__}: {_reason(error)}"
            raise ValueError(f"{name}: its first {method} raised {reason}") from None
    try:
        to_frames(found.spaces, observations)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return found


def _starts_differ(slot: CheckedEnv, minigrid: bool) -> bool:
    """For an env whose whole state can be seen. An empty room or a fixed map has one start."""
    starts = set()
    for seed in range(_SEEDS_TRIED):
        observation = slot.reset(seed)
        state = slot.env.unwrapped.hash() if minigrid else str(observation)
        starts.add((state, slot.level, getattr(slot.env.unwrapped, "mission", "")))
        if len(starts) > 1:
            return True
    return False


def _reason(error: Exception) -> str:
    return str(error).partition(" was raised from")[0][:300] or type(error).__name__


def _plain_action(space: Any) -> Any:
    if isinstance(space, gym.Discrete):
        return int(space.start)
    return np.zeros(space.shape, space.dtype).clip(space.low, space.high)


def _describe(name: str, env: Any, minigrid: bool) -> Probe:
    observations, actions = env.observation_space, env.action_space
    bounds, first = None, 0
    if isinstance(actions, gym.Box) and actions.low.dtype.kind == "f":
        bounds = _ends(actions.low), _ends(actions.high)
        count = len(bounds[0])
    elif isinstance(actions, gym.Discrete):
        count, first = int(actions.n), int(actions.start)
    else:
        raise ValueError(
            f"{name} has {type(actions).__name__} actions; only Discrete ones and a Box of "
            "floats are supported"
        )
    leaves = [(path, space, _field(path, space)) for path, space in _leaves(observations)]
    if not (seen := {field: space for _, space, field in leaves if field}):
        raise ValueError(f"{name} has no observation of a fixed size: {observations}")
    # MiniGrid declares its codes, which end at 10, as bytes up to 255.
    ranges = tuple(_range(None if minigrid else space) for space in seen.values())
    fitted = True, ranges, tuple(str(space.dtype) for space in seen.values())
    if isinstance(observations, gym.Box):
        dtype = "uint8" if observations.dtype == "uint8" else "float32"
        spaces = Spaces(observations.shape, dtype, count, bounds, (), first, *fitted)
    else:
        shape = (sum(field.size for field in seen),)
        spaces = Spaces(shape, "float32", count, bounds, tuple(seen), first, *fitted)
    left_out = (Field(path, ()).name for path, space, f in leaves if not (f or _is_fixed(space)))
    return Probe(spaces, tuple(left_out), env.spec and env.spec.max_episode_steps)


def _leaves(space: Any, *path: str | int) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, inner in space.items() if isinstance(space, gym.Dict) else enumerate(space):
            yield from _leaves(inner, *path, key)
    else:
        yield path, space


def _field(path: tuple[str | int, ...], space: Any) -> Field | None:
    """Text, graphs and sequences make none."""
    if isinstance(space, gym.Box | gym.MultiBinary):
        return Field(path, space.shape, is_bytes=space.dtype == "uint8")
    if isinstance(space, gym.Discrete):
        return Field(path, (), classes=int(space.n), first_class=int(space.start))
    if isinstance(space, gym.MultiDiscrete):
        first, end = int(space.start.min()), int((space.start + space.nvec).max())
        return Field(path, space.shape, classes=end - first, first_class=first)
    return None


def _is_fixed(space: Any) -> bool:
    return type(space).__name__ == "MissionSpace" and not space.ordered_placeholders


def _range(space: Any) -> Bounds:
    if not isinstance(space, gym.Box):
        return (-UNBOUNDED,), (UNBOUNDED,)
    low, high = (
        ends[:1] if len(set(ends)) == 1 else ends for ends in map(_ends, (space.low, space.high))
    )
    return low, high


def _ends(bound: np.ndarray) -> tuple[float, ...]:
    return tuple(bound.astype(float).ravel().clip(-UNBOUNDED, UNBOUNDED).tolist())

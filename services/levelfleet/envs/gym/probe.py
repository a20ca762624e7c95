"""Learns an env's spaces, and tries one reset and one step."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces as gym
from gymnasium.wrappers import TimeLimit

from levelfleet.code import running
from levelfleet.code.names import CodeError
from levelfleet.code.running import place_of
from levelfleet.core.errors import TaskError
from levelfleet.core.spaces import UNBOUNDED, Bounds, Field, Spaces
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.frames import to_frames
from levelfleet.envs.gym.ids import check_arguments, make
from levelfleet.envs.gym.spec import GymSpec, is_minigrid
from levelfleet.spec.values import FieldProblem
from levelfleet.spec.wrappers import Probe

_SEEDS_TRIED = 32


def probe(spec: GymSpec) -> Probe:
    """Raises a `FieldProblem` that says what is wrong with the env."""
    name, field = spec.id, "options" if spec.options else "id"
    try:
        check_arguments(spec.game, spec.options)
        slot = CheckedEnv(name, lambda: make(spec.game, spec.options), 0)
    except CodeError as error:
        raise FieldProblem(field, str(error)) from error
    except Exception as error:
        raise FieldProblem(field, f"{name} cannot be made: {_reason(error)}") from error
    with closing(slot.env):
        try:
            return trial(name, slot, is_minigrid(spec.game), slot.reset)
        except ValueError as error:
            raise FieldProblem(field, str(error)) from error


def probe_once(spec: GymSpec) -> Probe:
    """For an env that is none of users' code."""
    entry = gymnasium.registry.get(spec.game)
    maker: Any = (entry.entry_point, entry.max_episode_steps) if entry else None
    return _remembered(spec.id, json.dumps(spec.options), maker)


@lru_cache(maxsize=256)
def _remembered(env_id: str, options: str, maker: object) -> Probe:
    """`maker` tells apart the envs that a notebook registers under one id."""
    return probe(GymSpec.model_construct(id=env_id, options=json.loads(options)))


def trial(
    name: str, slot: CheckedEnv, minigrid: bool, reset: Callable[[int], Any], advice: str = ""
) -> Probe:
    """`advice` is for an observation that does not fit its space."""
    env, method = slot.env, "reset"
    found = describe(name, env.observation_space, env.action_space, minigrid)
    if found.spaces.has_images and env.observation_space != env.unwrapped.observation_space:
        found = describe(name, env.observation_space, env.action_space)  # a wrapper drew the grid
    try:
        observations, method = [reset(0)], "step"
        if not (step := slot.step(_plain_action(env.action_space))).terminated:
            observations.append(step.observation)
        if minigrid or isinstance(env.unwrapped.observation_space, gym.Discrete):
            method = "reset"
            found = found._replace(has_unseen_starts=_starts_differ(slot, minigrid, reset))
    except TaskError as error:
        raise CodeError(str(error)) from error
    except Exception as error:
        reason = _reason(error) if place_of(error) else f"{type(error).__name__}: {_reason(error)}"
        raise CodeError(f"{name}: its first {method} raised {reason}") from error
    try:
        to_frames(found.spaces, observations)
    except ValueError as error:
        raise CodeError(f"{name}: {error}{advice}") from None
    return found._replace(time_limit=_time_limit(env))


def _time_limit(env: Any) -> int | None:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, TimeLimit):
        env = env.env
    return env._max_episode_steps if isinstance(env, TimeLimit) else None


def _starts_differ(slot: CheckedEnv, minigrid: bool, reset: Callable[[int], Any]) -> bool:
    """For an env whose whole state can be seen. An empty room or a fixed map has one start."""
    starts = set()
    for seed in range(_SEEDS_TRIED):
        observation = reset(seed)
        state = slot.env.unwrapped.hash() if minigrid else str(observation)
        starts.add((state, slot.level, getattr(slot.env.unwrapped, "mission", "")))
        if len(starts) > 1:
            return True
    return False


def _reason(error: Exception) -> str:
    if place_of(error):
        return running.describe(error).partition(" was raised from")[0]
    return str(error).partition(" was raised from")[0][:300] or type(error).__name__


def _plain_action(space: Any) -> Any:
    if isinstance(space, gym.Discrete):
        return int(space.start)
    return np.zeros(space.shape, space.dtype).clip(space.low, space.high)


def describe(name: str, observations: Any, actions: Any, has_codes: bool = False) -> Probe:
    """From the spaces of the outermost env, in any family."""
    bounds, first = None, 0
    if isinstance(actions, gym.Box) and actions.low.dtype.kind == "f":
        bounds = _ends(actions.low), _ends(actions.high)
        count = len(bounds[0])
    elif isinstance(actions, gym.Discrete):
        count, first = int(actions.n), int(actions.start)
    else:
        raise CodeError(
            f"{name} has {type(actions).__name__} actions; only Discrete ones and a Box of "
            "floats are supported"
        )
    leaves = [(path, space, _field(path, space)) for path, space in _leaves(observations)]
    if not (seen := {field: space for _, space, field in leaves if field}):
        raise CodeError(f"{name} has no observation of a fixed size: {observations}")
    # MiniGrid declares its codes, which end at 10, as bytes up to 255.
    ranges = tuple(_range(None if has_codes else s) for s in seen.values())
    fitted = True, ranges, tuple(str(space.dtype) for space in seen.values())
    if isinstance(observations, gym.Box):
        dtype = "uint8" if observations.dtype == "uint8" else "float32"
        spaces = Spaces(observations.shape, dtype, count, bounds, (), first, *fitted)
    else:
        shape = (sum(field.size for field in seen),)
        spaces = Spaces(shape, "float32", count, bounds, tuple(seen), first, *fitted)
    left_out = (Field(path, ()).name for path, space, f in leaves if not (f or _is_fixed(space)))
    return Probe(spaces, tuple(left_out))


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

"""Learns an env's spaces, and tries one reset and one step."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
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
from levelfleet.core.masks import MASK_KEY, dead_ends, idle_actions, pack
from levelfleet.core.spaces import UNBOUNDED, Bounds, Field, Spaces
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.env import each_action
from levelfleet.envs.gym.frames import to_frames
from levelfleet.envs.gym.ids import check_arguments, make
from levelfleet.envs.gym.masks import SWITCH_OFF, MaskReader, mask_source
from levelfleet.envs.gym.spec import GymSpec, is_minigrid
from levelfleet.spec.values import FieldProblem
from levelfleet.spec.wrappers import Probe

_SEEDS_TRIED = 32
_MOST_VALUES = 1024
"""Of each number in a Box of integers."""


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
            return trial(name, slot, is_minigrid(spec.game), slot.reset, spec.seeks_masks)
        except ValueError as error:
            raise FieldProblem(field, str(error)) from error


def probe_once(spec: GymSpec) -> Probe:
    """For an env that is none of users' code."""
    entry = gymnasium.registry.get(spec.game)
    maker: Any = (entry.entry_point, entry.max_episode_steps) if entry else None
    return _remembered(spec.id, json.dumps(spec.options), spec.seeks_masks, maker)


@lru_cache(maxsize=256)
def _remembered(env_id: str, options: str, masks: bool, maker: object) -> Probe:
    """`maker` tells apart the envs that a notebook registers under one id."""
    return probe(
        GymSpec.model_construct(id=env_id, options=json.loads(options), action_masks=masks)
    )


def trial(
    name: str,
    slot: CheckedEnv,
    minigrid: bool,
    reset: Callable[[int], Any],
    seeks_masks: bool,
    advice: str = "",
) -> Probe:
    """`advice` is for an observation that does not fit its space."""
    env, method = slot.env, "reset"
    spaces = env.observation_space, env.action_space
    found = describe(name, *spaces, seeks_masks, minigrid)
    if found.spaces.has_images and env.observation_space != env.unwrapped.observation_space:
        found = describe(name, *spaces, seeks_masks)  # a wrapper drew the grid
    try:
        observations, method = [reset(0)], "action_masks()"
        found = with_masks(found, mask_source(env, spaces[0], slot.info), seeks_masks)
        frame = np.zeros((1, 0))
        if found.spaces.mask:
            slot.masks = MaskReader(env, found.spaces)
            frame = pack(
                frame, _mask(name, slot, found, slot.masks.find(observations[0], slot.info))
            )
        (action,), method = each_action(found.spaces, idle_actions(found.spaces, frame)), "step"
        if not (step := slot.step(action)).terminated:
            observations.append(step.observation)
        if slot.masks and not (step.terminated or step.truncated):
            _mask(name, slot, found, slot.mask)
        if seeks_masks and MASK_KEY in step.info and not (slot.masks or found.spaces.bounds):
            raise CodeError(
                f"{name}: a step's info has an {MASK_KEY}, but reset's lacks one; {SWITCH_OFF}"
            )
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
    inner = mask_source(None, env.unwrapped.observation_space, {}) and not found.spaces.bounds
    return found._replace(time_limit=_time_limit(env), has_masks=found.has_masks or bool(inner))


def with_masks(found: Probe, source: str, seeks_masks: bool) -> Probe:
    """`source` is where the env gives them, if it does."""
    source = "" if found.spaces.bounds else source
    spaces = replace(found.spaces, mask=source if seeks_masks else "")
    return found._replace(spaces=spaces, has_masks=bool(source))


def _mask(name: str, slot: CheckedEnv, found: Probe, given: Any) -> np.ndarray:
    """As a batch of one."""
    assert slot.masks
    try:
        masks = slot.masks.checked(given)[None]
    except ValueError as error:
        raise CodeError(f"{name}: {error}") from None
    if dead_ends(found.spaces, masks).any():
        raise CodeError(f"{name}: the action mask allows no action, but the episode has not ended")
    return masks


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


def describe(
    name: str, observations: Any, actions: Any, seeks_masks: bool, has_codes: bool = False
) -> Probe:
    """From the spaces of the outermost env, in any family. `with_masks` completes it."""
    acting = describe_actions(name, actions)
    leaves = [(path, space, _field(path, space)) for path, space in _leaves(observations)]
    if not (seen := {field: space for _, space, field in leaves if field}):
        raise CodeError(f"{name} has no observation of a fixed size: {observations}")
    is_plain = isinstance(observations, gym.Box)
    others = {field: space for field, space in seen.items() if field.path[:1] != (MASK_KEY,)}
    if seeks_masks and not acting["bounds"] and 0 < len(others) < len(seen):
        # A lone image beside a mask keeps its bytes, and so its speed.
        seen, is_plain = others, [type(space) for space in others.values()] == [gym.Box]
    # MiniGrid declares its codes, which end at 10, as bytes up to 255.
    ranges = tuple(_range(None if has_codes else s) for s in seen.values())
    dtypes = tuple(str(space.dtype) for space in seen.values())
    spaces = Spaces((), "float32", **acting, is_fitted=True, ranges=ranges, dtypes=dtypes)
    if is_plain:
        ((path, shape, is_bytes, *_),) = seen
        dtype = "uint8" if is_bytes else "float32"
        spaces = replace(spaces, frame_shape=shape, frame_dtype=dtype, frame_path=path)
    else:
        spaces = replace(spaces, frame_shape=(sum(f.size for f in seen),), fields=tuple(seen))
    left_out = (Field(path, ()).name for path, space, f in leaves if not (f or _is_fixed(space)))
    return Probe(spaces, tuple(left_out))


def describe_actions(name: str, space: Any) -> dict[str, Any]:
    """Every field of `Spaces` that an action space decides."""
    found = {"bounds": None, "first_action": 0, "choices": (), "first_choices": ()}
    own = found | {"action_shape": space.shape, "action_dtype": str(space.dtype)}
    if isinstance(space, gym.Discrete):
        return own | {"actions": int(space.n), "first_action": int(space.start)}
    if isinstance(space, gym.Box) and space.low.dtype.kind == "f":
        return own | {"actions": space.low.size, "bounds": (_ends(space.low), _ends(space.high))}
    if isinstance(space, gym.MultiDiscrete):
        firsts, choices = space.start.ravel().tolist(), space.nvec.ravel().tolist()
    elif isinstance(space, gym.MultiBinary):
        firsts, choices = ([value] * math.prod(space.shape) for value in (0, 2))
    elif isinstance(space, gym.Box):
        firsts, lasts = (list(map(int, ends.flat)) for ends in (space.low, space.high))
        choices = [last - first + 1 for first, last in zip(firsts, lasts, strict=True)]
        if max(choices) > _MOST_VALUES or not space.is_bounded():
            raise CodeError(
                f"{name} has the actions {space!r:.80}, but each integer can have at most "
                f"{_MOST_VALUES:,} values; narrow the bounds, or use floats and round them"
            )
    else:
        raise CodeError(
            f"{name} has {type(space).__name__} actions; only Discrete, MultiDiscrete, "
            "MultiBinary and Box are supported"
        )
    return own | {"actions": sum(choices), "choices": (*choices,), "first_choices": (*firsts,)}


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

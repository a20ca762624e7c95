"""One Gymnasium env in play. All that it returns is checked, and its chance depends on its seed."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from levelfleet.code.names import CodeError, is_code_name
from levelfleet.core.errors import TaskError
from levelfleet.core.levels import MAX_LEVEL
from levelfleet.envs.gym.chance import OwnChance
from levelfleet.envs.gym.masks import MaskReader

NO_LEVEL = -1
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_LEVEL_KEYS = ("level_seed", "level")
# When a step ends Procgen's episode, its `level_seed` is already that of the next one.
_LEVEL_KEYS_OF_A_STEP = ("prev_level_seed", *_LEVEL_KEYS)


class Transition(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class Checks:
    """Reads what an env's `reset` and `step` return."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.level = NO_LEVEL
        """The first that the env has reported in this episode."""

    def reset(self, result: Any) -> tuple[Any, Mapping[str, Any]]:
        observation, info = self._parts("reset", result, "observation", "info")
        self.level = _level_in(info := self._info(info), _LEVEL_KEYS)
        return observation, info

    def step(self, result: Any) -> Transition:
        observation, reward, *ends, info = self._parts("step", result, *Transition._fields)
        if (info := self._info(info)) and self.level == NO_LEVEL:
            self.level = _level_in(info, _LEVEL_KEYS_OF_A_STEP)
        reward = self._number("the reward", reward)
        terminated, truncated = map(self._flag, ("terminated", "truncated"), ends)
        return Transition(observation, reward, terminated, truncated, info)

    def _parts(self, method: str, result: Any, *names: str) -> Any:
        if not isinstance(result, tuple | list) or len(result) != len(names):
            found = f"{len(result)} values" if isinstance(result, tuple) else f"{result!r:.60}"
            raise self._fault(f"{method} must return ({', '.join(names)}), not {found}")
        return result

    def _info(self, info: Any) -> Mapping[str, Any]:
        if info is not None and not isinstance(info, Mapping):
            raise self._fault(f"info is {info!r:.60}, not a dict")
        return info or {}

    def _number(self, what: str, value: Any) -> float:
        try:
            number = float(value if type(value) in (float, int, bool) else np.asarray(value).item())
        except (TypeError, ValueError):
            raise self._fault(f"{what} is {value!r:.60}, not one number") from None
        if not abs(number) <= _LARGEST_FLOAT:
            raise self._fault(f"{what} is {number}, not a finite number")
        return number

    def _flag(self, what: str, value: Any) -> bool:
        return value is not None and bool(self._number(what, value))

    def _fault(self, text: str) -> TaskError:
        return (CodeError if is_code_name(self._name) else TaskError)(f"{self._name}: {text}")


class CheckedEnv:
    def __init__(self, name: str, make: Callable[[], Any], seed: int) -> None:
        self._chance, self._checks = OwnChance(), Checks(name)
        self.env = self._chance.call(seed, make)
        self.env.observation_space.seed(seed + 1)
        self.env.action_space.seed(seed + 2)
        self.info: Mapping[str, Any] = {}
        """That of the last reset or step."""
        self.masks: MaskReader | None = None
        self.mask: Any = None
        """With `masks`, what they found at the last reset or step, unless that was terminal."""

    @property
    def level(self) -> int:
        return self._checks.level

    def reset(self, seed: int) -> Any:
        return self._chance.call(seed, lambda: self._reset(seed))

    def step(self, action: Any) -> Transition:
        return self._chance.call(None, lambda: self._step(action))

    def _reset(self, seed: int) -> Any:
        observation, self.info = self._checks.reset(self.env.reset(seed=seed))
        self.mask = self.masks.find(observation, self.info) if self.masks else None
        return observation

    def _step(self, action: Any) -> Transition:
        step = self._checks.step(self.env.step(action))
        self.info, self.mask = step.info, None
        if self.masks and not step.terminated:
            self.mask = self.masks.find(step.observation, step.info)
        return step


def _level_in(info: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    for key in keys:
        level: Any = info.get(key)
        is_whole = isinstance(level, Integral) and not isinstance(level, bool)
        if is_whole and 0 <= level <= MAX_LEVEL:
            return int(level)
    return NO_LEVEL

"""Envs that were written for the old `gym` package, with either of its APIs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def silence_notice() -> None:
    """The one that `gym` prints on import."""
    with suppress(ImportError):
        from gym_notices.notices import notices  # type: ignore[import-untyped]

        notices.clear()


def old_registry() -> dict[str, Any]:
    if not find_spec("gym"):
        return {}
    silence_notice()
    from gym.envs.registration import registry

    return registry


def is_old(kind: Any) -> bool:
    return any(base.__module__ == "gym.core" for base in getattr(kind, "__mro__", ()))


def restore_numpy_aliases() -> None:
    """Old envs still say `np.float` and the like."""
    for alias in (bool, int, float, object):
        vars(np).setdefault(alias.__name__, alias)


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


class FromOldGym(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        restore_numpy_aliases()
        self._env = env
        self.observation_space = _space(env.observation_space)
        self.action_space = _space(env.action_space)
        self.metadata = {"render_fps": env.metadata.get("video.frames_per_second"), **env.metadata}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        env, reset = self._env, self._env.unwrapped.reset
        if seed is not None and hasattr(env, "seed"):
            env.seed(seed)
        result = env.reset(seed=seed) if takes(reset, "seed") else env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and isinstance(space := self.observation_space, spaces.Tuple):
            has_info = isinstance(result[0], tuple | list) and len(result[0]) == len(space)
        return result if has_info else (result, {})

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        has_mode = "mode" in inspect.signature(self._env.unwrapped.render).parameters
        return self._env.render(mode="rgb_array") if has_mode else self._env.render()

    def close(self) -> None:
        self._env.close()


def _space(old: Any) -> gymnasium.Space[Any]:
    kinds = {base.__name__ for base in type(old).__mro__}
    if isinstance(old, gymnasium.Space):
        return old
    if "Box" in kinds:
        return spaces.Box(old.low, old.high, old.shape, old.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(old.n, start=old.start)
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(old.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(old.n)
    if "Dict" in kinds:
        return spaces.Dict([(key, _space(inner)) for key, inner in old.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple(map(_space, old.spaces))
    return gymnasium.Space()  # it has no fixed size, and is left out

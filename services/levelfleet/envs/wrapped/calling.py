"""Puts a spec's wrappers on an env."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from levelfleet.code.names import CodeError
from levelfleet.code.running import load
from levelfleet.spec.envs import EnvSpec

Wrapper = dict[str, dict[str, Any]]
"""One name, with its options."""


def wrap(env: Any, wrapper: Wrapper) -> Any:
    ((name, options),) = wrapper.items()
    kind = VectorEnv if isinstance(env, VectorEnv) else gymnasium.Env
    if name.startswith("gymnasium."):  # it insists on tuples for shapes, and YAML has none
        options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    wrapped = load(name)(env, **deepcopy(options))
    if not isinstance(wrapped, kind):
        raise CodeError(f"{name} must return a gymnasium {kind.__name__}, not {wrapped!r:.60}")
    return wrapped


def wrap_all(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    for wrapper in wrappers:
        env = wrap(env, wrapper)
    return env


def title(spec: EnvSpec) -> str:
    return f"{spec.id} in {', '.join(name for each in spec.wrappers or () for name in each)}"

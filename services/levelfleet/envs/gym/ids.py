"""Finds envs by id, in Gymnasium, in old `gym` or in a module, and makes them."""

import os
import re
import sys
import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pkgutil import resolve_name
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from levelfleet.code.names import CodeError, is_code_name, module_in, split
from levelfleet.code.running import current, import_module, load
from levelfleet.envs.gym.old import (
    FromOldGym,
    is_old,
    old_registry,
    restore_numpy_aliases,
    silence_notice,
    takes,
)
from levelfleet.envs.gym.spec import is_minigrid
from levelfleet.spec import registry
from levelfleet.spec.code import check_options
from levelfleet.spec.values import choose_built_in


def known_ids(with_minigrid: bool) -> list[str]:
    _register_added_envs()
    if with_minigrid:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # it would go to stdout
        import minigrid  # noqa: F401
    # Importing ale-py registers its ids, which a worker that has not imported it would lack.
    makers = {i: str(entry.entry_point) for i, entry in gymnasium.registry.items()}
    return [i for i, maker in makers.items() if not re.search("ale_py|as_gymnasium", maker)]


def find_id(name: str) -> str:
    """It imports nothing that the name mentions."""
    if is_code_name(name):
        if not module_in(name) or ".py:" in name:
            split(name)  # which says what is wrong with it
        return name
    known = {i.lower(): i for i in known_ids(is_minigrid(name))}
    if name.lower() not in known:
        known |= {i.lower(): i for i in old_registry() if i.lower() == name.lower()}
    return known[choose_built_in(name, known, "Gymnasium env")]


def single_env(spec: Any, renders: bool = False) -> Any:
    options = {"max_episode_steps": spec.max_episode_steps} | spec.options
    return make(spec.game, options | {"render_mode": "rgb_array"} if renders else options)


def make(gym_id: str, options: Mapping[str, Any]) -> Any:
    _quieten_pygame()
    with warnings.catch_warnings():
        if not current():  # a library's warnings are not the user's to mend
            warnings.simplefilter("ignore")
        if isinstance(entry := _entry(gym_id), EnvSpec):
            return gymnasium.make(entry.id, disable_env_checker=True, **options)
        options, limit = dict(options), None
        if not callable(maker := entry):
            # `gym.make` would add checks that only its last API passes.
            options, limit, maker = (
                entry.kwargs | options,
                entry.max_episode_steps,
                entry.entry_point,
            )
        limit = options.pop("max_episode_steps", None) or limit
        env = _call(gym_id, maker if callable(maker) else resolve_name(maker), options)
        return TimeLimit(env, limit) if limit else env


def _quieten_pygame() -> None:
    """Envs start all of it to draw. Its search for a sound card and a screen prints errors."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not ({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()):
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")


def _call(gym_id: str, maker: Any, options: dict[str, Any]) -> Any:
    if is_old(maker):
        restore_numpy_aliases()
    if not takes(maker, "render_mode"):
        options.pop("render_mode", None)
    env = maker(**deepcopy(options))
    if is_old(type(env)):
        return FromOldGym(env)
    if not isinstance(env, gymnasium.Env):
        raise CodeError(f"{gym_id} must make a gymnasium.Env or a gym.Env, not {env!r:.60}")
    return env


def _entry(gym_id: str) -> Any:
    """What an id stands for: an entry of either registry, or a class or a function."""
    module, _, name = gym_id.rpartition(":")
    if module:
        silence_notice()
        import_module(module)
        if module != "gym" and name in gymnasium.registry:
            is_called = name.isidentifier() and hasattr(import_module(module), name)
            return load(gym_id) if is_called else gymnasium.registry[name]
        if all(map(str.isidentifier, name.split("."))):
            return load(gym_id)
        if name in old_registry():
            return old_registry()[name]
    name = find_id(name)
    return gymnasium.registry.get(name) or old_registry()[name]


def check_arguments(gym_id: str, options: Mapping[str, Any]) -> None:
    """Where the id names a class or a function."""
    if is_code_name(gym_id) and not hasattr(_entry(gym_id), "entry_point"):
        check_options(gym_id, {k: v for k, v in options.items() if k != "max_episode_steps"}, 0)


def registration(gym_id: str) -> str:
    """All that the id stands for. It differs in a fresh process if a program registered its own."""
    if callable(entry := _entry(gym_id)):
        return gym_id
    maker: Any = entry.entry_point
    if hasattr(maker, "__qualname__"):
        maker = f"{maker.__module__}:{maker.__qualname__}"
    wrappers = getattr(entry, "additional_wrappers", ())
    return repr((maker, entry.kwargs, entry.max_episode_steps, wrappers))


@cache
def _register_added_envs() -> None:
    for gym_id, path in (registry.entry_points("envs") | registry.BUILT_IN["envs"]).items():
        if gym_id not in gymnasium.registry:
            gymnasium.register(gym_id, path)

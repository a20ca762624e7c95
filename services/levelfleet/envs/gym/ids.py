"""Finds Gymnasium envs by id, and makes them."""

import os
import re
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import gymnasium

from levelfleet.envs.gym.spec import is_minigrid
from levelfleet.spec import registry
from levelfleet.spec.values import choose


def known_ids(with_minigrid: bool) -> list[str]:
    _register_added_envs()
    if with_minigrid:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # it would go to stdout
        import minigrid  # noqa: F401
    # Importing ale-py registers its ids, which a worker that has not imported it would lack.
    makers = {i: str(entry.entry_point) for i, entry in gymnasium.registry.items()}
    return [i for i, maker in makers.items() if not re.search("ale_py|as_gymnasium", maker)]


def find_id(name: str) -> str:
    """Registered ids only: Gymnasium would import the module in `module:Id`."""
    known = {i.lower(): i for i in known_ids(is_minigrid(name))}
    return known[choose(name, known, "Gymnasium env")]


def make(gym_id: str, options: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gymnasium.make(find_id(gym_id), disable_env_checker=True, **options)


def registration(gym_id: str) -> str:
    """All that the id stands for. It differs in a fresh process if a program registered its own."""
    entry = gymnasium.registry[find_id(gym_id)]
    maker: Any = entry.entry_point
    if hasattr(maker, "__qualname__"):
        maker = f"{maker.__module__}:{maker.__qualname__}"
    return repr((maker, entry.kwargs, entry.max_episode_steps, entry.additional_wrappers))


@cache
def _register_added_envs() -> None:
    for gym_id, path in (registry.entry_points("envs") | registry.BUILT_IN["envs"]).items():
        if gym_id not in gymnasium.registry:
            gymnasium.register(gym_id, path)

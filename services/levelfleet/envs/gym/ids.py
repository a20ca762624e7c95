"""Finds Gymnasium envs by id, makes them, and probes each once."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from levelfleet.core.spaces import Spaces
from levelfleet.spec import registry
from levelfleet.spec.reading import typed
from levelfleet.spec.values import choose


class Probe(NamedTuple):
    """What one trial of an env has shown."""

    spaces: Spaces
    left_out: tuple[str, ...]
    time_limit: int | None
    has_unseen_starts: bool = True


class _Options(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


def _read_options(written: dict[str, Any]) -> _Options:
    try:
        return _Options(json.loads(json.dumps(typed(written), allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("must hold only text, flags, finite numbers, lists and mappings") from None


Options = Annotated[dict[str, Any], AfterValidator(_read_options)]
"""For an env's constructor. They can be hashed, as the rest of a spec can."""


def is_minigrid(gym_id: str) -> bool:
    return gym_id.lower().startswith(("minigrid-", "babyai-"))


def known_ids(with_minigrid: bool) -> list[str]:
    import gymnasium

    _register_added_envs()
    if with_minigrid:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # it would go to stdout
        import minigrid  # noqa: F401
    # Importing ale-py registers its ids, which a worker that has not imported it would lack.
    makers = {i: str(entry.entry_point) for i, entry in gymnasium.registry.items()}
    return [i for i, maker in makers.items() if not re.search("ale_py|as_gymnasium", maker)]


def find_id(name: str) -> str:
    """Registered ids only: Gymnasium would import the module in `module:Id`."""
    if not find_spec("gymnasium"):
        raise ValueError("gymnasium is not installed here, and checking a gym/ env needs it")
    known = {i.lower(): i for i in known_ids(is_minigrid(name))}
    return known[choose(name, known, "Gymnasium env")]


def make(gym_id: str, options: Mapping[str, Any]) -> Any:
    import gymnasium

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gymnasium.make(find_id(gym_id), disable_env_checker=True, **options)


def registration(gym_id: str) -> str:
    """All that the id stands for. It differs in a fresh process if a program registered its own."""
    import gymnasium

    entry = gymnasium.registry[find_id(gym_id)]
    maker: Any = entry.entry_point
    if hasattr(maker, "__qualname__"):
        maker = f"{maker.__module__}:{maker.__qualname__}"
    return repr((maker, entry.kwargs, entry.max_episode_steps, entry.additional_wrappers))


def probe(gym_id: str, options: Mapping[str, Any]) -> Probe:
    import gymnasium

    entry = gymnasium.registry.get(gym_id)
    maker: Any = (entry.entry_point, entry.max_episode_steps) if entry else None
    return _probe(gym_id, _Options(options), maker)


@lru_cache(maxsize=256)
def _probe(gym_id: str, options: Mapping[str, Any], maker: object) -> Probe:
    """`maker` tells apart the envs that a notebook registers under one id."""
    run = registry.implementation(f"{__package__}.probe:probe")
    return run(f"gym/{gym_id}", lambda: make(gym_id, options), is_minigrid(gym_id))


@cache
def _register_added_envs() -> None:
    import gymnasium

    for gym_id, path in (registry.entry_points("envs") | registry.BUILT_IN["envs"]).items():
        if gym_id not in gymnasium.registry:
            gymnasium.register(gym_id, path)

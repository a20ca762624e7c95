"""Finds Gymnasium envs by id, and learns their spaces by making one."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from levelfleet import plugins
from levelfleet.spaces import Field, Spaces
from levelfleet.spec.reading import typed
from levelfleet.spec.values import choose

_OUR_ENVS = {"MiniGrid-LavaField-v0": "levelfleet.envs.lava:LavaField"}
_LARGEST_BOUND = 1e30  # stands for infinity, which JSON lacks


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


class Probe(NamedTuple):
    spaces: Spaces
    left_out: tuple[str, ...]


def is_minigrid(gym_id: str) -> bool:
    return gym_id.lower().startswith(("minigrid-", "babyai-"))


def known_ids(with_minigrid: bool = True) -> list[str]:
    import gymnasium

    _register_added_envs()
    if with_minigrid:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # it would go to stdout
        import minigrid  # noqa: F401
    # Importing ale-py registers its ids, which a worker that has not imported it would lack.
    makers = {i: str(entry.entry_point) for i, entry in gymnasium.registry.items()}
    return [
        i for i, maker in makers.items() if "ale_py" not in maker and "as_gymnasium" not in maker
    ]


def find_id(name: str) -> str:
    """Registered ids only: Gymnasium would import the module in `module:Id`."""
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
    return _probe(gym_id, _Options(options))


@lru_cache(maxsize=256)
def _probe(gym_id: str, options: Mapping[str, Any]) -> Probe:
    from gymnasium.spaces import Box, Discrete

    try:
        with closing(make(gym_id, options)) as env:
            observations, actions = env.observation_space, env.action_space
    except Exception as error:
        reason = str(error).partition(" was raised from")[0][:300] or type(error).__name__
        raise ValueError(f"gym/{gym_id} cannot be made: {reason}") from None
    bounds, first = None, 0
    if isinstance(actions, Box) and actions.low.dtype.kind == "f":
        ends = (end.astype(float).ravel() for end in (actions.low, actions.high))
        low, high = (tuple(end.clip(-_LARGEST_BOUND, _LARGEST_BOUND).tolist()) for end in ends)
        count, bounds = len(low), (low, high)
    elif isinstance(actions, Discrete):
        count, first = int(actions.n), int(actions.start)
    else:
        raise ValueError(
            f"gym/{gym_id} has {type(actions).__name__} actions; only Discrete ones and a Box of "
            "floats are supported"
        )
    if isinstance(observations, Box):
        dtype = "uint8" if observations.dtype == "uint8" else "float32"
        return Probe(Spaces(observations.shape, dtype, count, bounds, (), first), ())
    found = list(_fields(observations))
    if not (fields := tuple(each for each in found if isinstance(each, Field))):
        raise ValueError(f"gym/{gym_id} has no observation of a fixed size: {observations}")
    spaces = Spaces((sum(field.size for field in fields),), "float32", count, bounds, fields, first)
    return Probe(spaces, tuple(each for each in found if isinstance(each, str)))


def _fields(space: Any, *path: str | int) -> Iterator[Field | str]:
    """Text, graphs and sequences give only their names."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            yield from _fields(inner, *path, key)
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space):
            yield from _fields(inner, *path, index)
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Field(path, space.shape, is_bytes=space.dtype == "uint8")
    elif isinstance(space, spaces.Discrete):
        yield Field(path, (), classes=int(space.n), first_class=int(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        first, end = int(space.start.min()), int((space.start + space.nvec).max())
        yield Field(path, space.shape, classes=end - first, first_class=first)
    elif type(space).__name__ != "MissionSpace" or space.ordered_placeholders:  # else it is fixed
        yield ".".join(map(str, path))


@cache
def _register_added_envs() -> None:
    import gymnasium

    added = {name: point.value for name, point in plugins.entry_points("envs").items()}
    for gym_id, path in (added | _OUR_ENVS).items():
        if gym_id not in gymnasium.registry:
            gymnasium.register(gym_id, path)

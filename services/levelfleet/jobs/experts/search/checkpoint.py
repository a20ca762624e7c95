"""A level's whole search, between two rounds."""

import json
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import zstandard

from levelfleet.core.formats.policy import SEARCH_FORMAT
from levelfleet.core.formats.tensors import Arrays
from levelfleet.jobs.experts.search.archive import Archive, Cell, Waypoint
from levelfleet.jobs.experts.search.routes import Route
from levelfleet.jobs.experts.search.search import Dive, SearchState


@dataclass
class SearchCheckpoint:
    env_build: str
    steps: int = 0
    cpu_seconds: float = 0.0
    searches: int = 0
    """How many came before the present one."""
    origin: Route = field(default_factory=Route)
    """What every route of the present search begins with."""
    search: SearchState | None = None
    refine_until: int | None = None
    route: Route | None = None
    """Set while it waits to be distilled."""
    best: Route = field(default_factory=Route)
    """Of the earlier searches."""

    def dumps(self) -> bytes:
        plain = {name: _plain(value) for name, value in vars(self).items() if name != "search"}
        states: list[bytes] = []
        if self.search:
            plain["search"], states = _flatten(self.search)
        index = zstandard.compress(json.dumps(plain).encode())
        arrays: Arrays = {
            "index": np.frombuffer(index, np.uint8),
            "states": np.frombuffer(b"".join(states), np.uint8),
            "lengths": np.array([len(state) for state in states], np.int64),
        }
        return SEARCH_FORMAT.dumps({}, arrays)

    @classmethod
    def loads(cls, data: bytes) -> "SearchCheckpoint":
        _, arrays = SEARCH_FORMAT.loads(data)
        plain = json.loads(zstandard.decompress(arrays["index"].tobytes()))
        for name in ("origin", "route", "best"):
            plain[name] = plain[name] and _route(plain[name])
        if "search" in plain:
            bounds = pairwise(accumulate(arrays["lengths"].tolist(), initial=0))
            states = [arrays["states"][start:stop].tobytes() for start, stop in bounds]
            plain["search"] = _unflatten(plain["search"], states)
        return cls(**plain)


def _plain(value: Any) -> Any:
    """A route's actions become one hexadecimal digit each."""
    return [value.actions.hex()[1::2], *value[1:]] if isinstance(value, Route) else value


def _route(plain: list[Any]) -> Route:
    digits, *rest = plain
    return Route(bytes.fromhex("0".join(["", *digits])), *rest)


def _flatten(search: SearchState) -> tuple[dict[str, Any], list[bytes]]:
    numbers: dict[Waypoint, int] = {}

    def number(waypoint: Waypoint | None) -> int | None:
        return None if waypoint is None else numbers.setdefault(waypoint, len(numbers))

    tables = [
        (rung, [(key, number(c.best), number(c.other), c.picks, c.visits) for key, c in cells])
        for rung, cells in ((rung, table.cells.items()) for rung, table in search.archive.tables())
    ]
    dive = search.dive and vars(search.dive) | {"trail": list(map(number, search.dive.trail))}
    routes = [_plain(waypoint.route) for waypoint in numbers]
    changed = {"archive": tables, "dive": dive, "best": _plain(search.best), "routes": routes}
    return vars(search) | changed, [waypoint.packed_state for waypoint in numbers]


def _unflatten(plain: dict[str, Any], states: list[bytes]) -> SearchState:
    waypoints = list(map(Waypoint, map(_route, plain.pop("routes")), states))
    archive = Archive()
    for rung, cells in plain["archive"]:
        table = archive.places if rung is None else archive.rung(rung)
        for key, best, other, *counts in cells:
            cell = Cell(waypoints[best], None if other is None else waypoints[other], *counts)
            table.add(tuple(key), cell)
    if dive := plain["dive"]:
        dive = Dive(**dive | {"trail": [waypoints[number] for number in dive["trail"]]})
    plain |= {"archive": archive, "dive": dive, "best": _route(plain["best"])}
    return SearchState(**plain)

"""Saved states to return to, as in Go-Explore (Ecoffet et al., 2021)."""

import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from levelfleet.envs.procgen.state import Scene
from levelfleet.jobs.experts.search.routes import Route

Key = tuple[int, ...]
_TOURNAMENT = 12
_MAX_RUNGS = 48


@dataclass(frozen=True, eq=False, slots=True)
class Waypoint:
    route: Route
    packed_state: bytes


@dataclass(eq=False, slots=True)
class Cell:
    """Situations that count as the same.

    The best way here may be doomed, as by a car that is about to hit. So a cell that has been
    tried also takes the next visitor.
    """

    best: Waypoint
    other: Waypoint | None = None
    picks: int = 0
    visits: int = 0

    @property
    def wear(self) -> float:
        return self.picks + self.visits / 2

    def wants(self, route: Route) -> bool:
        return route.merit > self.best.route.merit or (self.picks > 0 and self.other is None)


@dataclass(eq=False)
class Table:
    cells: dict[Key, Cell] = field(default_factory=dict)
    order: list[Cell] = field(default_factory=list)

    def visit(self, key: Key, route: Route) -> bool:
        if (cell := self.cells.get(key)) is None:
            return True
        cell.visits += 1
        return cell.wants(route)

    def put(self, key: Key, waypoint: Waypoint) -> None:
        if (cell := self.cells.get(key)) is None:
            self.add(key, Cell(waypoint))
        elif waypoint.route.merit > cell.best.route.merit:
            # It counts as new, so that the gain is carried on to the cells beyond.
            self.order.remove(self.cells.pop(key))
            self.add(key, Cell(waypoint, None, cell.picks // 4, cell.visits // 4))
        elif cell.wants(waypoint.route):
            cell.other = waypoint

    def add(self, key: Key, cell: Cell) -> None:
        self.cells[key] = cell
        self.order.append(cell)

    def pick(self, rng: Random) -> Waypoint:
        """From the least tried of a few cells. Half are among the newest, where the frontier is."""
        count = len(self.order)
        places = [rng.randrange(count) for _ in range(_TOURNAMENT // 2)]
        places += [count - _log_uniform(rng, count) for _ in range(_TOURNAMENT // 2)]
        cell = min((self.order[place] for place in places), key=lambda cell: cell.wear)
        cell.picks += 1
        if cell.other and rng.random() < 0.5:
            chosen, cell.other = cell.other, None
            return chosen
        return cell.best


class Archive:
    """One table of all the places reached, and one for each of the highest returns."""

    def __init__(self) -> None:
        self.places = Table()
        self.rungs: dict[float, Table] = {}
        self._ladder: list[float] = []

    def visit(self, scene: Scene, route: Route) -> bool:
        """Counts the visit, and says whether it is worth putting in."""
        place, tile = _keys(scene)
        wanted = self.places.visit(place, route)
        if table := self.rungs.get(route.rung):
            return table.visit(tile, route) or wanted
        return wanted or len(self._ladder) < _MAX_RUNGS or route.rung > self._ladder[0]

    def put(self, scene: Scene, waypoint: Waypoint) -> None:
        place, tile = _keys(scene)
        self.places.put(place, waypoint)
        self.rung(waypoint.route.rung).put(tile, waypoint)

    def rung(self, score: float) -> Table:
        if (table := self.rungs.get(score)) is None:
            table = self.rungs[score] = Table()
            insort(self._ladder, score)
            if len(self._ladder) > _MAX_RUNGS:
                del self.rungs[self._ladder.pop(0)]
        return table

    def wear(self, scene: Scene) -> float:
        cell = self.places.cells.get(_keys(scene)[0])
        return cell.wear if cell else 0

    def pick(self, rng: Random, evenly: bool) -> Waypoint:
        """Mostly from the highest returns, unless `evenly`."""
        if rng.random() < 0.3:
            return self.places.pick(rng)
        if evenly:
            return self.rungs[rng.choice(self._ladder)].pick(rng)
        below_top = 1 if rng.random() < 0.5 else _log_uniform(rng, len(self._ladder))
        return self.rungs[self._ladder[-below_top]].pick(rng)

    def tables(self) -> Iterator[tuple[float | None, Table]]:
        yield None, self.places
        yield from self.rungs.items()


def _keys(scene: Scene) -> tuple[Key, Key]:
    """A key that is picked up earns nothing, but the count of entities shows it."""
    tile = math.floor(scene.x), math.floor(scene.y)
    return (*tile, scene.entities), tile


def _log_uniform(rng: Random, most: int) -> int:
    """From 1 to `most`, with every order of magnitude as likely."""
    return min(int((most + 1) ** rng.random()), most)

"""A level's places, and how many steps each is from completing it."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from math import nan

import numpy as np

from levelfleet.envs.procgen.blind import BlindGames
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.envs.procgen.state import Scene, StatePacker, surroundings, with_generators

Cell = tuple[int, ...]
"""States that count as the same: the agent's place, and how many other things are at rest."""
COMPLETED: Cell = (1,)
LOST: Cell = (0,)
PAD = (4, 1, 3, 5, 7, 0, 2, 6, 8)
"""The positions of the direction pad, plainest first: rest, straight and diagonal."""
HOLD = 3
"""An action is tried for so many steps, as one step may not overcome momentum."""
KEPT_GRAPHS = 1024
_CELLS_PER_TILE = 2


Held = tuple[int, int, Cell, tuple[float, ...], bytes]
"""A slot, a step from 0, and after it the cell, the agent's x and y, and the bare state."""


def hold(games: BlindGames, state: bytes, actions: Sequence[int] | np.ndarray) -> Iterator[Held]:
    """Plays each action on a slot of its own, until its episode ends."""
    playing = list(range(len(actions)))
    for slot in playing:
        games.set_state(slot, state)
    games.actions[:] = actions
    for step in range(HOLD):
        games.act()
        games.wait()
        for slot in playing.copy():
            if games.ended[slot]:
                playing.remove(slot)
                yield slot, step, COMPLETED if games.completed[slot] else LOST, (nan, nan), b""
            else:
                scene = surroundings(after := games.get_state(slot))
                yield slot, step, cell_of(scene), scene[1:], after


def cell_of(scene: Scene) -> Cell:
    return round(_CELLS_PER_TILE * scene.x), round(_CELLS_PER_TILE * scene.y), scene.entities


class LevelGraph:
    """Found by a breadth-first search with the direction pad, which keeps a state for each cell."""

    def __init__(
        self, spec: ProcgenSpec, level: int, most_cells: int, check_stop: Callable[[], None]
    ) -> None:
        with closing(BlindGames(spec, level, len(PAD))) as games:
            states, ways_in = self._explore(
                games, opening := games.get_state(0), most_cells, check_stop
            )
        self.distances = _distances(ways_in)
        """Of the cells from which a way was found."""
        self.is_quiet &= COMPLETED in ways_in
        self._packer = StatePacker(opening)
        self._archive = [self._packer.pack(s) for c, s in states.items() if c in self.distances]

    def draw(self, rng: np.random.Generator) -> bytes | None:
        """The bare state of a cell that has a distance."""
        if not self._archive:
            return None
        return self._packer.unpack(self._archive[rng.integers(len(self._archive))])

    def _explore(
        self, games: BlindGames, opening: bytes, most_cells: int, check_stop: Callable[[], None]
    ) -> tuple[dict[Cell, bytes], dict[Cell, list[tuple[int, Cell]]]]:
        states, ways_in = {cell_of(surroundings(opening)): opening}, defaultdict(list)
        self.is_quiet = True
        """Whether nothing but completing it was seen to pay, or to end an episode."""
        queue, latest, tries = deque(states), dict(states), Counter[tuple[int, int]]()
        for turn in range(most_cells):
            check_stop()
            if queue:
                start = states[cell := queue.popleft()]
            elif COMPLETED in ways_in:
                break
            else:
                # What a cell leaves out may matter, such as speed or time. So its latest visitor
                # goes on, in the column or the row that has been tried least.
                axis = turn % 2
                cell = min(latest, key=lambda each: tries[axis, each[axis]])
                start = latest[cell] = latest.pop(cell)
            tries.update(enumerate(cell[:2]))
            for slot, step, reached, _, state in hold(games, with_generators(start), PAD):
                ways_in[reached].append((step + 1, cell))
                if reached == LOST or (games.rewards[slot] and reached != COMPLETED):
                    self.is_quiet = False
                if state:
                    latest[reached] = state
                if state and reached not in states:
                    states[reached] = state
                    queue.append(reached)
        return states, ways_in


class Graphs:
    """Those of one game's levels that were last asked for."""

    def __init__(self, spec: ProcgenSpec, most_cells: int) -> None:
        self._spec, self._most_cells = spec, most_cells
        self._kept: dict[int, LevelGraph] = {}

    def of(self, level: int, check_stop: Callable[[], None]) -> LevelGraph:
        graph = self._kept.pop(level, None)
        self._kept[level] = graph or LevelGraph(self._spec, level, self._most_cells, check_stop)
        if len(self._kept) > KEPT_GRAPHS:
            del self._kept[next(iter(self._kept))]
        return self._kept[level]


def _distances(ways_in: dict[Cell, list[tuple[int, Cell]]]) -> dict[Cell, int]:
    """Dijkstra's algorithm, backwards from the completion."""
    found: dict[Cell, int] = {}
    heap = [(0, COMPLETED)]
    while heap:
        distance, cell = heapq.heappop(heap)
        if cell not in found:
            found[cell] = distance
            for steps, before in ways_in.get(cell, ()):
                if before not in found:
                    heapq.heappush(heap, (distance + steps, before))
    return found

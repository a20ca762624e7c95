"""A MiniGrid room with lava scattered over it, at any density."""

from itertools import product
from typing import Any

from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Goal, Lava
from minigrid.minigrid_env import MiniGridEnv

_MISSION = "reach the goal, and keep off the lava"


class LavaField(MiniGridEnv):
    """The way leads from one corner to the opposite one. One random shortest path stays clear.

    `density` is the share of the other cells that hold lava. With the same seed, a denser field
    has the same path, and all the lava of a sparser one.
    """

    def __init__(self, size: int = 7, density: float = 0.2, **options: Any) -> None:
        if not (isinstance(size, int) and 5 <= size <= 64):
            raise ValueError(f"size must be a whole number from 5 to 64, not {size!r}")
        if not (isinstance(density, int | float) and 0 <= density <= 1):
            raise ValueError(f"density must be a number from 0 to 1, not {density!r}")
        self._density = density
        options = {"max_steps": 4 * size**2, "see_through_walls": True} | options
        super().__init__(MissionSpace(lambda: _MISSION), grid_size=size, **options)

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.agent_pos, self.agent_dir, self.mission = (1, 1), 0, _MISSION
        self.put_obj(Goal(), width - 2, height - 2)
        moves = self.np_random.permutation([(1, 0), (0, 1)] * (width - 3))
        path = {(1, 1), *map(tuple, (1 + moves.cumsum(axis=0)).tolist())}
        others = sorted(set(product(range(1, width - 1), repeat=2)) - path)
        for index in self.np_random.permutation(len(others))[: round(self._density * len(others))]:
            self.put_obj(Lava(), *others[index])

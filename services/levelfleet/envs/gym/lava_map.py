"""A field of lava that is seen whole, beside a picture of the goal (Zhao et al., 2024)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.grid import Grid

FLOOR, GOAL, LAVA = (OBJECT_TO_IDX[name] for name in ("empty", "goal", "lava"))
_AHEAD = ((0, 1), (1, 0), (0, -1), (-1, 0))
"""In rows and columns, for each of MiniGrid's directions: east, south, west and north."""
_TURNS = {"compass": (2, 0, 3, 1), "turn_or_step": (-1, 1, 0), "turn_and_step": (-1, 1, 0, 2)}
"""For each action, in quarters to the right."""
_WIDEST_SWERVE = 2

Cell = tuple[int, int]
Observation = dict[str, np.ndarray]


class LavaMap(gymnasium.Env[Observation, int]):
    """The way leads from one edge column to the other. Those, and a wandering path, stay clear.

    A cell holds two numbers: its class, and 1 + the agent's direction, or 0 where it is not.
    All of an episode follows from its seed. With `num_levels`, the level is the seed's remainder,
    so that a level has many starts.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(
        self,
        size: int = 12,
        density: Any = 0.4,
        num_levels: int = 0,
        start: str = "edge",
        moves: str = "compass",
        slip: float = 0.0,
        max_steps: int = 64,
        render_mode: str | None = None,
    ) -> None:
        ends = density if isinstance(density, list | tuple) else [density] * 2
        is_range = len(ends) == 2 and all(map(_is_share, ends)) and ends[0] <= ends[1]
        for is_valid, name, wanted, value in (
            (type(size) is int and 5 <= size <= 64, "size", "a whole number from 5 to 64", size),
            (is_range, "density", "a number from 0 to 1, or a range such as [0.2, 0.3]", density),
            (type(num_levels) is int and num_levels >= 0, "num_levels", "0 or more", num_levels),
            (start in ("edge", "anywhere"), "start", "edge or anywhere", start),
            (moves in list(_TURNS), "moves", " or ".join(_TURNS), moves),
            (_is_share(slip), "slip", "a number from 0 to 1", slip),
            (type(max_steps) is int and max_steps > 0, "max_steps", "1 or more", max_steps),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {wanted}, not {value!r}")
        self._size, self._densities, self._num_levels, self._start = size, ends, num_levels, start
        self._moves, self._slip, self._max_steps = moves, slip, max_steps
        self.render_mode, self.action_space = render_mode, spaces.Discrete(len(_TURNS[moves]))
        grid = spaces.Box(0, LAVA, (size, size, 2), np.uint8)
        self.observation_space = spaces.Dict(observation=grid, goal=grid)
        self._level = -1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        rng = self.np_random
        level = int(rng.integers(2**31 - 1)) if seed is None else seed
        level = level % self._num_levels if self._num_levels else level
        if level != self._level:
            self._level = level
            self._lay_out(np.random.default_rng([level, 1]))  # apart from the episode's stream
        self._cell, self._steps = self._starts[rng.integers(len(self._starts))], 0
        self._direction = 0 if self._moves == "compass" else int(rng.integers(4))
        return self._observe(), {"level": level}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, Any]:
        turns = _TURNS[self._moves]
        if self._slip and self.np_random.random() < self._slip:
            action = int(self.np_random.integers(len(turns)))
        direction = (self._direction + turns[action]) % 4
        if self._moves != "turn_or_step" or not turns[action]:
            self._cell = self._ahead(self._cell, direction)
        if self._moves != "compass":
            self._direction = direction
        self._steps += 1
        under = int(self._layout[self._cell])
        is_cut = under == FLOOR and self._steps >= self._max_steps
        return self._observe(), float(under == GOAL), under != FLOOR, is_cut, {}

    def render(self) -> Any:
        codes = np.zeros((self._size, self._size, 3), np.uint8)
        codes[..., 0], codes[..., 1] = self._layout.T, self._layout.T == GOAL  # 1 is green
        return Grid.decode(codes)[0].render(32, self._cell[::-1], self._direction)

    def hash(self) -> bytes:
        """Of its state, as any MiniGrid env has one."""
        return self._observe()["observation"].tobytes()

    def _lay_out(self, rng: np.random.Generator) -> None:
        """With the same seed, a denser field has the same path, and all of a sparser one's lava."""
        size, is_free = self._size, np.zeros((self._size, self._size), bool)
        is_free[:, 1:-1] = True
        first = row = int(rng.integers(size))
        for column in range(1, size - 1):
            turn = min(
                max(row + int(rng.integers(-_WIDEST_SWERVE, _WIDEST_SWERVE + 1)), 0), size - 1
            )
            is_free[min(row, turn) : max(row, turn) + 1, column], row = False, turn
        others, layout = (
            rng.permutation(np.flatnonzero(is_free)),
            np.full_like(is_free, FLOOR, "u1"),
        )
        layout.flat[others[: round(rng.uniform(*self._densities) * len(others))]] = LAVA
        goes_west = bool(rng.integers(2))
        self._layout = layout[:, ::-1].copy() if goes_west else layout
        self._goal, edge = (
            (row, 0 if goes_west else size - 1),
            (first, size - 1 if goes_west else 0),
        )
        self._layout[self._goal] = GOAL
        self._starts = [edge] if self._start == "edge" else self._safe_cells()

    def _safe_cells(self) -> list[Cell]:
        """All from which the goal can be reached."""
        found, seen = [self._goal], {self._goal}
        for cell in found:
            for other in (self._ahead(cell, direction) for direction in range(4)):
                if other not in seen and self._layout[other] == FLOOR:
                    seen.add(other)
                    found.append(other)
        return found[1:]

    def _ahead(self, cell: Cell, direction: int) -> Cell:
        row, column = cell[0] + _AHEAD[direction][0], cell[1] + _AHEAD[direction][1]
        return (row, column) if 0 <= row < self._size and 0 <= column < self._size else cell

    def _observe(self) -> Observation:
        grids = np.zeros((2, self._size, self._size, 2), np.uint8)
        grids[..., 0] = self._layout
        own, goal = grids[..., 1]
        own[self._cell], goal[self._goal] = 1 + self._direction, 1
        return {"observation": grids[0], "goal": grids[1]}


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1

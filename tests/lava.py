"""The small field of lava, and its true distances."""

import numpy as np

from levelfleet.envs.gym.lava_map import FLOOR

LAVA_MAP = "gym/MiniGrid-LavaMap-v0"
FIELDS = {
    "id": LAVA_MAP,
    "options": {"size": 6, "density": 0.2, "num_levels": 4, "start": "anywhere"},
    "levels": "0-9999",
}
TINY_LEAP = {
    "name": "leap", "envs": 4, "rollout": 16, "minibatches": 2, "batch": 16, "features": 16,
    "hidden": 16, "warm_up": 0, "target_every": 3, "vae_share": 0.5,
}  # fmt: skip
COMPASS = [(0, -1), (0, 1), (-1, 0), (1, 0)]


def field(**options):
    return FIELDS | {"options": FIELDS["options"] | options}


def cell_in(grid):
    (cell,) = np.flatnonzero(grid[..., 1])
    return int(cell)


def moved(layout, cell, action):
    size = len(layout)
    row, column = cell // size + COMPASS[action][0], cell % size + COMPASS[action][1]
    return row * size + column if 0 <= row < size and 0 <= column < size else cell


def steps_from(layout, start):
    """By breadth-first search, to each cell that can be reached."""
    found, queue = {start: 0}, [start]
    for cell in queue:
        for action in range(4) if layout.flat[cell] == FLOOR else ():
            if (other := moved(layout, cell, action)) not in found:
                found[other] = found[cell] + 1
                queue.append(other)
    return found

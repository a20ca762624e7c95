"""An env family from outside the package: walk along a corridor to the end that is lit."""

import numpy as np

from levelfleet.core.spaces import Spaces
from levelfleet.envs.base import BatchedEnv, RawStep
from levelfleet.spec.envs import EnvSpec

ENTRY_POINTS = f"[levelfleet.env_families]\ntoy = {__name__}:ToySpec\n"


class ToySpec(EnvSpec):
    """Corridors with a prize at one end."""

    family = "toy"
    simulator = f"{__name__}:Corridor"
    spaces = Spaces(frame_shape=(2,), frame_dtype="float32", actions=2)
    has_levels = True
    libraries = ("xxhash",)  # stands for the package of a real simulator

    reach: int = 3
    """The steps from the middle to either end."""

    @classmethod
    def games(cls):
        return ["corridor"]

    @classmethod
    def score_range(cls, game, mode):
        return 5, 10


class Corridor(BatchedEnv):
    """The level says which end holds the prize. A frame is that side, and the agent's place."""

    def _open(self, rng):
        self.state = np.zeros((self.slots, 2), np.float32)

    def _reset(self, slots):
        for slot in slots:
            self.state[slot] = 1 if self.levels[slot] % 2 else -1, 0
        return self.state[slots]

    def _step(self, actions):
        side, place = self.state.T
        place += 2 * actions - 1
        won = place == side * self.spec.reach
        return RawStep(self.state, 10.0 * won, abs(place) == self.spec.reach, completed=won)

    def render(self):
        (side, place), reach = self.state[0].astype(int), self.spec.reach
        picture = np.zeros((2, 2 * reach + 1, 3), np.uint8)
        picture[:, reach + side * reach], picture[:, reach + place] = (0, 255, 0), (255, 0, 0)
        return picture

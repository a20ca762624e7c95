"""Action sequences from a level's start, and how they are played and ranked."""

from typing import NamedTuple

from levelfleet.envs.procgen.simulator import Simulator

NO_OP = 4
FIRST_BUTTON = 9
"""Actions below this are the nine positions of the direction pad."""
_IS_BUTTON = bytes(action >= FIRST_BUTTON for action in range(256))


class Route(NamedTuple):
    actions: bytes = b""
    score: float = 0.0
    """The raw return so far."""
    ended: bool = False
    completed: bool = False

    @property
    def merit(self) -> tuple[bool, float, int]:
        """Completing beats any return, and of equal returns the shorter route wins."""
        return self.completed, self.rung, -len(self.actions)

    @property
    def rung(self) -> float:
        """The return, without the noise of summing in another order."""
        return round(self.score, 3)


def extend(simulator: Simulator, route: Route, actions: bytes) -> Route:
    """Plays on from the end of `route`, where the simulator must be, until the episode ends."""
    room = simulator.max_length - len(route.actions)
    actions, score = actions[:room], route.score
    for played, action in enumerate(actions, start=1):
        reward, ended = simulator.step(action)
        score += reward
        if ended:
            return Route(route.actions + actions[:played], score, True, simulator.completed)
    return Route(route.actions + actions, score, len(actions) == room)


def presses(actions: bytes) -> int:
    return actions.translate(_IS_BUTTON).count(1)
